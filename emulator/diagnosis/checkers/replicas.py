"""Finds DDP replicas whose weights or models differ."""

from __future__ import annotations

import math
from collections.abc import Iterator

from emulator.diagnosis import wording
from emulator.diagnosis.findings import Finding, fold, minority, partition
from emulator.diagnosis.history import History
from emulator.model.trace.rank_events import ReplicaShapes, ReplicaState

_DIFFERS = "[is|are] first seen to differ at"
_AFTER_A_STEP = (
    "Call the DDP wrapper, not its .module; keep the last backward pass before optimizer.step() "
    "outside no_sync(); and apply the same update on every rank."
)
_BEFORE_A_FORWARD = (
    "DDP copies the weights only when it is built. Whatever changes them later, such as "
    "load_state_dict, must do the same on every rank."
)


def find_drift(history: History) -> Iterator[Finding]:
    for replicas in partition(history.events(ReplicaState), lambda entry: entry[2].moment):
        sides = partition(replicas, lambda entry: entry[2].fingerprint)
        if len(sides) > 1:
            blame = minority([rank for rank, _, _ in side] for side in sides)
            ranks = wording.ranks([rank for rank, _, _ in replicas])
            yield Finding(
                "replica-drift",
                f"the DDP replicas on {ranks} no longer hold the same weights",
                fold((rank, _DIFFERS, state.site) for rank, _, state in replicas),
                _AFTER_A_STEP if replicas[0][2].after_step else _BEFORE_A_FORWARD,
                blame.culprits if blame.is_certain else (),
                max(time for _, time, _ in replicas),
            )
            return


def find_different_models(history: History) -> Iterator[Finding]:
    """torch's own check compares with rank 0, and so blames the others when rank 0 is wrong."""
    for replicas in partition(history.events(ReplicaShapes), lambda entry: entry[2].moment):
        sides = partition(replicas, lambda entry: entry[2].shapes)
        if len(sides) > 1:
            blame = minority([rank for rank, _, _ in side] for side in sides)
            yield Finding(
                "model-mismatch",
                "ranks give different models to DistributedDataParallel" + blame.doubt,
                fold((rank, _describe(model), model.site) for rank, _, model in replicas),
                "Every rank must build parameters of the same shapes, in the same order.",
                blame.culprits,
                max(time for _, time, _ in replicas),
                survived=len(history.finished(rank for rank, _, _ in replicas)) == len(replicas),
            )


def _describe(model: ReplicaShapes) -> str:
    values = wording.count(sum(map(math.prod, model.shapes)), "value")
    return f"wrap[s] {wording.count(len(model.shapes), 'parameter')} with {values}"

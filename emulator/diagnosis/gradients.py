"""Explains ranks that fall out of step because one has no gradient, or runs another module."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from emulator.diagnosis import wording
from emulator.diagnosis.findings import Row, fold
from emulator.diagnosis.history import History
from emulator.model.trace.callers import DDP
from emulator.model.trace.calls import Call
from emulator.model.training import MissingGradients

_UNFINISHED_REDUCTION = "Expected to have finished reduction in the prior iteration"
_USE_THEM = "Let every parameter take part in the loss on every rank, if only times zero"
_ON_DDP = (
    f"DDP reduces a bucket only once it has all its gradients. {_USE_THEM}, or pass "
    "find_unused_parameters=True."
)
_ON_FSDP = f"FSDP reduces only the gradients that a rank has. {_USE_THEM}."
_BY_HAND = f"{_USE_THEM}, or reduce zeros in place of a gradient that is None."
_OTHER_MODULES = (
    "FSDP makes collectives for each module that runs forward, and for each that gets a gradient. "
    "Run the same modules on every rank, equally often, and let each one's output reach the loss."
)


class Explanation(NamedTuple):
    rows: tuple[Row, ...]
    advice: str


def explain_by_the_model(
    history: History, calls: Sequence[Call], finished: Collection[int]
) -> Explanation | None:
    """Takes the calls of one collective, and the members that finished without making it."""
    states = {c.rank: c.training.missing for c in calls if c.training and c.training.missing}
    states |= _last_states(history, finished)
    sharded = {call.training.shards for call in calls if call.training} - {None}
    if len(sharded) > 1:
        return Explanation((), _OTHER_MODULES)
    if sharded:
        reducing = {call.rank: states[call.rank] for call in calls if call.rank in states}
        return _explanation(_on_some_ranks(reducing), calls, _ON_FSDP)
    if any(call.site.via == DDP for call in calls):
        stopped = {rank: state for rank, state in states.items() if state.stops_ddp}
        return _explanation(stopped, calls, _ON_DDP)
    lacking = _skipped_by_hand(history, calls[0], finished)
    if not lacking and _make_up_the_sizes(states, calls):
        lacking = _on_some_ranks(states)
    return _explanation(lacking, calls, _BY_HAND)


def explain_ddps_error(
    history: History, ranks: Collection[int], message: str
) -> Explanation | None:
    """DDP raises at the next forward pass, and gives only the parameters' indices."""
    if _UNFINISHED_REDUCTION not in message:
        return None
    stopped = {rank: it for rank, it in _last_states(history, ranks).items() if it.stops_ddp}
    return _explanation(stopped, (), _ON_DDP)


def _last_states(history: History, ranks: Collection[int]) -> dict[int, MissingGradients]:
    wanted = set(ranks)
    return {rank: event for rank, _, event in history.events(MissingGradients) if rank in wanted}


def _skipped_by_hand(
    history: History, until: Call, finished: Collection[int]
) -> dict[int, MissingGradients]:
    """Finds the first gradient that some ranks reduced, and that others did not have.

    Those others went on to their next call, which may have fitted, or be in their next step.
    """
    changes: dict[int, list[MissingGradients]] = defaultdict(list)
    for rank, _, event in history.events(MissingGradients):
        changes[rank].append(event)
    for seq, calls in history.rounds[until.group].items() if changes else ():
        reducing = {c.training.parameter: c for c in calls if c.training and c.training.parameter}
        others = dict.fromkeys(finished) | {call.rank: call for call in calls}
        lacking = {
            rank: state
            for name, reduction in reducing.items()
            for rank, call in others.items()
            if call is None or _is_another_call(call, reduction)
            for state in _during(changes[rank], reduction)
            if name in state.names
        }
        if lacking or seq >= until.seq:
            return lacking
    return {}


def _is_another_call(call: Call, reduction: Call) -> bool:
    """A like call on a tensor with no name may be the zeros that stand in for the gradient."""
    names = {it.training.parameter for it in (call, reduction) if it.training} - {""}
    return len(names) > 1 or call.signature != reduction.signature


def _during(changes: list[MissingGradients], call: Call) -> list[MissingGradients]:
    """Returns what a rank lacked in the step in which another rank made the call."""
    step = call.training.step if call.training else 0
    return [it for it in changes if it.step == step] or [it for it in changes if it.step < step][
        -1:
    ]


def _on_some_ranks(states: dict[int, MissingGradients]) -> dict[int, MissingGradients]:
    """Leaves out the gradients that no rank has."""
    sets = [set(state.names) for state in states.values()]
    nowhere = set.intersection(*sets) if sets else set()
    own = {rank: tuple(n for n in it.names if n not in nowhere) for rank, it in states.items()}
    return {rank: states[rank]._replace(names=names) for rank, names in own.items() if names}


def _make_up_the_sizes(states: dict[int, MissingGradients], calls: Sequence[Call]) -> bool:
    """Whether the tensors differ by just the missing gradients, as flattened ones would."""
    if len({call.signature.numel for call in calls}) == 1:
        return False
    totals = {c.rank in states and c.signature.numel + states[c.rank].numel for c in calls}
    return len(totals) == 1 and False not in totals


def _explanation(
    lacking: dict[int, MissingGradients], calls: Sequence[Call], remedy: str
) -> Explanation | None:
    if not lacking:
        return None
    sites = {call.rank: call.site for call in calls}

    def no_gradient(state: MissingGradients) -> str:
        names = ", ".join(wording.shortened(list(state.names)))
        is_earlier = 0 < state.step < max((c.training.step for c in calls if c.training), default=0)
        return f"{'had' if is_earlier else '[has|have]'} no gradient for {names}" + (
            f" in step {state.step}" if is_earlier else ""
        )

    rows = fold(
        (rank, no_gradient(state), state.site if state.site.frames else sites.get(rank, state.site))
        for rank, state in sorted(lacking.items())
    )
    cause = wording.with_subject(rows[0].ranks, rows[0].text)
    return Explanation(rows, f"{cause[0].upper()}{cause[1:]}. {remedy}")

"""Running a check in either mode, and comparing the two runs."""

from __future__ import annotations

import fnmatch
import math
import os
import tempfile
import traceback
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import dryrank
from tests.gpu.check import LONGEST_RUN, Check
from tests.gpu.witness import BROKEN, notes_of, run_as_witness

Observed = list[dict[str, object]]  # by rank, and then by name

WRONG_VALUE = "reads a wrong value"  # what a race that the emulator reports does on a real GPU
_NOTHING = "not reached"


class Run(NamedTuple):
    observed: Observed | None  # None if the check itself broke, which shows nothing of the backend
    log: str


class Difference(NamedTuple):
    rank: int
    name: str
    real: object
    emulated: object
    why_open: str | None

    def __str__(self) -> str:
        both = f"rank {self.rank}, {self.name}: real {self.real!r}, emulated {self.emulated!r}"
        return f"{both} (open: {self.why_open})" if self.why_open else both


def observe(check: Check, backend: str, is_real: bool) -> Run:
    with tempfile.TemporaryDirectory() as name:
        folder, result, failure = Path(name), None, ""
        try:
            result = _run(check, backend, is_real, folder)
        except Exception:
            failure = traceback.format_exc()
        notes = [notes_of(folder, rank) for rank in range(check.world)]
    if result is None:
        return Run(None, f"{notes}\n{failure}")
    printed = [f"rank {it.rank}, {it.status}:\n{it.stdout}{it.stderr}" for it in result.ranks]
    log = "\n".join([str(notes), *printed, str(result)])
    if any(BROKEN in own for own in notes) or not all(map(_has_ended_by_itself, result.ranks)):
        return Run(None, log)
    if not is_real:
        _let_the_finding_speak(result, notes[0])
    return Run([notes[it.rank] | _seen_from_outside(check, it) for it in result.ranks], log)


def _run(check: Check, backend: str, is_real: bool, folder: Path) -> dryrank.Result:
    if is_real:
        options = {"hardware": True, "share_gpus": True, "deadline": LONGEST_RUN}
    else:
        nodes = 1 if check.is_on_one_host else check.world
        options = {"nodes": nodes, "gpus": int(backend != "gloo"), "isolation": "process"}
    with mock.patch.dict(os.environ, {"NCCL_DEBUG": "WARN", **check.variables}):
        return dryrank.run(
            run_as_witness,
            check.world,
            backend if check.is_set_up_by_dryrank else None,
            args=(check.program, check.args, backend, folder),
            teardown=False,
            **options,
        )


def _has_ended_by_itself(rank: dryrank.RankResult) -> bool:
    return rank.status == "finished" or (rank.status == "failed" and bool(_signal(rank)))


def _signal(rank: dryrank.RankResult) -> str | None:
    return rank.error.type if rank.error and rank.error.type.startswith("SIG") else None


def _let_the_finding_speak(result: dryrank.Result, notes: dict[str, object]) -> None:
    """The emulator must report a race, whatever value it happened to read."""
    if any(finding.code == "stream-race" for finding in result.findings):
        notes[WRONG_VALUE] = True
    elif notes.get(WRONG_VALUE):
        notes[WRONG_VALUE] = "with no finding"


def _seen_from_outside(check: Check, rank: dryrank.RankResult) -> dict[str, object]:
    logged = {f"logs {phrase}": phrase in rank.stderr for phrase in check.phrases}
    return logged | {"end": _signal(rank) or "exits"}


def differences(check: Check, real: Observed, emulated: Observed) -> list[Difference]:
    found = []
    for rank, (theirs, ours) in enumerate(zip(real, emulated, strict=True)):
        for name in theirs | ours:
            both = theirs.get(name, _NOTHING), ours.get(name, _NOTHING)
            if not _are_alike(*both, check.tolerance):
                reasons = check.open_points.items()
                why = next((why for names, why in reasons if fnmatch.fnmatch(name, names)), None)
                found.append(Difference(rank, name, *both, why))
    return found


def _are_alike(real: object, emulated: object, tolerance: float) -> bool:
    if isinstance(real, list) and isinstance(emulated, list) and len(real) == len(emulated):
        return all(_are_alike(*pair, tolerance) for pair in zip(real, emulated, strict=True))
    if {type(real), type(emulated)} <= {int, float}:
        return repr(real) == repr(emulated) or math.isclose(real, emulated, rel_tol=tolerance)
    return real == emulated

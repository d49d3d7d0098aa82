"""The result of a job that has left Flight Recorder dumps."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from dryrank.files.kinds import sealed
from dryrank.files.writing import write_for_the_user
from dryrank.report.text import unexpected
from dryrank.result import RankResult, Result, publish
from emulator.diagnosis.diagnose import Diagnosis, diagnose
from emulator.diagnosis.findings import Finding, Verdict
from emulator.incidents import confidence, fields
from emulator.incidents.confidence import why_inconclusive
from emulator.incidents.files import load_dumps
from emulator.incidents.splits import with_uneven_splits
from emulator.incidents.to_trace import ImportedJob, import_trace
from emulator.model.units import to_seconds


class Diagnosed(NamedTuple):
    result: Result
    imported: ImportedJob
    cause: Finding | None

    @property
    def files(self) -> list[Path]:
        return self.imported.dump_set.files

    def save_scenario(self, file: str) -> None:
        from emulator.incidents.scenarios.writing import write_scenario

        write_for_the_user(file, sealed(write_scenario(self.imported, self.cause)))


@contextlib.contextmanager
def _without_collecting_garbage() -> Iterator[None]:
    """The collector would walk each file's containers over and over, for most of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _diagnose(imported: ImportedJob, silenced: Collection[str]) -> Diagnosis:
    diagnosis = diagnose(imported.trace, silenced)
    return diagnosis if "split-mismatch" in silenced else with_uneven_splits(imported, diagnosis)


def _cause(diagnosis: Diagnosis) -> Finding | None:
    return next((it for it in diagnosis.findings if it.verdict is not Verdict.WARNING), None)


@_without_collecting_garbage()
def diagnose_dumps(paths: Sequence[str], silenced: Collection[str]) -> Diagnosed:
    imported = import_trace(load_dumps(paths))
    trace, diagnosis = imported.trace, _diagnose(imported, silenced)
    cause = _cause(diagnosis)
    if cause is None and silenced:  # the note and the scenario must not call the job healthy
        cause = _cause(_diagnose(imported, ()))
    if cause is None and (gap := why_inconclusive(imported)) and gap.code not in silenced:
        diagnosis = Diagnosis(gap.verdict.value, (), [gap, *diagnosis.findings], [])
    level, why = confidence.assess(imported, cause)
    trace.notices = [f"confidence is {level.name.lower()}: {why}", *confidence.notices(imported)]
    result = Result(
        outcome=diagnosis.outcome,
        culprits=list(diagnosis.culprits),
        seed=0,
        virtual_seconds=to_seconds(trace.duration),
        digest=trace.digest,
        deterministic=trace.deterministic,
        notices=trace.notices,
        findings=[publish(finding) for finding in diagnosis.findings],
        ranks=[
            RankResult(rank, end.status.value, None, "", "") for rank, end in trace.ends.items()
        ],
        values=[None] * trace.world,
        _trace=trace,
        _cause=next(iter(diagnosis.findings), None),
        name=fields.text(paths[0]) + " and others" * (len(paths) > 1),
        mode="imported",
        unmet=[unexpected(diagnosis.outcome, "ok")] * (diagnosis.outcome != "ok"),
        confidence=level.name.lower(),
    )
    return Diagnosed(result, imported, cause)

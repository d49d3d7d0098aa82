"""Building a `Result` from the Flight Recorder dumps of a real job."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from dryrank.files.kinds import with_checksum
from dryrank.files.writing import write_output
from dryrank.report.records import RankResult
from dryrank.report.sentences import unmet_unless_ok
from dryrank.result import Result, diagnosed_result
from emulator.diagnosis.diagnose import Diagnosis, diagnose
from emulator.diagnosis.findings import Finding, Verdict
from emulator.incidents import confidence, fields
from emulator.incidents.confidence import why_inconclusive
from emulator.incidents.files import load_dumps
from emulator.incidents.splits import with_uneven_splits
from emulator.incidents.to_trace import ImportedJob, import_trace


class DiagnosedDumps(NamedTuple):
    result: Result
    imported: ImportedJob
    cause: Finding | None

    @property
    def files(self) -> list[Path]:
        return self.imported.dump_set.files

    def save_scenario(self, file: str) -> None:
        from emulator.incidents.scenarios.writing import write_scenario

        write_output(file, with_checksum(write_scenario(self.imported, self.cause)))


@contextlib.contextmanager
def _gc_disabled() -> Iterator[None]:
    """Otherwise the collector takes most of the time, walking each dump's entries over and over."""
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


def _first_cause(diagnosis: Diagnosis) -> Finding | None:
    return next((f for f in diagnosis.findings if f.verdict is not Verdict.WARNING), None)


@_gc_disabled()
def diagnose_dumps(paths: Sequence[str], silenced: Collection[str]) -> DiagnosedDumps:
    imported = import_trace(load_dumps(paths))
    trace, diagnosis = imported.trace, _diagnose(imported, silenced)
    cause = _first_cause(diagnosis)
    if cause is None and silenced:  # the note and the scenario must not call the job healthy
        cause = _first_cause(_diagnose(imported, ()))
    if cause is None and (gap := why_inconclusive(imported)) and gap.code not in silenced:
        diagnosis = Diagnosis(gap.verdict.value, (), [gap, *diagnosis.findings], [])
    level, why = confidence.assess(imported, cause)
    trace.notices = [f"confidence is {level.name.lower()}: {why}", *confidence.notices(imported)]
    ranks = [RankResult(rank, end.status.value, None, "", "") for rank, end in trace.ends.items()]
    result = diagnosed_result(
        trace,
        diagnosis,
        seed=0,
        ranks=ranks,
        values=[None] * trace.world,
        name=fields.text(paths[0]) + (" and others" if len(paths) > 1 else ""),
        mode="imported",
        unmet=unmet_unless_ok(diagnosis.outcome),
        confidence=level.name.lower(),
    )
    return DiagnosedDumps(result, imported, cause)

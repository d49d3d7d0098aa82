"""Diagnosing the Flight Recorder dumps of a real job."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from emulator.diagnosis.diagnose import Diagnosis, diagnose
from emulator.diagnosis.findings import Finding, Verdict
from emulator.incidents import confidence
from emulator.incidents.confidence import Confidence, why_inconclusive
from emulator.incidents.files import DumpSet
from emulator.incidents.splits import with_uneven_splits
from emulator.incidents.to_trace import ImportedJob, import_trace


class DiagnosedDumps(NamedTuple):
    imported: ImportedJob
    diagnosis: Diagnosis
    cause: Finding | None  # even if it is silenced
    confidence: Confidence


def _diagnose(imported: ImportedJob, silenced: Collection[str]) -> Diagnosis:
    diagnosis = diagnose(imported.trace, silenced)
    return diagnosis if "split-mismatch" in silenced else with_uneven_splits(imported, diagnosis)


def _first_cause(diagnosis: Diagnosis) -> Finding | None:
    return next((f for f in diagnosis.findings if f.verdict is not Verdict.WARNING), None)


def diagnose_dumps(dump_set: DumpSet, silenced: Collection[str]) -> DiagnosedDumps:
    imported = import_trace(dump_set)
    trace, diagnosis = imported.trace, _diagnose(imported, silenced)
    cause = _first_cause(diagnosis)
    if cause is None and silenced:  # the note and the scenario must not call the job healthy
        cause = _first_cause(_diagnose(imported, ()))
    if cause is None and (gap := why_inconclusive(imported)) and gap.code not in silenced:
        diagnosis = Diagnosis(gap.verdict.value, (), [gap, *diagnosis.findings], [])
    level, why = confidence.assess(imported, cause)
    trace.notices = [level.notice(why), *confidence.notices(imported)]
    return DiagnosedDumps(imported, diagnosis, cause, level)

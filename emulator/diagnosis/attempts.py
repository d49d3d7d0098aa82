"""One diagnosis from those of a run's attempts."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from emulator.diagnosis.checkers.unfired import report_unfired
from emulator.diagnosis.diagnose import Diagnosis, identity
from emulator.diagnosis.findings import REMOVALS, Finding, Verdict, partition
from emulator.model.faults.fault import Fault
from emulator.model.trace.records import Trace

# Wrong values that raise no error may be in a checkpoint by now, so no restart makes up for them.
_SILENT_DAMAGE = frozenset(
    {
        "corrupted-data",
        "dtype-mismatch",
        "input-written",
        "layout-mismatch",
        "output-touched",
        "reduce-op-mismatch",
        "strided-tensor",
        "uneven-split",
    }
)


def diagnose_attempts(traces: Sequence[Trace], each: Sequence[Diagnosis]) -> Diagnosis:
    blamed = _to_blame(traces, each)
    first_fatal = len(each) - 1 if blamed is None else blamed
    found = [
        _as_part_of_the_run(finding, attempt, is_made_good=attempt < first_fatal)
        for attempt, diagnosis in enumerate(each)
        for finding in diagnosis.without_the_unfired().findings
    ]
    found.sort(key=lambda it: (it.verdict is Verdict.WARNING, it.attempt != blamed))
    found = [alike[0] for alike in partition(found, _identity)]
    unfired = [_why_unfired(fault, traces, each) for fault in traces[0].faults]
    found += report_unfired(traces[-1], unfired)
    if blamed is not None:
        return Diagnosis(each[blamed].outcome, each[blamed].culprits, found, unfired)
    if found and found[0].verdict is not Verdict.WARNING:
        return Diagnosis(found[0].verdict.value, found[0].culprits, found, unfired)
    return Diagnosis("ok", (), found, unfired)


def _to_blame(traces: Sequence[Trace], each: Sequence[Diagnosis]) -> int | None:
    """The first attempt that failed by itself. Failing that, the one that had no restart left."""
    last = len(each) - 1
    if each[last].outcome == "ok":
        return None
    own = (n for n, it in enumerate(each) if it.outcome != "ok" and not _is_injected(traces[n], it))
    return next(own, last)


def _is_injected(trace: Trace, diagnosis: Diagnosis) -> bool:
    blamed = set(diagnosis.culprits)
    return any(not blamed or not blamed.isdisjoint(it.victims) for it in trace.injections)


def _as_part_of_the_run(finding: Finding, attempt: int, is_made_good: bool) -> Finding:
    was_fatal = finding.verdict is not Verdict.WARNING or finding.code in REMOVALS
    is_survived = is_made_good and was_fatal and finding.code not in _SILENT_DAMAGE
    return dataclasses.replace(finding, attempt=attempt, was_restarted=is_survived)


def _identity(finding: Finding) -> object:
    """The same mistake of the program's ends attempt after attempt. Each death is news."""
    return identity(finding), finding.culprits, finding.attempt if finding.code == "died" else None


def _why_unfired(fault: Fault, traces: Sequence[Trace], each: Sequence[Diagnosis]) -> str | None:
    reasons = {
        attempt: diagnosis.unfired[fault.index]
        for attempt, (trace, diagnosis) in enumerate(zip(traces, each, strict=True))
        if trace.faults[fault.index].ranks
    }
    if not reasons:
        return each[-1].unfired[fault.index]
    return (
        None if None in reasons.values() else f"in attempt {max(reasons)}, {reasons[max(reasons)]}"
    )

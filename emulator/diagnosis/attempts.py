"""Combines the diagnoses of a run's attempts into one."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Sequence

from emulator.diagnosis.checkers.unfired import report_unfired
from emulator.diagnosis.diagnose import Diagnosis, repeat_key
from emulator.diagnosis.findings import REMOVALS, Finding, Verdict, partition
from emulator.model.faults.fault import Fault
from emulator.model.trace.trace import Trace

# These leave wrong values without an error. A checkpoint may hold them, so a restart is no cure.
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


def diagnose_attempts(traces: Sequence[Trace], diagnoses: Sequence[Diagnosis]) -> Diagnosis:
    blamed = _attempt_to_blame(traces, diagnoses)
    first_fatal = len(diagnoses) - 1 if blamed is None else blamed
    found = [
        _with_attempt(finding, attempt, has_recovered=attempt < first_fatal)
        for attempt, diagnosis in enumerate(diagnoses)
        for finding in diagnosis.without_unfired_faults().findings
    ]
    found.sort(key=lambda finding: (finding.verdict is Verdict.WARNING, finding.attempt != blamed))
    found = [repeats[0] for repeats in partition(found, _key_across_attempts)]
    unfired = [_why_unfired(fault, traces, diagnoses) for fault in traces[0].faults]
    found += report_unfired(traces[-1], unfired)
    if blamed is not None:
        return Diagnosis(diagnoses[blamed].outcome, diagnoses[blamed].culprits, found, unfired)
    if found and found[0].verdict is not Verdict.WARNING:
        return Diagnosis(found[0].verdict.value, found[0].culprits, found, unfired)
    return Diagnosis("ok", (), found, unfired)


def _attempt_to_blame(traces: Sequence[Trace], diagnoses: Sequence[Diagnosis]) -> int | None:
    """If the run failed, returns the first attempt that failed without a fault, or the last."""
    if diagnoses[-1].outcome == "ok":
        return None
    for attempt, diagnosis in enumerate(diagnoses):
        if diagnosis.outcome != "ok" and not _is_injected(traces[attempt], diagnosis):
            return attempt
    return len(diagnoses) - 1


def _is_injected(trace: Trace, diagnosis: Diagnosis) -> bool:
    blamed = set(diagnosis.culprits)
    return any(not blamed or not blamed.isdisjoint(firing.victims) for firing in trace.injections)


def _with_attempt(finding: Finding, attempt: int, has_recovered: bool) -> Finding:
    was_fatal = finding.verdict is not Verdict.WARNING or finding.code in REMOVALS
    was_restarted = has_recovered and was_fatal and finding.code not in _SILENT_DAMAGE
    return dataclasses.replace(finding, attempt=attempt, was_restarted=was_restarted)


def _key_across_attempts(finding: Finding) -> Hashable:
    """A mistake that ends several attempts is reported once, but every death is reported."""
    attempt = finding.attempt if finding.code == "died" else None
    return repeat_key(finding), finding.culprits, attempt


def _why_unfired(
    fault: Fault, traces: Sequence[Trace], diagnoses: Sequence[Diagnosis]
) -> str | None:
    reasons = {
        attempt: diagnosis.unfired[fault.index]
        for attempt, (trace, diagnosis) in enumerate(zip(traces, diagnoses, strict=True))
        if trace.faults[fault.index].ranks  # the fault applied to this attempt
    }
    if not reasons:
        return diagnoses[-1].unfired[fault.index]
    last = max(reasons)
    return None if None in reasons.values() else f"in attempt {last}, {reasons[last]}"

"""Combines the diagnoses of a run that has several traces into one.

A restart begins a new attempt. Each set of ranks that a program spawns is a generation.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Hashable, Sequence

from emulator.diagnosis.checkers.crashes import code_of, ending
from emulator.diagnosis.checkers.unfired import report_unfired
from emulator.diagnosis.diagnose import Diagnosis, diagnose, repeat_key
from emulator.diagnosis.findings import REMOVALS, Finding, Row, Verdict, partition
from emulator.model.faults.fault import Fault
from emulator.model.source import CallSite
from emulator.model.trace.trace import Trace
from emulator.model.trace.waits import PARENT, RankEnd, Status

# These leave wrong values without an error. A checkpoint may hold them, so a restart is no cure.
_SILENT_DAMAGE = {
    "corrupted-data",
    "dtype-mismatch",
    "input-written",
    "layout-mismatch",
    "not-reduced",
    "output-touched",
    "reduce-op-mismatch",
    "strided-tensor",
    "uneven-split",
}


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
    return dataclasses.replace(
        finding, attempt=attempt, was_restarted=was_restarted or finding.was_restarted
    )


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


def diagnose_generations(
    traces: Sequence[Trace], silenced: Collection[str]
) -> tuple[int, Diagnosis]:
    """Returns the index of the generation that decides the outcome, and the whole diagnosis."""
    diagnoses = [diagnose(trace, silenced) for trace in traces]
    # A parent that saw ranks fail, and then started others, got past that failure.
    got_past = [
        trace.parent_saw_failure and diagnosis.outcome != "undecided"
        for trace, diagnosis in zip(traces[:-1], diagnoses, strict=False)
    ] + [False]
    failed = (
        index
        for index, diagnosis in enumerate(diagnoses)
        if diagnosis.outcome != "ok" and not got_past[index]
    )
    decisive = next(failed, len(diagnoses) - 1)
    found = [
        dataclasses.replace(finding, survived=True) if got_past[index] else finding
        for index in dict.fromkeys([decisive, *range(len(diagnoses))])
        for finding in diagnoses[index].without_unfired_faults().findings
    ]
    outcome, culprits = diagnoses[decisive][:2]
    if outcome == "ok" and traces[-1].parent and (of_parent := _parent_finding(traces[-1].parent)):
        found.insert(0, of_parent)
        outcome = of_parent.verdict.value
    found.sort(key=lambda finding: finding.verdict is Verdict.WARNING)
    reasons = zip(*(diagnosis.unfired for diagnosis in diagnoses), strict=True)
    unfired = [None if None in of_fault else of_fault[-1] for of_fault in reasons]
    found += report_unfired(traces[-1], unfired)
    return decisive, Diagnosis(outcome, culprits, found, unfired)


def _parent_finding(end: RankEnd) -> Finding | None:
    if (error := end.error) is not None:
        text = ending(error)
        code = code_of(error)
        rows = (Row((PARENT,), text, CallSite(error.frames)),)
        message = f"the parent {text}"
        return Finding(code, message, rows, "", (), end.time, traceback=error.traceback)
    if end.status is Status.STUCK and end.wait is not None:
        message = "the parent waits for something that none of its ranks is left to do"
        rows = (Row((PARENT,), "waits at", end.wait.site),)
        advice = "Check that it expects as many results as its ranks send."
        return Finding("blocked-outside", message, rows, advice, (), end.time)
    return None

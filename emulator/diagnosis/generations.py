"""Diagnoses a program that spawns ranks. Each set of ranks that it starts is a generation."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterator, Sequence

from emulator.diagnosis.checkers.crashes import ending
from emulator.diagnosis.checkers.unfired import report_unfired
from emulator.diagnosis.diagnose import Diagnosis, diagnose
from emulator.diagnosis.findings import Finding, Row, Verdict
from emulator.model.source import CallSite
from emulator.model.trace.trace import Trace
from emulator.model.trace.waits import PARENT, RankEnd, Status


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
    if outcome == "ok" and traces[-1].parent is not None:
        for finding in _parent_findings(traces[-1].parent):
            found.insert(0, finding)
            outcome = finding.verdict.value
    found.sort(key=lambda finding: finding.verdict is Verdict.WARNING)
    reasons = zip(*(diagnosis.unfired for diagnosis in diagnoses), strict=True)
    unfired = [None if None in of_fault else of_fault[-1] for of_fault in reasons]
    found += report_unfired(traces[-1], unfired)
    return decisive, Diagnosis(outcome, culprits, found, unfired)


def _parent_findings(end: RankEnd) -> Iterator[Finding]:
    if end.error is not None:
        text = ending(end.error)
        code = "exception" if end.error.traceback or end.error.type == "SystemExit" else "died"
        rows = (Row((PARENT,), text, CallSite(end.error.frames)),)
        yield Finding(
            code, f"the parent {text}", rows, "", (), end.time, traceback=end.error.traceback
        )
    elif end.status is Status.STUCK and end.wait is not None:
        message = "the parent waits for something that none of its ranks is left to do"
        rows = (Row((PARENT,), "waits at", end.wait.site),)
        advice = "Check that it expects as many results as its ranks send."
        yield Finding("blocked-outside", message, rows, advice, (), end.time)

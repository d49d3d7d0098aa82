"""One diagnosis for a parent, and for all the sets of ranks that it has started."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterator, Sequence

from emulator.diagnosis.checkers.crashes import ending
from emulator.diagnosis.checkers.unfired import report_unfired
from emulator.diagnosis.diagnose import Diagnosis, diagnose
from emulator.diagnosis.findings import Finding, Row, Verdict
from emulator.model.source import Site
from emulator.model.trace.records import PARENT, End, Status, Trace


def diagnose_generations(
    traces: Sequence[Trace], silenced: Collection[str]
) -> tuple[int, Diagnosis]:
    """The generation that tells the most, and the diagnosis of them all."""
    each = [diagnose(trace, silenced) for trace in traces]
    # A parent that has seen ranks fail, and starts others, has got past that.
    got_past = [
        trace.was_heeded and it.outcome != "undecided"
        for trace, it in zip(traces[:-1], each, strict=False)
    ] + [False]
    failed = (n for n, it in enumerate(each) if it.outcome != "ok" and not got_past[n])
    telling = next(failed, len(each) - 1)
    found = [
        dataclasses.replace(finding, survived=True) if got_past[n] else finding
        for n in dict.fromkeys([telling, *range(len(each))])
        for finding in each[n].without_the_unfired().findings
    ]
    outcome, culprits = each[telling][:2]
    if outcome == "ok" and traces[-1].parent is not None:
        for finding in _of_the_parent(traces[-1].parent):
            found.insert(0, finding)
            outcome = finding.verdict.value
    found.sort(key=lambda finding: finding.verdict is Verdict.WARNING)
    reasons = zip(*(it.unfired for it in each), strict=True)
    unfired = [None if None in why_not else why_not[-1] for why_not in reasons]
    found += report_unfired(traces[-1], unfired)
    return telling, Diagnosis(outcome, culprits, found, unfired)


def _of_the_parent(end: End) -> Iterator[Finding]:
    if end.error is not None:
        text = ending(end.error)
        code = "exception" if end.error.traceback or end.error.type == "SystemExit" else "died"
        rows = (Row((PARENT,), text, Site(end.error.frames)),)
        yield Finding(
            code, f"the parent {text}", rows, "", (), end.time, traceback=end.error.traceback
        )
    elif end.status is Status.STUCK and end.wait is not None:
        message = "the parent waits for something that none of its ranks is left to do"
        rows = (Row((PARENT,), "waits at", end.wait.site),)
        advice = "Check that it expects as many results as its ranks send."
        yield Finding("blocked-outside", message, rows, advice, (), end.time)

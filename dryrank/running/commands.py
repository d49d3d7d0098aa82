"""One result for a command that has started several jobs, one after another."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from dryrank.report.findings import public_finding
from dryrank.report.records import FaultResult, Finding
from dryrank.result import Result, trace_of
from emulator.diagnosis.checkers.commands import find_failed_command
from emulator.diagnosis.checkers.unfired import report_unfired
from emulator.model.trace.digest import Digest


def result_of_jobs(jobs: Sequence[Result]) -> Result:
    """The first job that is not ok decides the outcome, or else the command's own status does."""
    decisive = next((job for job in jobs if job.outcome != "ok"), jobs[-1])
    last, digest = jobs[-1], Digest()
    digest.event(*(job.digest for job in jobs))
    faults = [_over_all_jobs(same) for same in zip(*(job.faults for job in jobs), strict=True)]
    others = (job for job in jobs if job is not decisive)
    findings = [found for job in (decisive, *others) for found in _without_unfired(job)]
    outcome = decisive.outcome
    if outcome == "ok" and (failure := find_failed_command(trace_of(last))):
        outcome = failure.verdict.value
        findings.insert(0, public_finding(failure))
    findings.sort(key=lambda finding: finding.kind == "warning")
    unfired = report_unfired(trace_of(last), [fault.why_not for fault in faults])
    notices = list(dict.fromkeys(text for job in jobs for text in job.notices))
    if len(jobs) > 1:
        number = next(n for n, job in enumerate(jobs, start=1) if job is decisive)
        notices.append(f"The command ran {len(jobs)} jobs. This result shows job {number}.")
    return dataclasses.replace(
        decisive,
        outcome=outcome,
        digest=last.digest if len(jobs) == 1 else digest.hex(),
        deterministic=all(job.deterministic for job in jobs),
        virtual_seconds=last.virtual_seconds,
        notices=notices,
        findings=[*findings, *map(public_finding, unfired)],
        faults=faults,
    )


def _without_unfired(job: Result) -> list[Finding]:
    return [finding for finding in job.findings if finding.code != "fault-never-fired"]


def _over_all_jobs(same: Sequence[FaultResult]) -> FaultResult:
    reasons = [fault.why_not for fault in same]
    fired = [firing for fault in same for firing in fault.fired]
    why_not = None if None in reasons else reasons[-1]
    return dataclasses.replace(same[0], fired=fired, why_not=why_not)

"""Orders a run's findings. The first decides the outcome."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable

from emulator.diagnosis.findings import Finding, Verdict
from emulator.model.trace.rank_events import INVALIDATING_LIMITS


def by_precedence(findings: Iterable[Finding]) -> list[Finding]:
    """Returns certain errors, then what dryrank could not judge, doubtful errors, and warnings.

    An error is doubtful if it may be the result of a limit of the emulator.
    """
    verdicts = list(Verdict)
    found = sorted(findings, key=lambda finding: (finding.time, verdicts.index(finding.verdict)))
    limits = [finding for finding in found if finding.code in INVALIDATING_LIMITS]

    def tier(finding: Finding) -> int:
        if finding.verdict is Verdict.WARNING:
            return 3
        if finding.verdict is Verdict.UNDECIDED:
            return 1
        return 2 if any(_may_follow(finding, limit) for limit in limits) else 0

    return [_blameless_if_undecided(finding) for finding in sorted(found, key=tier)]


def _may_follow(error: Finding, limit: Finding) -> bool:
    if error.time == limit.time and error.verdict is Verdict.CRASH:
        return not set(error.culprits).isdisjoint(limit.culprits)
    return error.time >= limit.time


def _blameless_if_undecided(finding: Finding) -> Finding:
    if finding.verdict is not Verdict.UNDECIDED:
        return finding
    return dataclasses.replace(finding, culprits=(), survived=False)

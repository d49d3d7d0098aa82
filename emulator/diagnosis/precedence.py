"""Which of a run's findings decides its outcome."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable

from emulator.diagnosis.findings import Finding, Verdict
from emulator.model.trace.unseen import DERAILING


def in_order(findings: Iterable[Finding]) -> list[Finding]:
    """Faults that are certain, then what dryrank could not judge, then warnings.

    A fault that may be the emulator's doing comes after what casts doubt on it.
    """
    found = sorted(findings, key=lambda it: (it.time, list(Verdict).index(it.verdict)))
    derailments = [it for it in found if it.code in DERAILING]

    def tier(finding: Finding) -> int:
        if finding.verdict in (Verdict.UNDECIDED, Verdict.WARNING):
            return 1 if finding.verdict is Verdict.UNDECIDED else 3
        return 2 if any(_may_follow(finding, it) for it in derailments) else 0

    return [_blameless(it) for it in sorted(found, key=tier)]


def _may_follow(fault: Finding, derailment: Finding) -> bool:
    if fault.time == derailment.time and fault.verdict is Verdict.CRASH:
        return not set(fault.culprits).isdisjoint(derailment.culprits)
    return fault.time >= derailment.time


def _blameless(finding: Finding) -> Finding:
    if finding.verdict is not Verdict.UNDECIDED:
        return finding
    return dataclasses.replace(finding, culprits=(), survived=False)

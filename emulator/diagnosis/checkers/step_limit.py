"""Keeps a rank that dryrank has ended, at the limit of steps, from being blamed for leaving."""

from __future__ import annotations

import dataclasses

from emulator.diagnosis.findings import Finding, Verdict, fold
from emulator.diagnosis.history import History
from emulator.model.trace.rank_events import StoppedAtLimit

_OF_CALLS_LEFT_OPEN = frozenset({"dropped-work", "never-received"})


def weigh_step_limit(history: History, found: list[Finding]) -> list[Finding]:
    if not (stops := history.events(StoppedAtLimit)):
        return found
    stopped, (_, since, first) = {rank for rank, _, _ in stops}, stops[0]

    def may_follow(finding: Finding) -> bool:
        is_of_a_wait = finding.verdict in (Verdict.HANG, Verdict.TIMEOUT)
        return is_of_a_wait and finding.time >= since and not stopped.isdisjoint(finding.culprits)

    kept = [it for it in found if it.code not in _OF_CALLS_LEFT_OPEN or it.time < since]
    if not any(map(may_follow, kept)):
        return kept
    limit = Finding(
        "step-limit",
        f"the failure below may follow from ending ranks after step {first.steps:,}",
        fold((rank, "[was|were] ended by dryrank", stop.site) for rank, _, stop in stops),
        "Allow more steps. If the failure moves with the limit, it comes of the limit alone.",
        (),
        since,
    )
    return [
        limit,
        *(dataclasses.replace(it, is_doubtful=True) if may_follow(it) else it for it in kept),
    ]

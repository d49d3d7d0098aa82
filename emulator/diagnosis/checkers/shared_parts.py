"""The part of the cluster that stuck or slow ranks share."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence

from emulator.comm.links.cluster_routes import Routes
from emulator.diagnosis import wording
from emulator.diagnosis.findings import Finding, fold, partition
from emulator.model.faults.fault import FaultKind
from emulator.model.operations import POINT_TO_POINT
from emulator.model.trace.records import Call, Injection, Trace
from emulator.model.trace.transfer_times import TransferTime
from emulator.network import parts
from emulator.network.cluster import Cluster
from emulator.network.parts import ClusterPart
from emulator.network.paths import Path

# Where the cause may lie in the hardware. Elsewhere it is in the program, wherever that runs.
_OF_HARDWARE = {"died", "link-down", "never-arrived", "slow-link", "slow-rank", "stalled"}
_BUSY = 0.5  # of its time. An operation that uses a link for less may not show that it is slow
_MOST_LINKS = 4096  # a path with more says next to nothing
_MOST_NAMES = 4
_MOST_ROWS = 4


def name_shared_parts(trace: Trace, cluster: Cluster, found: Sequence[Finding]) -> list[Finding]:
    slow = list(_slow_parts(trace, cluster))
    named = [_with_its_part(trace, cluster, finding, slow) for finding in found]
    causes = {finding.advice for finding in named}
    named += [finding for finding in slow if finding.advice not in causes]
    # A fault that made a wait time out has been told of, with its part.
    blamed = {finding.culprits for finding in found if finding.code in _OF_HARDWARE}
    lagging = (*_slow_ranks(trace, cluster), *_delaying_parts(trace))
    return named + [finding for finding in lagging if finding.culprits not in blamed]


def _with_its_part(
    trace: Trace, cluster: Cluster, finding: Finding, slow: list[Finding]
) -> Finding:
    if finding.code == "slow-operation":
        waiting = {rank for row in finding.rows for rank in row.ranks}
        for cause in slow:
            if cause.time <= finding.time and any(waiting & set(it.ranks) for it in cause.rows):
                message, culprits = f"{cause.message}; {finding.message}", cause.culprits
                changes = {"code": "slow-link", "message": message, "advice": cause.advice}
                return dataclasses.replace(finding, culprits=culprits, **changes)  # type: ignore[arg-type]
    if finding.code not in _OF_HARDWARE:
        return finding
    if remark := _about_the_stuck(trace, cluster, finding) or _about_the_culprits(cluster, finding):
        return dataclasses.replace(finding, advice=f"{finding.advice} {remark}".strip())
    return finding


def _about_the_culprits(cluster: Cluster, finding: Finding) -> str:
    ranks = finding.culprits
    if (part := _shared_by(cluster, ranks)) is None:
        return ""
    if len(part.ranks) > len(ranks):
        return f"{wording.ranks(ranks).capitalize()} are all on {part.name}."
    return f"{wording.ranks(ranks).capitalize()} share {part.name}, and no other rank does."


def _shared_by(cluster: Cluster, ranks: Sequence[int]) -> ClusterPart | None:
    is_telling = 1 < len(ranks) < cluster.nodes * cluster.ranks_per_node and cluster.nodes > 1
    if not is_telling or min(ranks) < 0:
        return None
    home = parts.node(cluster, cluster.node_of(ranks[0]))
    return parts.serving_only(cluster, ranks) or (home if set(ranks) <= set(home.ranks) else None)


def _slow_ranks(trace: Trace, cluster: Cluster) -> Iterator[Finding]:
    """Only those that a fault slowed. A program may well give one node more to do."""
    faults = (it for it in trace.faults if it.kind is FaultKind.SLOW)
    fired = [it for fault in faults for it in trace.firings(fault)]
    ranks = tuple(sorted({rank for it in fired for rank in it.victims}))
    if (part := _shared_by(cluster, ranks)) is None:
        return
    lags = ((it, f"[is|are] {wording.duration(it.fault.by)} late") for it in fired)
    yield Finding(
        "slow-part",
        f"{wording.ranks(ranks)} are slow, and share {part.name}",
        fold((rank, text, it.site) for it, text in lags for rank in it.victims),
        "A group goes at the pace of its slowest member.",
        ranks,
        min(it.time for it in fired),
    )


def _delaying_parts(trace: Trace) -> Iterator[Finding]:
    delayed: dict[Injection, list[Call]] = {}
    for call, cause in trace.holdups.items():
        if isinstance(call, Call) and cause.fault.kind is FaultKind.DELAY:
            delayed.setdefault(cause, []).append(call)
    for cause, calls in delayed.items():
        if cause.fault.part is not None and calls[0].posted <= trace.duration:
            by = wording.duration(cause.fault.by)
            yield Finding(
                "slow-part",
                f"{cause.fault.part.name} adds {by} to {wording.place(calls[0])}",
                fold((it.rank, f"[is|are] slowed in {wording.name(it)}", it.site) for it in calls),
                "A group goes at the pace of its slowest link.",
                cause.victims * (len(cause.victims) < trace.world),
                cause.time,
            )


def _about_the_stuck(trace: Trace, cluster: Cluster, finding: Finding) -> str:
    held = [
        (call, cause)
        for call, cause in trace.holdups.items()
        if isinstance(call, Call)
        and cause.fault.part is not None
        and finding.message.startswith(f"{cause.fault.part.name} ")
    ]
    if not held:
        return ""
    ways, cause = Routes(cluster), held[0][1]
    stuck = dict.fromkeys(ways.of(call) for call, its in held if its is cause)
    stuck_links = [way.path.links() for way in stuck]
    # What got across before the cut, or between two outages, says nothing.
    through = (it.path for it in trace.passages if it.since >= cause.time)
    cleared = {
        link for links in map(Path.links, through) if links not in stuck_links for link in links
    }
    return _from_the_pattern(cluster, cause, stuck_links, cleared, "stuck")


def _slow_parts(trace: Trace, cluster: Cluster) -> Iterator[Finding]:
    slowed = [it for it in trace.passages if it.cause and it.since <= trace.duration]
    for passages in partition(slowed, lambda it: it.cause and it.cause.fault.index):
        worst, cause = max(passages, key=lambda it: it.slowdown), passages[0].cause
        assert cause is not None
        assert cause.fault.part is not None
        cleared = _seen_at_full_speed(trace, cause, passages)
        pattern = _from_the_pattern(
            cluster, cause, [it.path.links() for it in passages], cleared, "slow"
        )
        yield Finding(
            "slow-part",
            f"{cause.fault.part.name} has {cause.fault.share * 100:.3g}% of its bandwidth, "
            f"and {wording.place(worst.call)} goes {worst.slowdown:.1f} times as slowly",
            fold(
                (rank, f"[is|are] slowed in {wording.operation(it.call)}", it.call.site)
                for it in passages
                for rank in _party(it.call)
            )[:_MOST_ROWS],
            f"A group goes at the pace of its slowest link. {pattern}".strip(),
            cause.victims * (len(cause.victims) < trace.world),
            passages[0].since,
        )


def _party(call: Call) -> Sequence[int]:
    if call.signature.kind in POINT_TO_POINT and call.peer is not None:
        return call.rank, call.peer
    return call.group.members


def _seen_at_full_speed(trace: Trace, cause: Injection, slowed: Sequence[TransferTime]) -> set[int]:
    slow = {it.path for it in slowed}
    return {
        link
        for it in trace.passages
        if it.cause is None and it.path not in slow and cause.time <= it.since < cause.until
        for stretch in it.path.stretches
        if it.demand.on(stretch) >= _BUSY
        for link in stretch.links
    }


def suspects(
    cluster: Cluster, troubled: Sequence[set[int]], cleared: set[int]
) -> list[ClusterPart]:
    """The parts that all the troubled paths cross, and no sound one does."""
    shortest = min(troubled, key=len)
    if len(shortest) > _MOST_LINKS:
        return []
    left = [part for part in parts.owners_of(cluster, shortest) if cleared.isdisjoint(part.links)]
    for links in troubled:
        left = [part for part in left if not links.isdisjoint(part.links)]
    return left


def _from_the_pattern(
    cluster: Cluster, cause: Injection, troubled: Sequence[set[int]], cleared: set[int], state: str
) -> str:
    """What an operator could tell, who knew of no fault. Two faults may leave no suspect."""
    found, part = suspects(cluster, troubled, cleared), cause.fault.part
    if part is None or all(part.links.isdisjoint(it.links) for it in found):
        return ""
    shared = f"every {state} operation crosses and no sound one does"
    if len(found) == 1:
        return f"The pattern alone points to {found[0].name}, which {shared}."
    found.sort(key=lambda it: (it.name != part.name, part.links.isdisjoint(it.links)))
    names = [it.name for it in found]
    listed = ", ".join(names[:_MOST_NAMES]) + " and more" * (len(names) > _MOST_NAMES)
    return f"The pattern alone leaves {len(names)} parts that {shared}: {listed}."

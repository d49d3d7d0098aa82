"""Names the part of the cluster that stuck or slow ranks have in common."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence

from emulator.comm.links.cluster_routes import Routes
from emulator.diagnosis import wording
from emulator.diagnosis.findings import Finding, fold, partition
from emulator.model.faults.fault import FaultKind
from emulator.model.operations import POINT_TO_POINT
from emulator.model.trace.calls import Call
from emulator.model.trace.injections import Injection, TransferTime
from emulator.model.trace.trace import Trace
from emulator.network import parts
from emulator.network.cluster import Cluster
from emulator.network.parts import ClusterPart
from emulator.network.paths import TrafficPath

# Findings whose cause may lie in the hardware. The others are bugs in the program.
_OF_HARDWARE = {"died", "link-down", "never-arrived", "slow-link", "slow-rank", "stalled"}
# An operation that keeps a link busy for less of its time may not reveal that the link is slow.
_BUSY = 0.5
_MOST_LINKS = 4096  # a path with more links narrows nothing down
_MOST_NAMES = 4
_MOST_ROWS = 4


def name_shared_parts(trace: Trace, cluster: Cluster, found: Sequence[Finding]) -> list[Finding]:
    slow = list(_slow_parts(trace, cluster))
    named = [_with_shared_part(trace, cluster, finding, slow) for finding in found]
    causes = {finding.advice for finding in named}
    named += [finding for finding in slow if finding.advice not in causes]
    # A fault that made a wait time out is already reported, together with its part.
    blamed = {finding.culprits for finding in found if finding.code in _OF_HARDWARE}
    lagging = (*_slow_ranks(trace, cluster), *_delaying_parts(trace))
    return named + [finding for finding in lagging if finding.culprits not in blamed]


def _with_shared_part(
    trace: Trace, cluster: Cluster, finding: Finding, slow: list[Finding]
) -> Finding:
    if finding.code == "slow-operation":
        waiting = {rank for row in finding.rows for rank in row.ranks}
        for cause in slow:
            if cause.time <= finding.time and any(waiting & set(row.ranks) for row in cause.rows):
                return dataclasses.replace(
                    finding,
                    code="slow-link",
                    message=f"{cause.message}; {finding.message}",
                    advice=cause.advice,
                    culprits=cause.culprits,
                )
    if finding.code not in _OF_HARDWARE:
        return finding
    if hint := _hint_from_routes(trace, cluster, finding) or _hint_from_culprits(cluster, finding):
        return dataclasses.replace(finding, advice=f"{finding.advice} {hint}".strip())
    return finding


def _hint_from_culprits(cluster: Cluster, finding: Finding) -> str:
    ranks = finding.culprits
    if (part := _shared_by(cluster, ranks)) is None:
        return ""
    if len(part.ranks) > len(ranks):
        return f"{wording.ranks(ranks).capitalize()} are all on {part.name}."
    return f"{wording.ranks(ranks).capitalize()} share {part.name}, and no other rank does."


def _shared_by(cluster: Cluster, ranks: Sequence[int]) -> ClusterPart | None:
    nodes = cluster.nodes if cluster.in_use is None else len(cluster.in_use)
    is_informative = 1 < len(ranks) < nodes * cluster.ranks_per_node and nodes > 1
    if not is_informative or min(ranks) < 0:
        return None
    node = parts.node(cluster, cluster.node_of(ranks[0]))
    return parts.serving_only(cluster, ranks) or (node if set(ranks) <= set(node.ranks) else None)


def _slow_ranks(trace: Trace, cluster: Cluster) -> Iterator[Finding]:
    """Reports only ranks that a fault slowed, because a program may give one node more work."""
    faults = (fault for fault in trace.faults if fault.kind is FaultKind.SLOW)
    fired = [firing for fault in faults for firing in trace.firings(fault)]
    ranks = tuple(sorted({rank for firing in fired for rank in firing.victims}))
    if (part := _shared_by(cluster, ranks)) is None:
        return
    lags = ((firing, f"[is|are] {wording.duration(firing.fault.by)} late") for firing in fired)
    yield Finding(
        "slow-part",
        f"{wording.ranks(ranks)} are slow, and share {part.name}",
        fold((rank, text, firing.site) for firing, text in lags for rank in firing.victims),
        "A group goes at the pace of its slowest member.",
        ranks,
        min(firing.time for firing in fired),
    )


def _delaying_parts(trace: Trace) -> Iterator[Finding]:
    delayed: dict[Injection, list[Call]] = {}
    for call, cause in trace.blocked_by.items():
        if isinstance(call, Call) and cause.fault.kind is FaultKind.DELAY:
            delayed.setdefault(cause, []).append(call)
    for cause, calls in delayed.items():
        if cause.fault.part is not None and calls[0].posted <= trace.duration:
            by = wording.duration(cause.fault.by)
            yield Finding(
                "slow-part",
                f"{cause.fault.part.name} adds {by} to {wording.place(calls[0])}",
                fold((c.rank, f"[is|are] slowed in {wording.name(c)}", c.site) for c in calls),
                "A group goes at the pace of its slowest link.",
                _culprits(trace, cause),
                cause.time,
            )


def _hint_from_routes(trace: Trace, cluster: Cluster, finding: Finding) -> str:
    blocked = [
        (call, cause)
        for call, cause in trace.blocked_by.items()
        if isinstance(call, Call)
        and cause.fault.part is not None
        and finding.message.startswith(f"{cause.fault.part.name} ")
    ]
    if not blocked:
        return ""
    routes, cause = Routes(cluster), blocked[0][1]
    stuck = dict.fromkeys(routes.of(call) for call, blocker in blocked if blocker is cause)
    stuck_links = [route.path.links() for route in stuck]
    # Traffic that got across before the cut, or between two outages, clears no link.
    through = (transfer.path for transfer in trace.transfer_times if transfer.since >= cause.time)
    cleared = {
        link
        for links in map(TrafficPath.links, through)
        if links not in stuck_links
        for link in links
    }
    return _hint_from_pattern(cluster, cause, stuck_links, cleared, "stuck")


def _slow_parts(trace: Trace, cluster: Cluster) -> Iterator[Finding]:
    slowed = (t for t in trace.transfer_times if t.cause and t.since <= trace.duration)
    for transfers in partition(slowed, lambda t: t.cause and t.cause.fault.index):
        worst, cause = max(transfers, key=lambda transfer: transfer.slowdown), transfers[0].cause
        assert cause is not None
        assert cause.fault.part is not None
        cleared = _seen_at_full_speed(trace, cause, transfers)
        paths = [transfer.path.links() for transfer in transfers]
        hint = _hint_from_pattern(cluster, cause, paths, cleared, "slow")
        yield Finding(
            "slow-part",
            f"{cause.fault.part.name} has {cause.fault.share * 100:.3g}% of its bandwidth, "
            f"and {wording.place(worst.call)} goes {worst.slowdown:.1f} times as slowly",
            fold(
                (rank, f"[is|are] slowed in {wording.operation(transfer.call)}", transfer.call.site)
                for transfer in transfers
                for rank in _participants(transfer.call)
            )[:_MOST_ROWS],
            f"A group goes at the pace of its slowest link. {hint}".strip(),
            _culprits(trace, cause),
            transfers[0].since,
        )


def _culprits(trace: Trace, cause: Injection) -> tuple[int, ...]:
    """A part that all ranks are behind singles out none of them."""
    return cause.victims if len(cause.victims) < trace.world else ()


def _participants(call: Call) -> Sequence[int]:
    if call.signature.kind in POINT_TO_POINT and call.peer is not None:
        return call.rank, call.peer
    return call.group.members


def _seen_at_full_speed(trace: Trace, cause: Injection, slowed: Sequence[TransferTime]) -> set[int]:
    slow = {transfer.path for transfer in slowed}
    return {
        link
        for transfer in trace.transfer_times
        if transfer.cause is None
        and transfer.path not in slow
        and cause.time <= transfer.since < cause.until
        for group in transfer.path.link_groups
        if transfer.demand.on(group) >= _BUSY
        for link in group.links
    }


def _suspects(
    cluster: Cluster, affected: Sequence[set[int]], cleared: set[int]
) -> list[ClusterPart]:
    """Returns the parts that all affected paths cross, and that have no cleared link."""
    shortest = min(affected, key=len)
    if len(shortest) > _MOST_LINKS:
        return []
    left = [part for part in parts.owners_of(cluster, shortest) if cleared.isdisjoint(part.links)]
    for links in affected:
        left = [part for part in left if not links.isdisjoint(part.links)]
    return left


def _hint_from_pattern(
    cluster: Cluster, cause: Injection, affected: Sequence[set[int]], cleared: set[int], state: str
) -> str:
    """Says what an operator could infer without knowing the fault. Two faults may hide it."""
    found, part = _suspects(cluster, affected, cleared), cause.fault.part
    if part is None or all(part.links.isdisjoint(suspect.links) for suspect in found):
        return ""
    shared = f"every {state} operation crosses and no sound one does"
    if len(found) == 1:
        return f"The pattern alone points to {found[0].name}, which {shared}."
    found.sort(key=lambda other: (other.name != part.name, part.links.isdisjoint(other.links)))
    names = [suspect.name for suspect in found]
    listed = ", ".join(names[:_MOST_NAMES]) + (" and more" if len(names) > _MOST_NAMES else "")
    return f"The pattern alone leaves {len(names)} parts that {shared}: {listed}."

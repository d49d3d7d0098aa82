"""The trace as a result file holds it. docs/results.md describes the keys."""

from __future__ import annotations

import linecache
from collections.abc import Hashable, Iterator
from typing import TYPE_CHECKING, Any

from dryrank.report import folding
from dryrank.report.text import shorten
from emulator.diagnosis.findings import CODES, Finding, Verdict
from emulator.model.operations import POINT_TO_POINT
from emulator.model.source import Frame, Site
from emulator.model.trace.records import Call, Trace
from emulator.model.trace.trimming import MOST_KEPT, calls_kept
from emulator.model.units import to_seconds

if TYPE_CHECKING:
    from dryrank.report.failure_snapshot import Divergence, FailureSnapshot

# With more than either, like ranks fold.
CALLS_KEPT = 200_000
RANKS_KEPT = 8192
_LONGEST_SOURCE = 200


class _Sites(dict[Site, int]):
    def index(self, site: Site) -> int:
        return self.setdefault(site._replace(handling=None) if site.handling else site, len(self))


def export_trace(trace: Trace, cause: Finding | None = None) -> dict[str, Any]:
    """Each rank's latest calls, as the Flight Recorder keeps them."""
    standstill = _standstill(trace, cause)
    made = [call for call in trace.calls if call.posted <= trace.duration]
    by_rank: list[list[Call]] = [[] for _ in range(trace.world)]
    for call in made:
        by_rank[call.rank].append(call)
    share = calls_kept(trace.world) if trace.trimmed.calls else MOST_KEPT
    by_rank = [_latest(own, share, standstill) for own in by_rank]
    folds = None
    if trace.world > RANKS_KEPT or sum(map(len, by_rank)) > CALLS_KEPT:
        folds = _fold(trace, by_rank, cause, standstill)
        by_rank = [_latest(by_rank[it.shown], CALLS_KEPT // len(folds), standstill) for it in folds]
    kept, sites = {call for own in by_rank for call in own}, _Sites()
    calls = [_call(call, sites.index(call.site), trace.duration) for call in made if call in kept]
    waits = _waits(standstill, sites) if standstill and standstill.nodes else None
    return {
        "groups": [
            {
                "name": group.name,
                "ranks": list(group.members),
                "default": group.is_default,
                "backend": group.backend,
                **({"dimension": group.dimension} if group.dimension else {}),
            }
            for group in trace.groups
        ],
        "sites": [_site(site) for site in sites],
        "calls": calls,
        "calls_left_out": trace.trimmed.calls + len(made) - len(kept),
        **({"machines": trace.machines, "time_scale": trace.time_scale} if trace.is_real else {}),
        "choices": list(map(list, trace.choices.departures())),
        "ends": [to_seconds(trace.ends[rank].time) for rank in range(trace.world)],
        "folds": folds and [it._asdict() | {"ranks": folding.to_spans(it.ranks)} for it in folds],
        "waits": waits,
        "divergence": standstill and _divergence(standstill.divergence),
    }


def _latest(calls: list[Call], share: int, standstill: FailureSnapshot | None) -> list[Call]:
    """With what the cause is about, since a host may have run far ahead of that."""
    if len(calls) <= share or standstill is None:
        return calls if len(calls) <= share else calls[-share:]
    odd = standstill.divergence.call
    place = odd and (odd.group, odd.seq)
    earlier = [it for it in calls[:-share] if it in standstill.calls or (it.group, it.seq) == place]
    return earlier + calls[-share:]


def _standstill(trace: Trace, cause: Finding | None) -> FailureSnapshot | None:
    if cause is None or CODES[cause.code] is Verdict.WARNING:
        return None
    if cause.time < trace.start or any(rank not in trace.ends for rank in cause.culprits):
        return None  # it is about ranks that a script had spawned before these
    from dryrank.report.failure_snapshot import find_standstill  # late, as it needs networkx

    return find_standstill(trace, cause)


def _fold(
    trace: Trace,
    by_rank: list[list[Call]],
    cause: Finding | None,
    standstill: FailureSnapshot | None,
) -> list[folding.Fold]:
    victims = {rank for injection in trace.injections for rank in injection.victims}
    nodes = [node.ranks for node in standstill.nodes] if standstill else []
    roles = folding.roles(cause.culprits if cause else (), victims, nodes)

    def fate(rank: int) -> Hashable:
        return roles.get(rank), trace.ends[rank].shown_status

    def calls(rank: int) -> Hashable:
        return fate(rank), *map(_likeness, by_rank[rank])

    def times(rank: int) -> Hashable:
        return calls(rank), *((call.posted, call.started, call.ended) for call in by_rank[rank])

    def partners(rank: int) -> Iterator[int]:
        yield from (call.peer for call in by_rank[rank] if call.peer is not None)
        groups = {call.group for call in by_rank[rank]}
        for group in sorted(groups, key=lambda it: (len(it.members), it.id)):
            yield from group.members

    likenesses = {"times": times, "calls": calls, "fate": fate}
    return folding.fold(range(trace.world), likenesses, partners)


def _likeness(call: Call) -> Hashable:
    outcome = call.ended is None, call.error is None
    return call.seq, call.signature[:5], len(call.group.members), call.site.frames, outcome


def _site(site: Site) -> dict[str, Any]:
    return {"frames": list(map(_frame, site.frames)), "api": site.api, "via": site.via}


def _frame(frame: Frame) -> dict[str, Any]:
    linecache.checkcache(frame.file)
    return {
        "file": shorten(frame.file),
        "line": frame.line,
        "function": frame.function,
        "source": linecache.getline(frame.file, frame.line).strip()[:_LONGEST_SOURCE],
    }


def _call(call: Call, site: int, end_of_run: int) -> dict[str, Any]:
    signature, members = call.signature, call.group.members
    started, ended = (
        None if time is None or time > end_of_run else to_seconds(time)
        for time in (call.arrival, call.ended)
    )
    optional = {
        "dtype": signature.dtype or None,
        "shapes": [list(shape) for shape in signature.shapes] or None,
        "reduce_op": signature.reduce_op,
        "root": None if signature.root is None else members[signature.root],
        "peer": call.peer,
        "partner": call.partner and call.partner.seq,
        "tag": signature.tag or None,
        "marks": list(filter(None, call.marks)) or None,
        "error": None if ended is None else call.error,
    }
    return {
        "rank": call.rank,
        "group": call.group.id,
        "seq": call.seq,
        "kind": signature.kind.value,
        "bytes": signature.nbytes,
        "site": site,
        "posted": to_seconds(call.posted),
        **({} if call.arrival == call.posted else {"started": started}),
        "ended": ended,
        **{key: value for key, value in optional.items() if value is not None},
    }


def _waits(standstill: FailureSnapshot, sites: _Sites) -> dict[str, Any]:
    nodes = [
        {
            "ranks": folding.to_spans(node.ranks),
            "text": node.text,
            "site": sites.index(node.site),
            "since": None if node.since is None else to_seconds(node.since),
            "in_call": node.is_in_a_call,
            "waits_for": node.waits_for,
            "on_cycle": node.is_on_a_cycle,
        }
        for node in standstill.nodes
    ]
    return {"time": to_seconds(standstill.time), "nodes": nodes}


def _divergence(divergence: Divergence) -> dict[str, Any]:
    call = divergence.call
    is_collective = call is not None and call.signature.kind not in POINT_TO_POINT
    return {
        "time": to_seconds(divergence.time),
        "group": call.group.id if call and is_collective else None,
        "seq": call.seq if call and is_collective else None,
    }

"""Reducing a run's trace to what a result file holds of it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from dryrank.report import folding, schema
from dryrank.report.rows import source_line
from emulator.diagnosis.findings import CODES, Finding, Verdict
from emulator.model.recorder_entries import NO_DESCRIPTION
from emulator.model.source import CallSite
from emulator.model.trace.calls import Call, Group
from emulator.model.trace.rank_events import NewGroupCall
from emulator.model.trace.trace import Trace
from emulator.model.trace.trimming import MOST_KEPT, calls_kept
from emulator.model.units import to_seconds

if TYPE_CHECKING:
    from dryrank.report.failure_snapshot import FailureSnapshot

# A trace with more calls or more ranks than this keeps one rank of each set that did the same.
MAX_CALLS = 200_000
MAX_RANKS = 8192


class _SiteTable(dict[CallSite, int]):
    def index(self, site: CallSite) -> int:
        return self.setdefault(site._replace(handling=None) if site.handling else site, len(self))


def export_trace(trace: Trace, cause: Finding | None = None) -> schema.TraceRecord:
    """Keeps each rank's latest calls, as the Flight Recorder does."""
    sites = _SiteTable()
    descriptions = _descriptions(trace)
    snapshot = _snapshot(trace, cause, sites, descriptions)
    posted = [call for call in trace.calls if call.posted <= trace.duration]
    by_rank: list[list[Call]] = [[] for _ in range(trace.world)]
    for call in posted:
        by_rank[call.rank].append(call)
    limit = calls_kept(trace.world) if trace.trimmed.calls else MOST_KEPT
    by_rank = [_latest(calls, limit, snapshot) for calls in by_rank]
    folds = None
    if trace.world > MAX_RANKS or sum(map(len, by_rank)) > MAX_CALLS:
        folds = _fold(trace, by_rank, cause, snapshot)
        limit = MAX_CALLS // len(folds)
        by_rank = [_latest(by_rank[fold.shown], limit, snapshot) for fold in folds]
    kept = {call for calls in by_rank for call in calls}
    records = [_call(c, sites.index(c.site), trace.duration) for c in posted if c in kept]
    shown = [fold.shown for fold in folds] if folds else range(trace.world)
    compute, compute_left_out = _compute(trace, shown, sites)
    return schema.TraceRecord(
        groups=[
            schema.GroupRecord(
                g.name,
                list(g.members),
                g.is_default,
                g.backend,
                g.dimension or None,
                descriptions.get(g),
            )
            for g in trace.groups
        ],
        sites=list(map(_site, sites)),
        calls=records,
        calls_left_out=trace.trimmed.calls + len(posted) - len(kept),
        compute=compute,
        compute_left_out=compute_left_out,
        machines=trace.machines if trace.is_real else None,
        time_scale=trace.time_scale if trace.is_real else None,
        choices=list(map(list, trace.choices.departures())),
        ends=[to_seconds(trace.ends[rank].time) for rank in range(trace.world)],
        folds=folds,
        waits=snapshot.waits if snapshot else None,
        divergence=snapshot.divergence if snapshot else None,
    )


def _descriptions(trace: Trace) -> dict[Group, str]:
    """Returns the names that a scenario, or a program's `group_desc`, gave to groups."""
    given = {
        (call.name, call.members[0]): call.description
        for timed in trace.events
        if isinstance(call := timed.event, NewGroupCall) and call.is_member
        if call.description != NO_DESCRIPTION
    }
    keys = {group: (group.name, group.members[0]) for group in trace.groups if not group.is_default}
    return {group: given[key] for group, key in keys.items() if key in given}


def _site(site: CallSite) -> schema.SiteRecord:
    name, frame = site.library or (None, None)
    frames = list(map(source_line, site.frames))
    return schema.SiteRecord(frames, site.api, site.via, name, frame and source_line(frame))


def _compute(
    trace: Trace, shown: Sequence[int], sites: _SiteTable
) -> tuple[list[schema.ComputeRecord], int]:
    """Returns the latest work of the ranks that are shown, and a count of the rest.

    What a rank had queued for after its end never ran.
    """
    records: list[schema.ComputeRecord] = []
    total, limit = trace.gpu_work_trimmed, max(MAX_CALLS // max(len(shown), 1), 1)
    for rank in sorted(trace.gpu_work.keys() & trace.ends.keys()):
        end = min(trace.ends[rank].time, trace.duration)
        done = sorted((w for w in trace.gpu_work[rank] if w.start < end), key=lambda w: w.start)
        total += len(done)
        for work in done[-limit:] if rank in shown else ():
            times = to_seconds(work.start), to_seconds(min(work.end, end))
            site = sites.index(work.site)
            records.append(
                schema.ComputeRecord(rank, work.gpu, work.stream, *times, work.operators, site)
            )
    return records, total - len(records)


def _latest(calls: list[Call], limit: int, snapshot: FailureSnapshot | None) -> list[Call]:
    """Also keeps the calls that the failure is about, since a CPU may run far ahead of its GPU."""
    if len(calls) <= limit:
        return calls
    earlier = list(filter(snapshot.involves, calls[:-limit])) if snapshot else []
    return earlier + calls[-limit:]


def _snapshot(
    trace: Trace, cause: Finding | None, sites: _SiteTable, descriptions: dict[Group, str]
) -> FailureSnapshot | None:
    if cause is None or CODES[cause.code] is Verdict.WARNING:
        return None
    if cause.time < trace.start or any(rank not in trace.ends for rank in cause.culprits):
        return None  # the finding is about ranks that a script had spawned before these
    from dryrank.report.failure_snapshot import FailureSnapshot  # late, as few runs need it

    return FailureSnapshot(trace, cause, sites.index, descriptions)


def _fold(
    trace: Trace, by_rank: list[list[Call]], cause: Finding | None, snapshot: FailureSnapshot | None
) -> list[schema.FoldRecord]:
    victims = {rank for injection in trace.injections for rank in injection.victims}
    nodes = snapshot.waits.nodes if snapshot and snapshot.waits else []
    return folding.fold_ranks(
        [trace.ends[rank].shown_status for rank in range(trace.world)],
        folding.roles(cause.culprits if cause else (), victims, nodes),
        lambda rank: map(_summarize, by_rank[rank]),
        [group.members for group in trace.groups],
    )


def _summarize(call: Call) -> folding.CallSummary:
    outcome = call.ended is None, call.error is None
    key = call.seq, call.signature[:5], len(call.group.members), call.site.frames, outcome
    times = call.posted, call.started, call.ended
    return folding.CallSummary(key, times, call.peer, call.group.id)


def _call(call: Call, site: int, end_of_run: int) -> schema.CallRecord:
    signature, members = call.signature, call.group.members
    started, ended = (
        None if time is None or time > end_of_run else to_seconds(time)
        for time in (call.arrival, call.ended)
    )
    record = schema.CallRecord(
        rank=call.rank,
        group=call.group.id,
        seq=call.seq,
        kind=signature.kind.value,
        bytes=signature.nbytes,
        site=site,
        posted=to_seconds(call.posted),
        ended=ended,
    )
    if call.arrival != call.posted:
        record["started"] = started
    if signature.dtype:
        record["dtype"] = signature.dtype
    if signature.shapes:
        record["shapes"] = [list(shape) for shape in signature.shapes]
    if signature.reduce_op is not None:
        record["reduce_op"] = signature.reduce_op
    if signature.root is not None:
        record["root"] = members[signature.root]
    if call.peer is not None:
        record["peer"] = call.peer
    if call.partner is not None:
        record["partner"] = call.partner.seq
    if signature.tag:
        record["tag"] = signature.tag
    if training := call.training:
        if training.step:
            record["after_step" if training.is_after_step else "step"] = training.step
        if training.module:
            record["module"] = training.module
        if training.parameter:
            record["parameter"] = training.parameter
    if marks := list(filter(None, call.marks)):
        record["marks"] = marks
    if ended is not None and call.error is not None:
        record["error"] = call.error
    return record

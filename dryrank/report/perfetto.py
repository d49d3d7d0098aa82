"""A trace for ui.perfetto.dev, in Chrome's JSON trace format. Each rank is shown as a process."""

from __future__ import annotations

import heapq
import itertools
import json
from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

from dryrank.report.records import from_spans
from dryrank.report.saved_runs import (
    FiredFault,
    SavedAttempt,
    attempts_of,
    is_message,
    sections_of,
    start_of,
    text_of,
)
from dryrank.report.schema import (
    TRAINING_KEYS,
    AnyFile,
    CallRecord,
    FoldRecord,
    SiteRecord,
    WaitNode,
)
from dryrank.report.text import printable
from emulator.diagnosis import wording
from emulator.diagnosis.findings import group_by
from emulator.model.units import from_seconds

MAX_UNFOLDED = 128
_TIDS_PER_PROCESS = 10_000  # Perfetto wants thread ids to be distinct across processes
_FIRST_STREAM = 9000  # among those ids; the lower ones are for calls
_GAP = 2  # nanoseconds, so that rounding cannot make one slice overlap the next
_ARGUMENTS = ("seq", "dtype", "shapes", "bytes", "reduce_op", "root", "peer", "tag", "error")

TraceEvent = dict[str, Any]


class _Slice(NamedTuple):
    start: int
    end: int
    pid: int
    tid: int
    call: CallRecord


def render_perfetto(file: AnyFile) -> bytes:
    events: list[TraceEvent] = []
    pids, flow_ids = itertools.count(1), itertools.count(1)
    sections = sections_of(file)
    for section in sections:
        for run in section.runs:
            for number, attempt in enumerate(attempts := attempts_of(run)):
                names = [
                    (section.file, len(sections)),
                    (run.mode, len(section.runs)),
                    (f"attempt {number}", len(attempts)),
                ]
                prefix = "".join(f"{name}: " for name, count in names if count > 1)
                events += _diagnosis_events(attempt, text_of(run), prefix, next(pids))
                events += _rank_events(attempt, prefix, pids, flow_ids)
    return f"{json.dumps({'displayTimeUnit': 'ns', 'traceEvents': events})}\n".encode()


def _diagnosis_events(
    attempt: SavedAttempt, diagnosis: str, prefix: str, pid: int
) -> Iterator[TraceEvent]:
    yield from _process(pid, prefix + "diagnosis")
    whole_run = _span(attempt.outcome, "run", attempt.started, attempt.ended, pid)
    yield whole_run | {"args": {"diagnosis": printable(diagnosis)}}
    yield from (_fault(fired, pid) for fired in attempt.fired_faults)
    if divergence := attempt.divergence:
        yield _instant("point of divergence", "run", divergence.time, pid) | {"s": "g"}


def _rank_events(
    attempt: SavedAttempt, prefix: str, pids: Iterator[int], flow_ids: Iterator[int]
) -> Iterator[TraceEvent]:
    culprits = set(attempt.culprits)
    nodes = {rank: node for node in attempt.wait_nodes for rank in from_spans(node.ranks)}
    faults: defaultdict[int, list[FiredFault]] = defaultdict(list)
    for fired in attempt.fired_faults:
        for rank in fired.firing.ranks:
            faults[rank].append(fired)
    all_slices: list[_Slice] = []
    for fold in attempt.lanes(MAX_UNFOLDED):
        pid, calls = next(pids), attempt.calls_by_rank[fold.shown]
        yield from _process(pid, prefix + _title(fold, fold.shown in culprits))
        slices = list(_slices(attempt, calls, pid))
        for row, tid in enumerate(sorted({piece.tid for piece in slices})):
            yield _metadata("thread_name", pid, tid, name="overlapping calls" if row else "calls")
        for start, end, _, tid, call in slices:
            length = max(end - start - _GAP, 0) / 1000
            yield _call(attempt, call) | _at(start, pid, tid) | {"ph": "X", "dur": length}
        all_slices += slices
        yield from _compute_events(attempt, fold.shown, pid)
        yield from (_fault(fired, pid) for fired in faults[fold.shown])
        yield from _waits_and_end(attempt, fold.shown, calls, nodes.get(fold.shown), pid)
    yield from _flows(all_slices, flow_ids)


def _compute_events(attempt: SavedAttempt, rank: int, pid: int) -> Iterator[TraceEvent]:
    """Each stream is a thread, below those of the calls."""
    streams = group_by(attempt.compute_by_rank[rank], lambda work: (work.gpu, work.stream))
    tids = range(pid * _TIDS_PER_PROCESS + _FIRST_STREAM, (pid + 1) * _TIDS_PER_PROCESS)
    for tid, (gpu, stream) in zip(tids, sorted(streams), strict=False):
        yield _metadata("thread_name", pid, tid, name=printable(f"GPU {gpu}, {stream}"))
        for work in streams[gpu, stream]:
            start, site = from_seconds(work.started), attempt.trace.sites[work.site]
            length = max(from_seconds(work.ended) - start - _GAP, 0) / 1000
            args = {"operators": work.operators, "source": printable(_source(site))}
            event = {"ph": "X", "name": "compute", "cat": "compute", "dur": length, "args": args}
            yield event | _at(start, pid, tid)


def _source(site: SiteRecord) -> str:
    return "\n".join(f"{f.file}:{f.line}   {f.source}".strip() for f in site.frames)


def _title(fold: FoldRecord, is_culprit: bool) -> str:
    ranks = list(from_spans(fold.ranks))
    title = wording.ranks(ranks) + (f", shown as rank {fold.shown}" if len(ranks) > 1 else "")
    return f"{title} (culprit)" if is_culprit else title


def _process(pid: int, name: str) -> Iterator[TraceEvent]:
    tid = pid * _TIDS_PER_PROCESS
    yield _metadata("process_name", pid, tid, name=printable(name))
    yield _metadata("process_sort_index", pid, tid, sort_index=pid)
    yield _metadata("thread_name", pid, tid, name="events")


def _metadata(kind: str, pid: int, tid: int, **args: object) -> TraceEvent:
    return {"ph": "M", "name": kind, "ts": 0, "pid": pid, "tid": tid, "args": args}


def _at(time: int, pid: int, tid: int | None = None) -> TraceEvent:
    return {"ts": time / 1000, "pid": pid, "tid": pid * _TIDS_PER_PROCESS if tid is None else tid}


def _instant(name: str, category: str, seconds: float, pid: int) -> TraceEvent:
    event = {"ph": "i", "s": "t", "name": printable(name), "cat": category}
    return event | _at(from_seconds(seconds), pid)


def _span(name: str, category: str, since: float, until: float, pid: int) -> TraceEvent:
    start, end = from_seconds(since), from_seconds(until)
    event = {"ph": "X", "name": printable(name), "dur": max(end - start, 0) / 1000, "cat": category}
    return event | _at(start, pid)


def _fault(fired: FiredFault, pid: int) -> TraceEvent:
    fault, firing = fired
    args = {"fault": printable(fault.fault), "occasion": printable(firing.occasion)}
    return _instant(f"fault: {fault.kind}", "fault", firing.time, pid) | {"args": args}


def _slices(attempt: SavedAttempt, calls: list[CallRecord], pid: int) -> Iterator[_Slice]:
    """Slices of one thread must nest, so each call takes the first thread that is free."""
    started = [(from_seconds(start), c) for c in calls if (start := start_of(c)) is not None]
    busy: list[tuple[int, int]] = []  # a heap of (end, tid)
    first_tid = pid * _TIDS_PER_PROCESS
    free = list(range(first_tid + 1, first_tid + min(len(calls) + 1, _FIRST_STREAM)))
    for start, call in sorted(started, key=lambda pair: pair[0]):
        while busy and (busy[0][0] <= start or not free):
            heapq.heappush(free, heapq.heappop(busy)[1])
        ends = call["ended"], attempt.end_of(call["rank"]), attempt.ended
        end = max(start, from_seconds(next(time for time in ends if time is not None)))
        tid = heapq.heappop(free)
        heapq.heappush(busy, (end, tid))
        yield _Slice(start, end, pid, tid, call)


def _call(attempt: SavedAttempt, call: CallRecord) -> TraceEvent:
    group, site = attempt.trace.groups[call["group"]], attempt.trace.sites[call["site"]]
    fields: dict[str, object] = dict(call)
    args = {key: fields[key] for key in (*_ARGUMENTS, *TRAINING_KEYS, "marks") if key in fields}
    name = group.dimension or group.description or group.name
    args["group"] = f"{name}, of {wording.count(len(group.ranks), 'rank')}"
    if site.frames:
        args["source"] = _source(site)
    args = {key: arg if isinstance(arg, int) else printable(str(arg)) for key, arg in args.items()}
    name = printable(call["kind"])
    if "error" in call:
        name += " (failed)"
    elif call["ended"] is None:
        name += " (never ended)"
    return {"name": name, "cat": "message" if is_message(call) else "collective", "args": args}


def _waits_and_end(
    attempt: SavedAttempt, rank: int, calls: list[CallRecord], node: WaitNode | None, pid: int
) -> Iterator[TraceEvent]:
    for call in calls:
        if start_of(call) is None:
            queued = _instant(f"{call['kind']} (never started)", "queued", call["posted"], pid)
            yield _call(attempt, call) | queued
    if node and node.since is not None and not node.in_call and attempt.trace.waits:
        yield _span(node.text, "wait", node.since, attempt.trace.waits.time, pid)
    if (ended := attempt.end_of(rank)) is not None:
        error = attempt.ranks[rank].error
        args = {"type": printable(error.type), "message": printable(error.message)} if error else {}
        yield _instant(attempt.status_of(rank), "end", ended, pid) | {"args": args}


def _flows(slices: list[_Slice], ids: Iterator[int]) -> Iterator[TraceEvent]:
    """Links a send to its receive, and a collective's members in the order of their arrival."""
    linked: defaultdict[Hashable, list[_Slice]] = defaultdict(list)
    for piece in slices:
        call = piece.call
        if not is_message(call):
            linked[call["group"], call["seq"]].append(piece)
        elif "partner" in call:
            is_send = call["kind"] == "send"
            sender = (call["rank"], call["seq"]) if is_send else (call.get("peer"), call["partner"])
            linked[call["group"], sender].append(piece)
    for chain in linked.values():
        chain.sort(key=lambda piece: (piece.call["kind"] == "recv", piece.start))
        first, flow = chain[0], next(ids)
        # A flow has a start, any number of steps, and a finish.
        phases = ["s", *"t" * (len(chain) - 2), "f"] if len(chain) > 1 else []
        for phase, piece in zip(phases, chain, strict=False):
            # An event belongs to the slice that it lies in, and must not precede the flow's start.
            time = max(piece.start, min(first.start, piece.end - _GAP - 1))
            event = {"ph": phase, "id": flow, "name": printable(first.call["kind"]), "cat": "link"}
            yield event | _at(time, piece.pid, piece.tid) | {"bp": "e"}

"""A trace for ui.perfetto.dev, in Chrome's JSON trace format. Each lane is a process."""

from __future__ import annotations

import heapq
import itertools
import json
from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from dryrank.report.folding import Fold, from_spans
from dryrank.report.lanes import Lanes
from dryrank.report.runs import Attempt, Data, Run, chapters_of, is_message, start_of
from dryrank.report.text import printable
from emulator.diagnosis import wording
from emulator.model.units import from_seconds

MOST_UNFOLDED = 128
_THREADS = 10_000  # ids set aside for each process, since Perfetto wants them distinct
_CLEARANCE = 2  # nanoseconds, so that rounding cannot make one slice overlap the next
_ARGUMENTS = ("seq", "dtype", "shapes", "bytes", "reduce_op", "root", "peer", "tag", "error")


class _Slice(NamedTuple):
    start: int
    end: int
    pid: int
    tid: int
    call: Data


def render_perfetto(data: Data) -> bytes:
    events: list[Data] = []
    pids, flows = itertools.count(1), itertools.count(1)
    chapters = chapters_of(data)
    for chapter, run in ((each, run) for each in chapters for run in each.runs):
        for number, attempt in enumerate(attempts := run.attempts):
            names = [chapter.title] * (len(chapters) > 1) + [run.mode] * (len(chapter.runs) > 1)
            names += [f"attempt {number}"] * (len(attempts) > 1)
            events += _events(run, attempt, "".join(f"{it}: " for it in names), pids, flows)
    return f"{json.dumps({'displayTimeUnit': 'ns', 'traceEvents': events})}\n".encode()


def _events(
    run: Run, attempt: Attempt, prefix: str, pids: Iterator[int], flows: Iterator[int]
) -> Iterator[Data]:
    yield from _overview(run, attempt, prefix, next(pids))
    lanes, slices = Lanes(attempt, MOST_UNFOLDED), list[_Slice]()
    nodes = {rank: node for node in attempt.nodes for rank in from_spans(node["ranks"])}
    hits: defaultdict[int, list[Data]] = defaultdict(list)
    for firing in attempt.firings:
        for rank in firing["ranks"]:
            hits[rank].append(firing)
    blamed = set(attempt.culprits)
    for fold in lanes.folds:
        pid, calls = next(pids), lanes.calls[fold.shown]
        yield from _process(pid, prefix + _title(fold) + " (culprit)" * (fold.shown in blamed))
        own = list(_slices(attempt, calls, pid))
        for row, tid in enumerate(sorted({it.tid for it in own})):
            yield _metadata("thread_name", pid, tid, name="overlapping calls" if row else "calls")
        for it in own:
            length = max(it.end - it.start - _CLEARANCE, 0) / 1000
            yield _call(attempt, it.call) | _at(it.start, pid, it.tid) | {"ph": "X", "dur": length}
        slices += own
        yield from (_fault(firing, pid) for firing in hits[fold.shown])
        yield from _besides_calls(attempt, fold.shown, calls, nodes.get(fold.shown), pid)
    yield from _flows(slices, flows)


def _overview(run: Run, attempt: Attempt, prefix: str, pid: int) -> Iterator[Data]:
    yield from _process(pid, prefix + "diagnosis")
    start, end = from_seconds(attempt.started), from_seconds(attempt.ended)
    whole = {"ph": "X", "name": printable(attempt.outcome), "dur": max(end - start, 0) / 1000}
    yield whole | _at(start, pid) | {"cat": "run", "args": {"diagnosis": printable(run.text)}}
    yield from (_fault(firing, pid) for firing in attempt.firings)
    if divergence := attempt.divergence:
        yield _instant("point of divergence", "run", divergence["time"], pid) | {"s": "g"}


def _title(fold: Fold) -> str:
    return wording.ranks(fold.ranks) + f", shown as rank {fold.shown}" * (len(fold.ranks) > 1)


def _process(pid: int, name: str) -> Iterator[Data]:
    yield _metadata("process_name", pid, pid * _THREADS, name=printable(name))
    yield _metadata("process_sort_index", pid, pid * _THREADS, sort_index=pid)
    yield _metadata("thread_name", pid, pid * _THREADS, name="events")


def _metadata(what: str, pid: int, tid: int, **args: object) -> Data:
    return {"ph": "M", "name": what, "ts": 0, "pid": pid, "tid": tid, "args": args}


def _at(time: int, pid: int, tid: int | None = None) -> Data:
    return {"ts": time / 1000, "pid": pid, "tid": pid * _THREADS if tid is None else tid}


def _instant(name: str, category: str, seconds: float, pid: int) -> Data:
    event = {"ph": "i", "s": "t", "name": printable(name), "cat": category}
    return event | _at(from_seconds(seconds), pid)


def _fault(firing: Data, pid: int) -> Data:
    args = {key: printable(firing[key]) for key in ("fault", "occasion")}
    return _instant(f"fault: {firing['kind']}", "fault", firing["time"], pid) | {"args": args}


def _slices(attempt: Attempt, calls: list[Data], pid: int) -> Iterator[_Slice]:
    """Slices of one thread must nest, so each call takes the first thread that is free."""
    started = [(from_seconds(start), it) for it in calls if (start := start_of(it)) is not None]
    busy: list[tuple[int, int]] = []
    free = list(range(pid * _THREADS + 1, pid * _THREADS + min(len(calls) + 1, _THREADS)))
    for start, call in sorted(started, key=lambda pair: pair[0]):
        while busy and (busy[0][0] <= start or not free):
            heapq.heappush(free, heapq.heappop(busy)[1])
        until = (attempt.end_of(call["rank"]), attempt.ended)
        end = max(start, from_seconds(next(t for t in (call["ended"], *until) if t is not None)))
        tid = heapq.heappop(free)
        heapq.heappush(busy, (end, tid))
        yield _Slice(start, end, pid, tid, call)


def _call(attempt: Attempt, call: Data) -> Data:
    group, site = attempt.trace["groups"][call["group"]], attempt.trace["sites"][call["site"]]
    args = {key: call[key] for key in (*_ARGUMENTS, "marks") if key in call}
    args["group"] = (
        f"{group.get('dimension', group['name'])}, of {wording.count(len(group['ranks']), 'rank')}"
    )
    lines = (f"{it['file']}:{it['line']}   {it.get('source', '')}".strip() for it in site["frames"])
    args |= {"source": "\n".join(lines)} if site["frames"] else {}
    args = {key: it if isinstance(it, int) else printable(str(it)) for key, it in args.items()}
    fate = " (failed)" if "error" in call else " (never ended)" * (call["ended"] is None)
    category = "message" if is_message(call) else "collective"
    return {"name": printable(call["kind"]) + fate, "cat": category, "args": args}


def _besides_calls(
    attempt: Attempt, rank: int, calls: list[Data], node: Data | None, pid: int
) -> Iterator[Data]:
    for call in calls:
        if start_of(call) is None:
            queued = _instant(f"{call['kind']} (never started)", "queued", call["posted"], pid)
            yield _call(attempt, call) | queued
    if node and node["since"] is not None and not node["in_call"]:
        start, end = from_seconds(node["since"]), from_seconds(attempt.trace["waits"]["time"])
        wait = {"ph": "X", "name": printable(node["text"]), "dur": max(end - start, 0) / 1000}
        yield wait | {"cat": "wait"} | _at(start, pid)
    if (ended := attempt.end_of(rank)) is not None:
        entry = attempt.ranks[rank]
        error = {
            key: printable(entry["error"][key]) for key in ("type", "message") if entry["error"]
        }
        yield _instant(attempt.status_of(rank), "end", ended, pid) | {"args": error}


def _flows(slices: list[_Slice], ids: Iterator[int]) -> Iterator[Data]:
    """From a send to its receive, and through a collective's members as they arrived."""
    linked: defaultdict[Hashable, list[_Slice]] = defaultdict(list)
    for it in slices:
        call = it.call
        if not is_message(call):
            linked[call["group"], call["seq"]].append(it)
        elif "partner" in call:
            is_send = call["kind"] == "send"
            sender = (call["rank"], call["seq"]) if is_send else (call.get("peer"), call["partner"])
            linked[call["group"], sender].append(it)
    for chain in linked.values():
        chain.sort(key=lambda it: (it.call["kind"] == "recv", it.start))
        first, flow = chain[0], next(ids)
        phases = ["s", *"t" * (len(chain) - 2), "f"] if len(chain) > 1 else []
        for phase, it in zip(phases, chain, strict=False):
            # An event belongs to the slice that it lies in, and must not precede the flow's start.
            time = max(it.start, min(first.start, it.end - _CLEARANCE - 1))
            event = {"ph": phase, "id": flow, "name": printable(first.call["kind"]), "cat": "link"}
            yield event | _at(time, it.pid, it.tid) | {"bp": "e"}

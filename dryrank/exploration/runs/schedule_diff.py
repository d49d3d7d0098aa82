"""Describing a run's schedule in words, and the first place where two runs diverge."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator

from dryrank.exploration.runs.harness import ExploredRun
from dryrank.exploration.schedules.departures import Departure
from dryrank.exploration.schedules.event_log import LoggedEvent
from dryrank.report import text as report
from dryrank.report.rows import render_rows
from dryrank.result import traces_of
from emulator.comm.life_cycle import JITTER_STEP
from emulator.comm.rank_tasks import RankTask
from emulator.diagnosis import wording
from emulator.diagnosis.findings import Row, partition
from emulator.kernel.choices import Topic
from emulator.kernel.tasks import ThreadChoice
from emulator.model.faults.triggers import ordinal
from emulator.model.operations import OpKind
from emulator.model.trace.calls import Call
from emulator.model.trace.rendezvous import GroupJoin

SET_ORDER_ADVICE = (
    "Real ranks hash strings differently, so a set of strings has another order on each. Go "
    "through it with sorted(), or have one rank send its order to the others."
)


def departure_rows(run: ExploredRun) -> list[Row]:
    seeds = run.case.hash_seeds
    return [_departure_row(run, departure) for departure in run.case.schedule] + [
        Row(tuple(ranks), f"[has|have] the string-hash seed {seeds[ranks[0]]}")
        for ranks in partition(range(len(seeds)), seeds.__getitem__)
    ]


def describe_schedule(run: ExploredRun) -> str:
    rows = departure_rows(run)
    if run.case.hash_seeds:
        return f"It depends on how strings are hashed:\n\n{table(rows)}\n\n{SET_ORDER_ADVICE}"
    return f"The schedule departs from the plain one:\n\n{table(rows)}" if rows else ""


def departure_sentences(run: ExploredRun) -> list[str]:
    return [
        wording.with_subject(row.ranks, row.text)
        + "".join(f" ({report.relative_path(top.file)}:{top.line})" for top in row.site.frames[:1])
        for row in departure_rows(run)
    ]


def _departure_row(run: ExploredRun, departure: Departure) -> Row:
    topic, rank, nth, pick = departure
    if topic is Topic.TURN:
        return _held_back_row(run, rank, nth)
    if (call := run.scheduler.calls.get(departure.point)) is None:
        return Row((rank,), f"take[s] option {pick} of a decision")
    if isinstance(call, ThreadChoice):
        return _thread_row(rank, call.ready[pick], call.ready[0])
    if isinstance(call, GroupJoin):
        if call.group_spec.is_lazy:
            return Row((call.rank,), "publish[es] its new address late", call.site)
        return Row((call.rank,), "read[s] its peers' addresses early", call.site)
    match topic:
        case Topic.DELAY:
            text = f"take[s] {wording.duration(pick * JITTER_STEP)} longer over"
        case Topic.SENDER:
            text = f"[is|are] matched with rank {call.peer} in"
        case Topic.BUFFER:
            sizes = call.group.traits.send_buffers
            text = f"[has|have] a send buffer of {sizes[pick % len(sizes)]:,} bytes for"
        case Topic.REACH:
            text = f"let[s] {wording.count(pick, 'peer')} finish"
        case _:
            text = "depart[s] in"
    return Row((call.rank,), f"{text} {wording.operation(call)}", call.site)


def _thread_row(rank: int, chosen: RankTask, passed_over: RankTask) -> Row:
    first, second = (
        f"the thread {task.background.started.name!r}" if task.background else "the main thread"
        for task in (chosen, passed_over)
    )
    return Row((rank,), f"run[s] {first} before {second}")


def _held_back_row(run: ExploredRun, rank: int, turn: int) -> Row:
    events = [event for event in run.events if event.rank == rank]
    held = next((event for event in events if event.turn >= turn), None)
    if held is None:
        return Row((rank,), "[is|are] held back")
    if held.description == "exit":
        return Row((rank,), "[is|are] held back on its way to the end", held.site)
    so_far = events[: events.index(held) + 1]
    count = sum(event.description == held.description for event in so_far)
    which = f"its {ordinal(count)} " if count > 1 else ""
    return Row((rank,), f"[is|are] held back before {which}{held.description}", held.site)


def first_divergence(plain: ExploredRun, other: ExploredRun) -> Iterator[Row]:
    """Yields the earliest wildcard receive or store call that gave a rank another answer."""
    plain_receives = _wildcard_receives(plain)
    senders = [
        (theirs, plain_receives[place])
        for place, theirs in _wildcard_receives(other).items()
        if place in plain_receives and plain_receives[place].peer != theirs.peer
    ]
    if senders:
        theirs, ours = min(senders, key=lambda pair: pair[0].posted)
        text = f"take[s] the message of rank {theirs.peer}, not of rank {ours.peer}, in"
        yield Row((theirs.rank,), f"{text} {wording.operation(theirs)}", theirs.site)
        return
    answers: defaultdict[int, list[LoggedEvent]] = defaultdict(list)
    for event in reversed(plain.events):
        if event.answer is not None:
            answers[event.rank].append(event)
    for event in other.events:
        expected = answers[event.rank]
        if event.answer is not None and expected and expected.pop().answer != event.answer:
            call = f"{event.description}({', '.join(map(repr, event.keys[:3]))})"
            yield Row((event.rank,), f"get[s] another answer from {call}", event.site)
            return


def _wildcard_receives(run: ExploredRun) -> dict[object, Call]:
    """Keyed by sequence number, since the traces of long runs need not keep the same calls."""
    return {
        (trace.attempt, call.rank, call.group.name, call.seq): call
        for trace in traces_of(run.result)
        for call in trace.calls
        if call.signature.kind is OpKind.RECV and call.signature.peer is None
    }


def table(rows: list[Row]) -> str:
    return report.printable("\n".join(render_rows(rows)))


def describe_nondeterminism(one: ExploredRun, other: ExploredRun) -> str | None:
    """Describes the first event at which two runs of one schedule differ, if there is one."""
    for number, (ours, theirs) in enumerate(itertools.zip_longest(one.events, other.events), 1):
        if ours is None or theirs is None or ours.identity != theirs.identity:
            head = f"two runs of the same schedule first differ at event {number}"
            return f"{head}\n\n{table(_event_rows(ours, theirs))}"
    return None


def _event_rows(ours: LoggedEvent | None, theirs: LoggedEvent | None) -> list[Row]:
    if ours and theirs and (ours.rank, ours.description) == (theirs.rank, theirs.description):
        how = "with other values" if ours.content != theirs.content else "at another time"
        return [Row((ours.rank,), f"get[s] to {ours.description} {how}", ours.site)]
    return [
        Row((event.rank,), f"get[s] to {event.description} in the {which} run", event.site)
        for event, which in ((ours, "first"), (theirs, "second"))
        if event is not None
    ]

"""Schedules, and the places where two runs part, in words."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from dryrank.exploration.runs.run import Run
from dryrank.exploration.schedules.departures import Departure
from dryrank.exploration.schedules.event_log import LoggedEvent, first_difference
from dryrank.report import text as report
from dryrank.result import traces_of
from emulator.backends.nccl import rules as nccl
from emulator.backends.ucc import rules as ucc
from emulator.comm.world import DELAY_STEP
from emulator.diagnosis import wording
from emulator.diagnosis.findings import Row, partition
from emulator.kernel.choices import Topic
from emulator.model.faults.triggers import ordinal
from emulator.model.operations import Kind
from emulator.model.trace.records import Call, GroupJoin

ORDER_OF_A_SET = (
    "Real ranks hash strings differently, so a set of strings has another order on each. Go "
    "through it with sorted(), or have one rank send its order to the others."
)


def departures(run: Run) -> list[Row]:
    seeds = run.case.hash_seeds
    return [_departure(run, each) for each in run.case.schedule] + [
        Row(tuple(ranks), f"[has|have] the string-hash seed {seeds[ranks[0]]}")
        for ranks in partition(range(len(seeds)), seeds.__getitem__)
    ]


def schedule(run: Run) -> str:
    rows = departures(run)
    if run.case.hash_seeds:
        return f"It depends on how strings are hashed:\n\n{table(rows)}\n\n{ORDER_OF_A_SET}"
    return f"The schedule departs from the plain one:\n\n{table(rows)}" if rows else ""


def sentences(run: Run) -> list[str]:
    return [
        wording.they(row.ranks, row.text)
        + "".join(f" ({report.shorten(it.file)}:{it.line})" for it in row.site.frames[:1])
        for row in departures(run)
    ]


def _departure(run: Run, departure: Departure) -> Row:
    topic, rank, nth, pick = departure
    if topic is Topic.TURN:
        own = [event for event in run.events if event.rank == rank]
        held = next((event for event in own if event.turn >= nth), None)
        if held is None:
            return Row((rank,), "[is|are] held back")
        if held.what == "exit":
            return Row((rank,), "[is|are] held back on its way to the end", held.site)
        count = sum(event.what == held.what for event in own[: own.index(held) + 1])
        which = f"its {ordinal(count)} " if count > 1 else ""
        return Row((rank,), f"[is|are] held back before {which}{held.what}", held.site)
    if (call := run.steering.subjects.get(departure.place)) is None:
        return Row((rank,), f"take[s] option {pick} of a decision")
    if isinstance(call, GroupJoin):
        is_nccl = call.enrolment.is_lazy
        what = (
            "publish[es] its new address late" if is_nccl else "read[s] its peers' addresses early"
        )
        return Row((call.rank,), what, call.site)
    sizes = nccl.SEND_BUFFERS if call.group.backend == "nccl" else ucc.SEND_BUFFERS
    texts = {
        Topic.DELAY: f"take[s] {wording.duration(pick * DELAY_STEP)} longer over",
        Topic.SENDER: f"[is|are] matched with rank {call.peer} in",
        Topic.BUFFER: f"[has|have] a send buffer of {sizes[pick % len(sizes)]:,} bytes for",
        Topic.REACH: f"let[s] {wording.count(pick, 'peer')} finish",
    }
    return Row(
        (call.rank,), f"{texts.get(topic, 'depart[s] in')} {wording.operation(call)}", call.site
    )


def what_differed_first(plain: Run, other: Run) -> Iterator[Row]:
    """The earliest call that told a rank something else, if that shows."""
    usual = _wildcards(plain)
    senders = [
        (theirs, usual[place])
        for place, theirs in _wildcards(other).items()
        if place in usual and usual[place].peer != theirs.peer
    ]
    if senders:
        theirs, ours = min(senders, key=lambda pair: pair[0].posted)
        text = f"take[s] the message of rank {theirs.peer}, not of rank {ours.peer}, in"
        yield Row((theirs.rank,), f"{text} {wording.operation(theirs)}", theirs.site)
        return
    answers: defaultdict[int, list[LoggedEvent]] = defaultdict(list)
    for event in reversed(plain.events):
        answers[event.rank] += [event] * (event.answer is not None)
    for event in (it for it in other.events if it.answer is not None):
        if answers[event.rank] and answers[event.rank].pop().answer != event.answer:
            keys = ", ".join(map(repr, event.keys[:3]))
            yield Row((event.rank,), f"get[s] another answer from {event.what}({keys})", event.site)
            return


def _wildcards(run: Run) -> dict[object, Call]:
    """By their numbers, since two long runs need not keep the same ones."""
    return {
        (trace.attempt, call.rank, call.group.name, call.seq): call
        for trace in traces_of(run.result)
        for call in trace.calls
        if call.signature.kind is Kind.RECV and call.signature.peer is None
    }


def table(rows: list[Row]) -> str:
    return report.printable("\n".join(report.table(rows)))


def nondeterminism(one: Run, other: Run) -> str | None:
    """The first event at which two runs of one schedule differ."""
    if (found := first_difference(one.events, other.events)) is None:
        return None
    number, ours, theirs = found
    head = f"two runs of the same schedule first differ at event {number}"
    if ours and theirs and ours.facts[:2] == theirs.facts[:2]:
        how = "with other values" if ours.content != theirs.content else "at another time"
        rows = [Row((ours.rank,), f"get[s] to {ours.what} {how}", ours.site)]
    else:
        rows = [
            Row((event.rank,), f"get[s] to {event.what} in the {which} run", event.site)
            for event, which in ((ours, "first"), (theirs, "second"))
            if event is not None
        ]
    return f"{head}\n\n{table(rows)}"

"""Putting a scenario together."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence

from emulator.diagnosis.findings import Finding, partition
from emulator.incidents.scenarios import endings, past, steps
from emulator.incidents.scenarios.endings import Ending
from emulator.incidents.scenarios.layout import Layout, spans
from emulator.incidents.scenarios.steps import Block, Item, Message, Repeat, Step
from emulator.incidents.to_trace import Imported
from emulator.model.faults.fault import DEFAULT_GROUP
from emulator.model.job import MOST_GPUS
from emulator.model.operations import POINT_TO_POINT, Kind, Signature, counted_as
from emulator.model.source import Site
from emulator.model.trace.records import Call, Trace
from emulator.model.units import HOUR, MILLISECOND, SECOND

_MOST_LINES = 40  # of the steps before the fault
_MOST_RANKS_WITH_DATA = 64
_MOST_DATA = 16 << 20  # in one step, on all ranks together
_USUAL_NODE = 8
_USUAL_TIMEOUT = 600 * SECOND
_REAL_TIMEOUT = 3 * SECOND  # what a run on hardware is scaled to
_ONE_ELEMENT = Signature(Kind.SEND, "float32", ((1,),))


def write_scenario(imported: Imported, cause: Finding | None) -> str:
    trace = imported.trace
    at_fault = endings.calls_at_fault(trace, cause) if cause else []
    focus = next(iter(at_fault or trace.calls), None)
    backend = focus.group.backend if focus else "gloo"
    groups = {it.group for it in at_fault} | {it for it in trace.groups if it.backend == backend}
    teams = [(it, team) for it, team in imported.teams.items() if it in groups]
    layout = Layout(trace.world, {group: team.membership.description for group, team in teams})
    timeout = min(max((focus and focus.group.timeout) or _USUAL_TIMEOUT, SECOND), 24 * HOUR)
    ending = endings.ending(trace, cause, at_fault, layout, timeout) if cause else None
    blocks = past.blocks(_went_well(trace, at_fault, focus, layout), layout)
    items, is_cut = _shortened(blocks, ending, layout)
    items = [*(_connections(items, ending, layout) if backend != "gloo" else ()), *items]
    items = items or [Block((Step(Kind.BARRIER, "barrier", DEFAULT_GROUP),))]
    lines = [
        *_heading(cause, layout, backend, timeout, items),
        "steps:",
        *["  # Earlier operations are left out."] * is_cut,
        *steps.lines(items, layout),
        *(_faults(items, ending, layout) if ending else ()),
        *_expectations(cause, ending, layout),
    ]
    return "\n".join(lines) + "\n"


def _went_well(
    trace: Trace, at_fault: list[Call], focus: Call | None, layout: Layout
) -> Iterator[Call]:
    """Of the groups along a dimension, one stands for all."""
    stop = {call.group: call.seq for call in at_fault if call.signature.kind not in POINT_TO_POINT}
    open_ = {(call.group, call.seq) for call in trace.calls if _is_an_open_collective(call)}
    until = max((call.posted for call in at_fault), default=trace.duration)
    shown = {
        group
        for group in trace.groups
        if focus and group.backend == focus.group.backend and layout.shows(group)
        if group not in layout.along or focus.rank in group.members
    }
    wrong = set(at_fault)
    for call in trace.calls:
        if call.group not in shown or call.ended is None or call.posted > until or call in wrong:
            continue
        if call.signature.kind in POINT_TO_POINT:
            if call.signature.kind is Kind.SEND and call.signature.peer != call.position:
                yield call
        elif call.seq < stop.get(call.group, call.seq + 1) and (call.group, call.seq) not in open_:
            yield call


def _is_an_open_collective(call: Call) -> bool:
    return call.ended is None and call.signature.kind not in POINT_TO_POINT


def _shortened(
    blocks: list[Block], ending: Ending | None, layout: Layout
) -> tuple[list[Item], bool]:
    """And whether that took leaving some out."""
    items = past.folded([*blocks, ending.block] if ending else blocks)
    kept: list[Item] = []
    room = _MOST_LINES + (len(ending.block.steps) if ending else 0)
    is_cut = False
    while items:
        item = items.pop()
        length = sum(1 for _ in steps.lines([item], layout))
        if length <= room or (not kept and isinstance(item, Block)):
            kept.append(item)
            room -= length
        elif isinstance(item, Repeat) and room > _MOST_LINES // 2:
            items, is_cut = list(item.body), True  # the end of its last round
        else:
            return kept[::-1], True
    return kept[::-1], is_cut


def _connections(items: Sequence[Item], ending: Ending | None, layout: Layout) -> Iterator[Block]:
    """NCCL connects in a first call, which has no timeout and which the job had behind it."""
    first: dict[str, Step] = {}
    uses = list(steps.flattened(items))
    for step, _ in uses:
        first.setdefault(step.group, step)
    last = ending.block.steps if ending else ()
    for name, step in first.items():
        own = sum(times for it, times in uses if it.group == name)
        if step.kind in POINT_TO_POINT or own == sum(it.group == name for it in last):
            yield Block((Step(Kind.BARRIER, "barrier", name, comment="connects"),))
    yield from _first_messages(ending.messages if ending else (), layout)


def _first_messages(sides: Sequence[Message], layout: Layout) -> Iterator[Block]:
    pairs = {(it.group, min(it.rank, it.peer), max(it.rank, it.peer)) for it in sides}
    turns: list[dict[int, Message]] = []
    for group, low, high in sorted(pairs, key=lambda it: (it[0].id, *it[1:])):
        turn = next((it for it in turns if low not in it and high not in it), None)
        if turn is None:
            turns.append(turn := {})
        if low != high:
            turn[low] = Message(Kind.SEND, low, high, group, _ONE_ELEMENT, Site())
            turn[high] = Message(Kind.RECV, high, low, group, _ONE_ELEMENT, Site())
    for turn in turns:
        found = steps.messages(turn.values(), layout)
        yield Block(tuple(step._replace(comment="connects") for step in found))


def _heading(
    cause: Finding | None, layout: Layout, backend: str, timeout: int, items: Sequence[Item]
) -> Iterator[str]:
    yield "# Made by `dryrank import`. Dumps hold no values, roots or reduce ops."
    yield f"name: {json.dumps(cause.message.partition(';')[0] if cause else 'A job with no fault')}"
    yield f"world: {layout.world}"
    yield f"backend: {backend}"
    if backend != "gloo" and layout.world > MOST_GPUS:  # of one node
        size = next(size for size in range(_USUAL_NODE, 0, -1) if not layout.world % size)
        yield f"cluster: {{nodes: {layout.world // size}, gpus_per_node: {size}}}"
    yield f"timeout: {_duration(timeout)}"
    if cause and timeout > _REAL_TIMEOUT:
        yield f"time_scale: {_REAL_TIMEOUT / timeout:.5f}".rstrip("0")
    uses = [step for step, _ in steps.flattened(items)]
    largest = max(step.nbytes for step in uses)
    if layout.world > _MOST_RANKS_WITH_DATA or largest * layout.world > _MOST_DATA:
        yield "data: false"
    if layout.mesh:
        yield f"mesh: {{{', '.join(f'{it.name}: {it.size}' for it in layout.mesh)}}}"
    if named := [name for name in layout.named if any(step.group == name for step in uses)]:
        yield "groups:"
        yield from (f"  {name}: {layout.ranks(layout.named[name])}" for name in named)


def _duration(time: int) -> str:
    units = (("min", 60 * SECOND), ("s", SECOND), ("ms", MILLISECOND))
    name, unit = next((it for it in units if not time % it[1]), units[-1])
    return f"{time // unit}{name}"


def _faults(items: Sequence[Item], ending: Ending, layout: Layout) -> Iterator[str]:
    if (fault := ending.fault) is None:
        return

    def trigger(rank: int) -> tuple[str, ...]:
        step = next(it for it in ending.block.steps if it.is_taken_by(rank, layout))
        nth = steps.count(items, rank, step, layout)
        return f"{fault.moment}: {counted_as(step.kind)[0]}", f"group: {step.group}", f"nth: {nth}"

    yield "faults:"
    for ranks in partition(fault.ranks, trigger):
        whom = f"rank: {ranks[0]}" if len(ranks) == 1 else f"ranks: {layout.ranks(ranks)}"
        yield f"  - {fault.kind}: {{{', '.join([whom, *trigger(ranks[0]), *fault.options])}}}"


def _expectations(cause: Finding | None, ending: Ending | None, layout: Layout) -> Iterator[str]:
    yield "expect:"
    yield f"  outcome: {cause.verdict.value if cause else 'ok'}"
    if cause and ending and ending.is_exact and cause.culprits:
        ranks = layout.ranks(cause.culprits) if layout.mesh else spans(cause.culprits)
        yield f"  culprits: {ranks if ranks[0] in '[{' else f'[{ranks}]'}"

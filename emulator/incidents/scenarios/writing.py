"""Assembling the YAML of a scenario from its steps, its fault and its expectations."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Sequence

from emulator.backends.registry import DEFAULT_BACKEND
from emulator.diagnosis.findings import Finding, partition
from emulator.incidents.scenarios import endings, past, sizing, steps
from emulator.incidents.scenarios.endings import Ending
from emulator.incidents.scenarios.layout import GroupLayout, spans
from emulator.incidents.scenarios.steps import Item, MessageEnd, StepBlock, StepLoop, YamlStep
from emulator.incidents.to_trace import ImportedJob
from emulator.model.backend_traits import BackendTraits
from emulator.model.operations import POINT_TO_POINT, OpKind, Signature, counted_as
from emulator.model.source import CallSite
from emulator.model.trace.calls import Call
from emulator.model.trace.trace import Trace
from emulator.model.units import MILLISECOND, SECOND

_MOST_LINES = 40  # of the steps before the fault
_MOST_DATA = 16 << 20  # in one step, on all ranks together
_ONE_ELEMENT = Signature(OpKind.SEND, "float32", ((1,),))


def write_scenario(imported: ImportedJob, cause: Finding | None) -> str:
    trace = imported.trace
    at_fault = endings.calls_at_fault(trace, cause) if cause else []
    focus = next(iter(at_fault or trace.calls), None)
    backend = focus.group.traits if focus else DEFAULT_BACKEND.traits
    groups = {call.group for call in at_fault}
    groups |= {group for group in trace.groups if group.traits is backend}
    pgs = [(group, pg) for group, pg in imported.pgs.items() if group in groups]
    layout = GroupLayout(trace.world, {group: pg.membership.description for group, pg in pgs})
    timeout = (focus and focus.group.timeout) or sizing.USUAL_TIMEOUT
    timeout = min(max(timeout, SECOND), sizing.LONGEST_TIMEOUT)
    ending = endings.ending(trace, cause, at_fault, layout, timeout) if cause else None
    blocks = past.blocks(_completed_calls(trace, at_fault, focus, layout), layout)
    items, is_cut = _shortened(blocks, ending, layout)
    if backend.connects_lazily:
        items = [*_connections(items, ending, layout), *items]
    items = items or [steps.barrier()]
    lines = [
        *_heading(cause, layout, backend, timeout, items),
        "steps:",
        *(["  # Earlier operations are left out."] if is_cut else []),
        *steps.lines(items, layout),
        *_faults(items, ending, layout),
        *_expectations(cause, ending, layout),
    ]
    return "\n".join(lines) + "\n"


def _completed_calls(
    trace: Trace, at_fault: list[Call], focus: Call | None, layout: GroupLayout
) -> Iterator[Call]:
    """Yields the calls that completed before the fault, on one group of each mesh dimension."""
    stop = {call.group: call.seq for call in at_fault if call.signature.kind not in POINT_TO_POINT}
    collectives = (call for call in trace.calls if call.signature.kind not in POINT_TO_POINT)
    unfinished = {(call.group, call.seq) for call in collectives if call.ended is None}
    until = max((call.posted for call in at_fault), default=trace.duration)
    shown = {
        group
        for group in trace.groups
        if focus and group.backend == focus.group.backend and layout.shows(group)
        if group not in layout.along or focus.rank in group.members
    }
    faulty = set(at_fault)
    for call in trace.calls:
        if call.group not in shown or call.ended is None or call.posted > until or call in faulty:
            continue
        if call.signature.kind in POINT_TO_POINT:
            if call.signature.kind is OpKind.SEND and call.signature.peer != call.position:
                yield call
        elif call.seq < stop.get(call.group, math.inf) and (call.group, call.seq) not in unfinished:
            yield call


def _shortened(
    blocks: list[StepBlock], ending: Ending | None, layout: GroupLayout
) -> tuple[list[Item], bool]:
    """Returns the last steps that fit the line limit, and whether earlier ones were cut."""
    items = past.folded([*blocks, ending.block] if ending else blocks)
    kept: list[Item] = []
    room = _MOST_LINES + (len(ending.block.steps) if ending else 0)
    is_cut = False
    while items:
        item = items.pop()
        length = sum(1 for _ in steps.lines([item], layout))
        if length <= room or (not kept and isinstance(item, StepBlock)):
            kept.append(item)
            room -= length
        elif isinstance(item, StepLoop) and room > _MOST_LINES // 2:
            items, is_cut = list(item.body), True  # the end of its last round
        else:
            return kept[::-1], True
    return kept[::-1], is_cut


def _connections(
    items: Sequence[Item], ending: Ending | None, layout: GroupLayout
) -> Iterator[StepBlock]:
    """Adds calls that connect each group. NCCL connects in a first call, with no timeout."""
    first: dict[str, YamlStep] = {}
    uses = list(steps.flattened(items))
    for step, _ in uses:
        first.setdefault(step.group, step)
    last = ending.block.steps if ending else ()
    for name, step in first.items():
        calls_on_group = sum(times for use, times in uses if use.group == name)
        if step.kind in POINT_TO_POINT or calls_on_group == sum(end.group == name for end in last):
            yield steps.barrier(name, comment="connects")
    yield from _first_messages(ending.messages if ending else (), layout)


def _first_messages(sides: Sequence[MessageEnd], layout: GroupLayout) -> Iterator[StepBlock]:
    pairs = {(side.group, min(side.rank, side.peer), max(side.rank, side.peer)) for side in sides}
    turns: list[dict[int, MessageEnd]] = []
    for group, low, high in sorted(pairs, key=lambda pair: (pair[0].id, *pair[1:])):
        turn = next((turn for turn in turns if low not in turn and high not in turn), None)
        if turn is None:
            turns.append(turn := {})
        if low != high:
            turn[low] = MessageEnd(OpKind.SEND, low, high, group, _ONE_ELEMENT, CallSite())
            turn[high] = turn[low].other_end()
    for turn in turns:
        found = steps.messages(turn.values(), layout)
        yield StepBlock(tuple(step._replace(comment="connects") for step in found))


def _heading(
    cause: Finding | None,
    layout: GroupLayout,
    backend: BackendTraits,
    timeout: int,
    items: Sequence[Item],
) -> Iterator[str]:
    yield "# Made by `dryrank import`. Dumps hold no values, roots or reduce ops."
    yield f"name: {json.dumps(cause.message.partition(';')[0] if cause else 'A job with no fault')}"
    yield f"world: {layout.world}"
    yield f"backend: {backend.name}"
    if backend.uses_gpus:
        yield from sizing.cluster_lines(layout.world)
    yield f"timeout: {_duration(timeout)}"
    if cause and timeout > sizing.REAL_TIMEOUT:
        yield f"time_scale: {sizing.REAL_TIMEOUT / timeout:.5f}".rstrip("0")
    uses = [step for step, _ in steps.flattened(items)]
    largest = max(step.nbytes for step in uses)
    if layout.world > sizing.MOST_RANKS_WITH_DATA or largest * layout.world > _MOST_DATA:
        yield "data: false"
    if layout.mesh:
        yield f"mesh: {{{', '.join(f'{axis.name}: {axis.size}' for axis in layout.mesh)}}}"
    if named := [name for name in layout.named if any(step.group == name for step in uses)]:
        yield "groups:"
        yield from (f"  {name}: {layout.ranks(layout.named[name])}" for name in named)


def _duration(time: int) -> str:
    units = (("min", 60 * SECOND), ("s", SECOND), ("ms", MILLISECOND))
    name, unit = next((pair for pair in units if not time % pair[1]), units[-1])
    return f"{time // unit}{name}"


def _faults(items: Sequence[Item], ending: Ending | None, layout: GroupLayout) -> Iterator[str]:
    if ending is None or (fault := ending.fault) is None:
        return

    def trigger(rank: int) -> tuple[str, ...]:
        step = next(step for step in ending.block.steps if step.is_taken_by(rank, layout))
        nth = steps.count(items, rank, step, layout)
        return f"{fault.moment}: {counted_as(step.kind)[0]}", f"group: {step.group}", f"nth: {nth}"

    yield "faults:"
    for ranks in partition(fault.ranks, trigger):
        whom = f"rank: {ranks[0]}" if len(ranks) == 1 else f"ranks: {layout.ranks(ranks)}"
        yield f"  - {fault.kind}: {{{', '.join([whom, *trigger(ranks[0]), *fault.options])}}}"


def _expectations(
    cause: Finding | None, ending: Ending | None, layout: GroupLayout
) -> Iterator[str]:
    yield "expect:"
    yield f"  outcome: {cause.verdict.value if cause else 'ok'}"
    if cause and ending and ending.is_exact and cause.culprits:
        ranks = layout.ranks(cause.culprits) if layout.mesh else spans(cause.culprits)
        yield f"  culprits: {ranks if ranks[0] in '[{' else f'[{ranks}]'}"

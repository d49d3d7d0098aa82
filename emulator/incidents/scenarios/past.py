"""The operations that completed before the fault, as blocks of steps with their loops folded."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence

from emulator.diagnosis.findings import partition
from emulator.incidents.scenarios import steps
from emulator.incidents.scenarios.layout import GroupLayout
from emulator.incidents.scenarios.steps import Item, MessageEnd, StepBlock, StepLoop
from emulator.incidents.vocabulary import BATCH_API
from emulator.model.operations import POINT_TO_POINT
from emulator.model.trace.calls import Call

_MOST_BLOCKS = 4000
_LONGEST_LOOP = 200  # in blocks and inner loops


def blocks(calls: Iterable[Call], layout: GroupLayout) -> list[StepBlock]:
    """Orders completed collectives and sends into blocks. Concurrent calls share a block."""
    events = partition(calls, lambda call: call if _is_send(call) else (call.group, call.seq))
    levels: defaultdict[int, int] = defaultdict(int)
    batches: dict[int, int] = {}
    placed: defaultdict[tuple[int, bool], list[Call]] = defaultdict(list)
    for call in (event[-1] for event in sorted(events, key=lambda event: event[-1].posted)):
        if is_batched := _is_send(call) and call.site.api == BATCH_API:
            level = levels[call.rank] = levels[call.rank] + (batches.get(call.rank) != call.posted)
            batches[call.rank] = call.posted
        else:
            ranks = (call.rank, MessageEnd.of(call).peer) if _is_send(call) else call.group.members
            level = 1 + max(map(levels.__getitem__, ranks))
            levels.update(dict.fromkeys(ranks, level))
        placed[level, is_batched].append(call)
    last = sorted(placed)[-_MOST_BLOCKS:]
    return [block for key in last for block in _concurrent_blocks(placed[key], key[1], layout)]


def _is_send(call: Call) -> bool:
    return call.signature.kind in POINT_TO_POINT


def _concurrent_blocks(
    calls: list[Call], is_batched: bool, layout: GroupLayout
) -> Iterable[StepBlock]:
    by_group = partition(calls, lambda call: call.group)
    for alike in sorted(by_group, key=lambda alike: alike[0].group.id):
        if not _is_send(alike[0]):
            yield StepBlock((steps.collective(alike[0], layout.name(alike[0].group)),))
            continue
        # A step that merges senders sends once for each, so a second message needs a second block.
        by_channel = partition(alike, lambda call: (call.rank, call.signature.peer))
        for sends in itertools.zip_longest(*by_channel):
            sides = [side for send in sends if send for side in _both_ends(send)]
            yield StepBlock(tuple(steps.messages(sides, layout, whole_dimension=True)), is_batched)


def _both_ends(send: Call) -> tuple[MessageEnd, MessageEnd]:
    sender = MessageEnd.of(send)
    return sender, sender.other_end()._replace(site=(send.partner or send).site)


def folded(blocks: Sequence[StepBlock]) -> list[Item]:
    """Folds repetitions into loops. Short ones go first, so that they nest inside long ones."""
    numbers: dict[Item, int] = {}
    items: list[Item] = []

    def number(item: Item) -> int:
        if numbers.setdefault(item, len(items)) == len(items):
            items.append(item)
        return numbers[item]

    ids, period = list(map(number, blocks)), 1
    while period <= min(len(ids) // 2, _LONGEST_LOOP):
        shorter, start = [], 0
        while start < len(ids):
            times = _repetitions(ids, start, period)
            if times > 1:
                body = tuple(items[index] for index in ids[start : start + period])
                shorter.append(number(StepLoop(times, body)))
            else:
                shorter.append(ids[start])
            start += times * period if times > 1 else 1
        ids, period = shorter, period + 1 if len(shorter) == len(ids) else 1
    return [items[index] for index in ids]


def _repetitions(ids: list[int], start: int, period: int) -> int:
    if start + 2 * period > len(ids) or ids[start] != ids[start + period]:
        return 1
    body, times = ids[start : start + period], 1
    while ids[start + times * period : start + (times + 1) * period] == body:
        times += 1
    return times

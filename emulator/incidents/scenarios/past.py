"""What went well before the fault, as blocks of steps with their loops folded."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

from emulator.diagnosis.findings import partition
from emulator.incidents.scenarios import steps
from emulator.incidents.scenarios.layout import Layout
from emulator.incidents.scenarios.steps import Block, Item, Message, Repeat
from emulator.incidents.vocabulary import BATCH_API
from emulator.model.operations import POINT_TO_POINT, Kind
from emulator.model.trace.records import Call

_MOST_BLOCKS = 4000
_LONGEST_LOOP = 200  # in blocks and inner loops


def blocks(calls: Iterable[Call], layout: Layout) -> list[Block]:
    """From collectives and sends that have ended. What ranks did side by side is put together."""
    events = partition(calls, lambda it: it if _is_send(it) else (it.group, it.seq))
    levels: defaultdict[int, int] = defaultdict(int)
    batches: dict[int, int] = {}
    placed: defaultdict[tuple[int, bool], list[Call]] = defaultdict(list)
    for call in (event[-1] for event in sorted(events, key=lambda it: it[-1].posted)):
        if is_batched := _is_send(call) and call.site.api == BATCH_API:
            level = levels[call.rank] = levels[call.rank] + (batches.get(call.rank) != call.posted)
            batches[call.rank] = call.posted
        else:
            ranks = (call.rank, _receiver(call)) if _is_send(call) else call.group.members
            level = 1 + max(map(levels.__getitem__, ranks))
            levels.update(dict.fromkeys(ranks, level))
        placed[level, is_batched].append(call)
    last = sorted(placed)[-_MOST_BLOCKS:]
    return [block for key in last for block in _side_by_side(placed[key], key[1], layout)]


def _is_send(call: Call) -> bool:
    return call.signature.kind in POINT_TO_POINT


def _receiver(send: Call) -> int:
    return send.group.members[send.signature.peer or 0]


def _side_by_side(calls: list[Call], is_batched: bool, layout: Layout) -> Iterable[Block]:
    for alike in sorted(partition(calls, lambda it: it.group), key=lambda it: it[0].group.id):
        if not _is_send(alike[0]):
            yield Block((steps.collective(alike[0], layout.name(alike[0].group)),))
            continue
        # A step that merges senders sends once for each, so a second message needs a second block.
        by_channel = partition(alike, lambda it: (it.rank, it.signature.peer))
        for turn in range(max(map(len, by_channel))):
            sides = [side for it in by_channel if turn < len(it) for side in _both_ends(it[turn])]
            yield Block(tuple(steps.messages(sides, layout, for_all_alike=True)), is_batched)


def _both_ends(send: Call) -> tuple[Message, Message]:
    own = Message(Kind.SEND, send.rank, _receiver(send), send.group, send.signature, send.site)
    site = (send.partner or send).site
    return own, own._replace(kind=Kind.RECV, rank=own.peer, peer=own.rank, site=site)


def folded(blocks: Sequence[Block]) -> list[Item]:
    """Short loops first, so that they end up inside the long ones."""
    numbers: dict[Item, int] = {}
    items: list[Item] = []

    def number(item: Item) -> int:
        if numbers.setdefault(item, len(items)) == len(items):
            items.append(item)
        return numbers[item]

    row, period = list(map(number, blocks)), 1
    while period <= min(len(row) // 2, _LONGEST_LOOP):
        shorter, at = [], 0
        while at < len(row):
            times = _repetitions(row, at, period)
            if times > 1:
                shorter.append(
                    number(Repeat(times, tuple(items[it] for it in row[at : at + period])))
                )
            else:
                shorter.append(row[at])
            at += times * period if times > 1 else 1
        row, period = shorter, period + 1 if len(shorter) == len(row) else 1
    return [items[it] for it in row]


def _repetitions(row: list[int], at: int, period: int) -> int:
    if at + 2 * period > len(row) or row[at] != row[at + period]:
        return 1
    body, times = row[at : at + period], 1
    while row[at + times * period : at + (times + 1) * period] == body:
        times += 1
    return times

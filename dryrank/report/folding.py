"""Folding the ranks of a large world that did the same, so that one can stand for the rest."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from dryrank.report.records import from_spans, to_spans
from dryrank.report.schema import FoldRecord, WaitNode

MAX_FOLDS = 64
_MAX_SINGLED_OUT = 8


class CallSummary(NamedTuple):
    """What folding needs of a call, whether that comes from a run or from a file."""

    key: Hashable  # equal for calls that differ only in their times, peers and groups
    times: Hashable
    peer: int | None
    group: int


def roles(
    culprits: Collection[int], victims: Collection[int], wait_nodes: Iterable[WaitNode]
) -> dict[int, Hashable]:
    """Ranks with different roles never fold together. A few culprits or victims get one each."""
    by_rank: dict[int, Hashable] = {
        rank: index for index, node in enumerate(wait_nodes) for rank in from_spans(node.ranks)
    }
    for name, ranks in (("culprit", culprits), ("victim", victims)):
        is_singled_out = len(ranks) <= _MAX_SINGLED_OUT
        for rank in ranks:
            by_rank[rank] = by_rank.get(rank), name, rank if is_singled_out else None
    return by_rank


def fold_ranks(
    statuses: Sequence[Hashable],
    roles: Mapping[int, Hashable],
    calls_of: Callable[[int], Iterable[CallSummary]],
    groups: Sequence[Sequence[int]],
) -> list[FoldRecord]:
    """Groups the ranks by the strictest key that leaves few enough folds, or else by their fate."""

    def partners(rank: int) -> Iterator[int]:
        calls = list(calls_of(rank))
        yield from (call.peer for call in calls if call.peer is not None)
        for group in sorted({call.group for call in calls}, key=lambda n: (len(groups[n]), n)):
            yield from groups[group]

    keys: dict[str, Callable[[int], Hashable]] = {
        "times": lambda rank: tuple((call.key, call.times) for call in calls_of(rank)),
        "calls": lambda rank: tuple(call.key for call in calls_of(rank)),
        "fate": lambda rank: None,
    }
    for same, key in keys.items():
        classes: dict[Hashable, list[int]] = {}
        for rank, status in enumerate(statuses):
            classes.setdefault((roles.get(rank), status, key(rank)), []).append(rank)
            if len(classes) > MAX_FOLDS and same != "fate":
                break
        if len(classes) <= MAX_FOLDS:
            break
    members = list(classes.values())
    shown = _representatives(members, partners)
    return [FoldRecord(shown[index], to_spans(alike), same) for index, alike in enumerate(members)]


def _representatives(
    classes: list[list[int]], partners: Callable[[int], Iterable[int]]
) -> dict[int, int]:
    """Picks ranks that talked to each other where possible, so that their calls can be linked."""
    class_of = {rank: index for index, members in enumerate(classes) for rank in members}
    shown: dict[int, int] = {}
    for index in sorted(range(len(classes)), key=lambda index: len(classes[index])):
        if index in shown:
            continue
        shown[index] = classes[index][0]
        queue = deque([shown[index]])
        while queue and len(shown) < len(classes):
            for partner in partners(queue.popleft()):
                if partner in class_of and class_of[partner] not in shown:
                    shown[class_of[partner]] = partner
                    queue.append(partner)
    return shown

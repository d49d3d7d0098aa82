"""Folding the ranks of a large world that did the same, so that one can stand for the rest."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

MAX_FOLDS = 64
_MAX_SINGLED_OUT = 8


def to_spans(ranks: Iterable[int]) -> list[list[int]]:
    """Returns the ranks as a list of [first, last, step]."""
    ordered, start = sorted(ranks), 0
    spans = []
    while start < len(ordered):
        end = start + 1
        step = ordered[end] - ordered[start] if end < len(ordered) else 1
        while step and end < len(ordered) and ordered[end] - ordered[end - 1] == step:
            end += 1
        if step != 1 and end - start < 3:
            end, step = start + 1, 1
        spans.append([ordered[start], ordered[end - 1], step])
        start = end
    return spans


def from_spans(spans: Iterable[Sequence[int]]) -> Iterator[int]:
    for first, last, step in spans:
        yield from range(first, last + 1, step)


def roles(
    culprits: Collection[int], victims: Collection[int], wait_nodes: Iterable[Iterable[int]]
) -> dict[int, Hashable]:
    """Ranks with different roles never fold together. A few culprits or victims get one each."""
    by_rank: dict[int, Hashable] = {
        rank: index for index, ranks in enumerate(wait_nodes) for rank in ranks
    }
    for name, ranks in (("culprit", culprits), ("victim", victims)):
        is_singled_out = len(ranks) <= _MAX_SINGLED_OUT
        for rank in ranks:
            by_rank[rank] = by_rank.get(rank), name, rank if is_singled_out else None
    return by_rank


class Fold(NamedTuple):
    shown: int  # the rank that stands for all
    ranks: list[int]
    same: str  # the name of the key on which the ranks agree


def fold(
    ranks: Sequence[int],
    keys: Mapping[str, Callable[[int], Hashable]],
    partners: Callable[[int], Iterable[int]],
) -> list[Fold]:
    """Groups the ranks by the first key that leaves few enough folds, or else by the last."""
    for tried, (name, key) in enumerate(keys.items(), start=1):
        classes: dict[Hashable, list[int]] = {}
        for rank in ranks:
            classes.setdefault(key(rank), []).append(rank)
            if len(classes) > MAX_FOLDS and tried < len(keys):
                break
        else:
            members = list(classes.values())
            shown = _representatives(members, partners)
            return [Fold(shown[index], alike, name) for index, alike in enumerate(members)]
    return []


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

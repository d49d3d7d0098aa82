"""Sets of ranks in few words, and ranks that did the same."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

Spans = list[list[int]]  # each is first, last and step

MOST_FOLDS = 64
_MOST_SINGLED_OUT = 8


def to_spans(ranks: Iterable[int]) -> Spans:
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
    culprits: Collection[int], victims: Collection[int], nodes: Iterable[Iterable[int]]
) -> dict[int, Hashable]:
    """What keeps these ranks apart from the rest, and a few culprits or victims from each other."""
    found: dict[int, Hashable] = {rank: n for n, ranks in enumerate(nodes) for rank in ranks}
    for name, camp in (("culprit", culprits), ("victim", victims)):
        for rank in camp:
            found[rank] = found.get(rank), name, rank if len(camp) <= _MOST_SINGLED_OUT else None
    return found


class Fold(NamedTuple):
    shown: int  # the rank that stands for all
    ranks: list[int]
    same: str  # the name of the likeness


def fold(
    ranks: Sequence[int],
    likenesses: Mapping[str, Callable[[int], Hashable]],
    partners: Callable[[int], Iterable[int]],
) -> list[Fold]:
    """By the first likeness that leaves few enough folds, or else by the last."""
    for tried, (same, key) in enumerate(likenesses.items(), start=1):
        classes: dict[Hashable, list[int]] = {}
        for rank in ranks:
            classes.setdefault(key(rank), []).append(rank)
            if len(classes) > MOST_FOLDS and tried < len(likenesses):
                break
        else:
            members = list(classes.values())
            shown = _representatives(members, partners)
            return [Fold(shown[index], alike, same) for index, alike in enumerate(members)]
    return []


def _representatives(
    classes: list[list[int]], partners: Callable[[int], Iterable[int]]
) -> dict[int, int]:
    """Ranks that talked to each other where possible, so that their calls can be linked."""
    class_of = {rank: index for index, alike in enumerate(classes) for rank in alike}
    shown: dict[int, int] = {}
    for index in sorted(range(len(classes)), key=lambda index: len(classes[index])):
        queue = deque([] if index in shown else [shown.setdefault(index, classes[index][0])])
        while queue and len(shown) < len(classes):
            for other in partners(queue.popleft()):
                if other in class_of and class_of[other] not in shown:
                    queue.append(shown.setdefault(class_of[other], other))
    return shown

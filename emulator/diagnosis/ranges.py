"""Any number of ranks in a few words."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator

_MOST_CHARACTERS = 44
_FEWEST_IN_A_SERIES = 5

_Run = tuple[int, int]  # the first and the last


def in_ranges(values: Iterable[int]) -> str:
    """As "0-7, 9", or "0, 8, ..., 120" for a series. What does not fit is counted."""
    ordered, text, told = sorted(set(values)), "", 0
    for part, count in _parts(_runs(ordered)):
        if text and len(text) + len(part) > _MOST_CHARACTERS and len(ordered) - told > 1:
            return f"{text} and {len(ordered) - told} more"
        text, told = f"{text}, {part}" if text else part, told + count
    return text


def _runs(ordered: list[int]) -> list[_Run]:
    if ordered and ordered[-1] - ordered[0] == len(ordered) - 1:
        return [(ordered[0], ordered[-1])]
    gaps = [pair for pair in itertools.pairwise(ordered) if pair[1] - pair[0] > 1]
    firsts = ordered[:1] + [after for _, after in gaps]
    return list(zip(firsts, [before for before, _ in gaps] + ordered[-1:], strict=True))


def _parts(runs: list[_Run]) -> Iterator[tuple[str, int]]:
    """Each with how many ranks it stands for."""
    at = 0
    while at < len(runs):
        (first, last), length = runs[at], _length_of_the_series(runs, at)
        if length < _FEWEST_IN_A_SERIES:
            text, length = _shown(runs[at]), 1
        else:
            text = (
                f"{_shown(runs[at])}, {_shown(runs[at + 1])}, ..., {_shown(runs[at + length - 1])}"
            )
        yield text, length * (last - first + 1)
        at += length


def _length_of_the_series(runs: list[_Run], start: int) -> int:
    """Of equally long runs that are equally far apart, as a mesh's are."""
    (first, last), end = runs[start], start + 1
    stride = runs[end][0] - first if end < len(runs) else 0
    while end < len(runs) and runs[end] == (first := first + stride, last := last + stride):
        end += 1
    return end - start


def _shown(run: _Run) -> str:
    return str(run[0]) if run[0] == run[1] else f"{run[0]}-{run[1]}"

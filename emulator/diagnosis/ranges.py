"""Writes any number of ranks in a few characters."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator

_MOST_CHARACTERS = 44
_FEWEST_IN_A_SERIES = 5

_Range = tuple[int, int]  # the first and the last of consecutive ranks


def in_ranges(values: Iterable[int]) -> str:
    """Returns text such as "0-7, 9" or "0, 8, ..., 120". Ranks that do not fit are counted."""
    ordered, text, written = sorted(set(values)), "", 0
    for part, count in _parts(consecutive_ranges(ordered)):
        if text and len(text) + len(part) > _MOST_CHARACTERS and len(ordered) - written > 1:
            return f"{text} and {len(ordered) - written} more"
        text, written = f"{text}, {part}" if text else part, written + count
    return text


def consecutive_ranges(ordered: list[int]) -> list[_Range]:
    if ordered and ordered[-1] - ordered[0] == len(ordered) - 1:
        return [(ordered[0], ordered[-1])]
    gaps = [pair for pair in itertools.pairwise(ordered) if pair[1] - pair[0] > 1]
    firsts = ordered[:1] + [after for _, after in gaps]
    return list(zip(firsts, [before for before, _ in gaps] + ordered[-1:], strict=True))


def _parts(ranges: list[_Range]) -> Iterator[tuple[str, int]]:
    """Yields the text of each range or series, with the number of ranks that it stands for."""
    index = 0
    while index < len(ranges):
        (first, last), length = ranges[index], _series_length(ranges, index)
        text = show_range(ranges[index])
        if length < _FEWEST_IN_A_SERIES:
            length = 1
        else:
            second, final = ranges[index + 1], ranges[index + length - 1]
            text += f", {show_range(second)}, ..., {show_range(final)}"
        yield text, length * (last - first + 1)
        index += length


def _series_length(ranges: list[_Range], start: int) -> int:
    """Counts the ranges from `start` that have one length and one stride, as a mesh's do."""
    (first, last), end = ranges[start], start + 1
    stride = ranges[end][0] - first if end < len(ranges) else 0
    while end < len(ranges) and ranges[end] == (first := first + stride, last := last + stride):
        end += 1
    return end - start


def show_range(ranks: _Range) -> str:
    first, last = ranks
    return str(first) if first == last else f"{first}-{last}"

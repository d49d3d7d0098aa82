"""The k-nomial patterns from which most of UCC's algorithms are built."""

from __future__ import annotations

import functools
from collections.abc import Iterator

RADIX, BARRIER_RADIX = 4, 8


def _distances(size: int, radix: int) -> Iterator[int]:
    distance = 1
    while distance < size:
        yield distance
        distance *= radix


def extras(size: int, radix: int) -> int:
    """Returns how many members don't fit the pattern. Each lets a neighbour act for it."""
    return size % max(_distances(size, radix), default=1)


@functools.cache
def fitting_radix(size: int) -> int:
    """Returns the least radix that leaves no extras, as UCC chooses on one socket."""
    return next(radix for radix in range(2, size + 1) if not extras(size, radix))


def rounds(position: int, size: int, radix: int) -> list[range]:
    """Returns the members that exchange with each other in each round, this one among them."""
    found = []
    for distance in _distances(size, radix):
        start = position // (distance * radix) * (distance * radix)
        found.append(range(start + position % distance, size, distance)[:radix])
    return found


def tree(position: int, size: int) -> tuple[int | None, list[range]]:
    """Returns the parent, and the children level by level from the leaves up. The root is 0."""
    levels: list[range] = []
    for members in rounds(position, size, RADIX):
        if members[0] != position:
            return members[0], levels
        levels.append(members[1:])
    return None, levels


def block(span: range, blocks: int, index: int) -> range:
    """Divides evenly. The first blocks get what is left over."""
    each, left = divmod(len(span), blocks)
    start = index * each + min(index, left)
    return span[start : start + each + (index < left)]

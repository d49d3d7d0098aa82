"""Ranks laid out along named dimensions, outermost first, as in torch's DeviceMesh."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from emulator.trace.rank_set import RankSet
from emulator.trace.records import Group


class Mesh:
    """One without dimensions stands for a scenario that has none."""

    def __init__(self, sizes: Mapping[str, int] | None = None) -> None:
        self.sizes = dict(sizes or {})
        lengths = list(self.sizes.values())
        self.world = math.prod(lengths)
        self._strides = {name: math.prod(lengths[at + 1 :]) for at, name in enumerate(self.sizes)}
        self._groups: dict[tuple[str, int], RankSet] = {}  # by dimension and first member
        self._selections: dict[object, RankSet] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Mesh, (self.sizes,)

    @functools.cached_property
    def _everyone(self) -> tuple[int, ...]:
        """Groups are cut from this, and so share their numbers."""
        return tuple(range(self.world))

    def coordinate(self, dimension: str, rank: int) -> int:
        """Which is also the rank's position in its group along that dimension."""
        return rank // self._strides[dimension] % self.sizes[dimension]

    def members(self, dimension: str, rank: int) -> RankSet:
        """The rank's own group. All its members get the very same tuple."""
        stride, size = self._strides[dimension], self.sizes[dimension]
        first = rank - rank // stride % size * stride
        if (found := self._groups.get((dimension, first))) is None:
            found = RankSet(self._everyone[first : first + size * stride : stride])
            self._groups[dimension, first] = found
        return found

    def select(self, coordinates: Mapping[str, Sequence[int]]) -> RankSet:
        """The ranks at these ascending coordinates, and at any along the other dimensions."""
        wanted = tuple(tuple(coordinates.get(name, range(n))) for name, n in self.sizes.items())
        if wanted not in self._selections:
            ranks = [0]
            for along, stride in zip(wanted, self._strides.values(), strict=True):
                ranks = [rank + at * stride for rank in ranks for at in along]
            self._selections[wanted] = RankSet(map(self._everyone.__getitem__, ranks))
        return self._selections[wanted]

    def label(self, groups: Iterable[Group]) -> None:
        """Ranks make their mesh groups before any other, which may have the same members."""
        found: set[tuple[str, int]] = set()
        for group in groups if self.sizes else ():
            first = group.members[0]
            for name, size in () if group.is_default else self.sizes.items():
                is_open = size == len(group.members) and (name, first) not in found
                if is_open and group.members == self.members(name, first):
                    found.add((name, first))
                    group.dimension = name
                    break

"""Ranks laid out along named dimensions, outermost first, as in torch's DeviceMesh."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from emulator.model.rank_set import RankSet
from emulator.model.trace.records import Trace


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

    def label(self, trace: Trace) -> None:
        """Says of the groups that lie along a dimension which one that is."""
        if not self.sizes:
            return
        # Ranks make their mesh groups before any other, which may have the same members.
        by_name: dict[str, str | None] = {}
        taken: set[tuple[str, int]] = set()
        for group in trace.groups:
            if not group.is_default:
                by_name[group.name] = group.dimension = self._claim(group.members, taken)
        # Only the diagnosis of a failure speaks of ranks that are connecting.
        for joining in trace.joinings if trace.failures else ():
            own = joining.enrolment
            if own.declared and own.name not in by_name:
                by_name[own.name] = self._claim(own.declared, taken)
            joining.dimension = by_name.get(own.name)

    def _claim(self, members: tuple[int, ...], taken: set[tuple[str, int]]) -> str | None:
        for name, size in self.sizes.items():
            is_open = size == len(members) and (name, members[0]) not in taken
            if is_open and members == self.members(name, members[0]):
                taken.add((name, members[0]))
                return name
        return None

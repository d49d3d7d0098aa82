"""Ranks laid out along named dimensions, outermost first, as in torch's DeviceMesh."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from emulator.model.rank_set import RankSet
from emulator.model.trace.trace import Trace


class Mesh:
    """A scenario that declares no mesh has one with no dimensions."""

    def __init__(self, sizes: Mapping[str, int] | None = None) -> None:
        self.sizes = dict(sizes or {})
        lengths = list(self.sizes.values())
        self.world = math.prod(lengths)
        self._strides = {name: math.prod(lengths[i + 1 :]) for i, name in enumerate(self.sizes)}
        self._groups: dict[tuple[str, int], RankSet] = {}  # by dimension and first member
        self._selections: dict[object, RankSet] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Mesh, (self.sizes,)

    @functools.cached_property
    def _all_ranks(self) -> tuple[int, ...]:
        """Groups are slices of this tuple, so a large world has one int object for each rank."""
        return tuple(range(self.world))

    def coordinate(self, dimension: str, rank: int) -> int:
        """Returns the rank's coordinate, which is also its position in that dimension's group."""
        return rank // self._strides[dimension] % self.sizes[dimension]

    def members(self, dimension: str, rank: int) -> RankSet:
        """Returns the rank's group along a dimension. All members get the same object."""
        stride, size = self._strides[dimension], self.sizes[dimension]
        first = rank - rank // stride % size * stride
        if (found := self._groups.get((dimension, first))) is None:
            found = RankSet(self._all_ranks[first : first + size * stride : stride])
            self._groups[dimension, first] = found
        return found

    def select(self, coordinates: Mapping[str, Sequence[int]]) -> RankSet:
        """Returns the ranks at these ascending coordinates. Other dimensions are unrestricted."""
        wanted = tuple(tuple(coordinates.get(name, range(n))) for name, n in self.sizes.items())
        if wanted not in self._selections:
            ranks = [0]
            for along, stride in zip(wanted, self._strides.values(), strict=True):
                ranks = [rank + index * stride for rank in ranks for index in along]
            self._selections[wanted] = RankSet(map(self._all_ranks.__getitem__, ranks))
        return self._selections[wanted]

    def label(self, trace: Trace) -> None:
        """Sets `dimension` on each of the trace's groups that lies along one."""
        if not self.sizes:
            return
        # Ranks create their mesh groups first, so a later group with the same members is not one.
        by_name: dict[str, str | None] = {}
        taken: set[tuple[str, int]] = set()
        for group in trace.groups:
            if not group.is_default:
                by_name[group.name] = group.dimension = self._claim(group.members, taken)
        if not trace.failures:
            return  # only the diagnosis of a failure mentions ranks that are joining a group
        for join in trace.group_joins:
            spec = join.group_spec
            if spec.declared and spec.name not in by_name:
                by_name[spec.name] = self._claim(spec.declared, taken)
            join.dimension = by_name.get(spec.name)

    def _claim(self, members: tuple[int, ...], taken: set[tuple[str, int]]) -> str | None:
        """Returns the dimension whose group has these members and is not yet taken."""
        for name, size in self.sizes.items():
            is_free = size == len(members) and (name, members[0]) not in taken
            if is_free and members == self.members(name, members[0]):
                taken.add((name, members[0]))
                return name
        return None

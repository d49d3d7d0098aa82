"""What a scenario calls its groups and its ranks."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

from emulator.diagnosis.findings import partition
from emulator.incidents.vocabulary import DEFAULT_DESCRIPTION, NO_DESCRIPTION
from emulator.model.faults.fault import DEFAULT_GROUP
from emulator.model.trace.records import Group

_MOST_NAMED = 6  # more groups than this are given as a mesh, or else left out
_RESERVED = {DEFAULT_GROUP, "all", "true", "false", "null", "first", "last", "not", "auto"}


class Dimension(NamedTuple):
    name: str
    size: int
    stride: int

    def place(self, rank: int) -> int:
        return rank // self.stride % self.size


def spans(numbers: Collection[int]) -> str:
    runs = itertools.groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0])
    ends = ((run[0][1], run[-1][1]) for run in (list(it) for _, it in runs))
    parts = [str(first) if first == last else f"{first}-{last}" for first, last in ends]
    return parts[0] if len(parts) == 1 else f"[{', '.join(parts)}]"


class Layout:
    def __init__(self, world: int, descriptions: Mapping[Group, str]) -> None:
        self.world = world
        self.mesh: list[Dimension] = []  # outermost first
        self.named: dict[str, Collection[int]] = {}
        self.along: dict[Group, Dimension] = {}
        self._descriptions = descriptions
        self._taken = set(_RESERVED)
        whole = [it for it in descriptions if it.is_default and len(it.members) == world]
        self._names = dict.fromkeys(whole[:1], DEFAULT_GROUP)
        if len(descriptions) - len(self._names) > _MOST_NAMED:
            self._find_a_mesh([it for it in descriptions if it not in self._names])
        self._has_room = len(descriptions) - len(self._names) <= _MOST_NAMED

    def _find_a_mesh(self, groups: list[Group]) -> None:
        filled = 1
        regular = [it for it in groups if self._stride(it)]
        kinds = partition(regular, lambda it: (self._stride(it), len(it.members)))
        for alike in sorted(kinds, key=lambda it: (self._stride(it[0]), -len(it))):
            stride, size = self._stride(alike[0]), len(alike[0].members)
            if stride % filled or len(alike) == 1:
                continue
            self._fill(filled, stride)
            self.mesh.insert(0, Dimension(self._new_name(alike[0], "dim"), size, stride))
            filled = stride * size
            # A second group of the same ranks has an order of its own, and so needs its own name.
            for group in {it.members[0]: it for it in reversed(alike)}.values():
                self.along[group], self._names[group] = self.mesh[0], self.mesh[0].name
        if self.mesh:
            self._fill(filled, self.world)

    def _fill(self, stride: int, end: int) -> None:
        if end > stride:
            self.mesh.insert(0, Dimension(self._new_name(None, "dim"), end // stride, stride))

    def _stride(self, group: Group) -> int:
        """0 unless the group could lie along a dimension."""
        members, size = group.members, len(group.members)
        stride = members[1] - members[0] if size > 1 else 0
        if stride <= 0 or self.world % (stride * size) or members[0] // stride % size:
            return 0
        is_even = members == tuple(range(members[0], members[0] + stride * size, stride))
        return stride if is_even else 0

    def _new_name(self, group: Group | None, plain: str) -> str:
        given = self._descriptions[group] if group else ""
        given = "" if given in (NO_DESCRIPTION, DEFAULT_DESCRIPTION) else given
        stem = re.sub(r"^mesh_|^[^a-z]+", "", re.sub(r"[^a-z0-9]+", "_", given.lower()))[:30]
        numbered = (f"{stem or plain}_{number}" for number in itertools.count(1))
        name = next(it for it in itertools.chain([stem], numbered) if it and it not in self._taken)
        self._taken.add(name)
        return name

    def shows(self, group: Group) -> bool:
        return self._has_room or group in self._names

    def name(self, group: Group) -> str:
        if group not in self._names:
            self._names[group] = self.part_of(group, group.members)
        return self._names[group]

    def part_of(self, group: Group, members: Collection[int]) -> str:
        """Names a new group."""
        self.named[name := self._new_name(group, "group")] = members
        return name

    def members(self, name: str) -> Collection[int]:
        """The ranks that take a step on this group."""
        return self.named.get(name, range(self.world))

    def ranks(self, ranks: Collection[int]) -> str:
        """As ranges or as coordinates, whichever is shorter."""
        if len(ranks) == self.world:
            return "all"
        places = {it: {it.place(rank) for rank in ranks} for it in self.mesh}
        if not places or math.prod(map(len, places.values())) != len(ranks):
            return spans(ranks)
        limits = (f"{it.name}: {spans(own)}" for it, own in places.items() if len(own) < it.size)
        return min(spans(ranks), f"{{{', '.join(limits)}}}", key=len)

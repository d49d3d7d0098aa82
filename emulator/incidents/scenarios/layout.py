"""Naming a job's groups and ranks in a scenario, as a mesh if there are many groups."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

from emulator.diagnosis.findings import partition
from emulator.diagnosis.ranges import consecutive_ranges, show_range
from emulator.model.faults.fault import DEFAULT_GROUP
from emulator.model.recorder_entries import DEFAULT_DESCRIPTION, NO_DESCRIPTION
from emulator.model.trace.calls import Group

_MOST_NAMED = 6  # more groups than this are given as a mesh, or else left out
_RESERVED = {DEFAULT_GROUP, "all", "true", "false", "null", "first", "last", "not", "auto"}


class MeshAxis(NamedTuple):
    name: str
    size: int
    stride: int

    def coordinate(self, rank: int) -> int:
        return rank // self.stride % self.size


def spans(numbers: Collection[int]) -> str:
    parts = [show_range(ends) for ends in consecutive_ranges(sorted(numbers))]
    return parts[0] if len(parts) == 1 else f"[{', '.join(parts)}]"


class GroupLayout:
    def __init__(self, world: int, descriptions: Mapping[Group, str]) -> None:
        self.world = world
        self.mesh: list[MeshAxis] = []  # outermost first
        self.named: dict[str, Collection[int]] = {}
        self.along: dict[Group, MeshAxis] = {}
        self._descriptions = descriptions
        self._taken = set(_RESERVED)
        whole = [g for g in descriptions if g.is_default and len(g.members) == world]
        self._names = dict.fromkeys(whole[:1], DEFAULT_GROUP)
        if len(descriptions) - len(self._names) > _MOST_NAMED:
            self._find_a_mesh([group for group in descriptions if group not in self._names])
        self._can_name_all = len(descriptions) - len(self._names) <= _MOST_NAMED

    def _find_a_mesh(self, groups: list[Group]) -> None:
        filled = 1
        regular = [group for group in groups if self._stride(group)]
        kinds = partition(regular, lambda group: (self._stride(group), len(group.members)))
        for alike in sorted(kinds, key=lambda alike: (self._stride(alike[0]), -len(alike))):
            stride, size = self._stride(alike[0]), len(alike[0].members)
            if stride % filled or len(alike) == 1:
                continue
            self._add_filler_dimension(filled, stride)
            self.mesh.insert(0, MeshAxis(self._new_name(alike[0], "dim"), size, stride))
            filled = stride * size
            # A second group of the same ranks has an order of its own, and so needs its own name.
            for group in {group.members[0]: group for group in reversed(alike)}.values():
                self.along[group], self._names[group] = self.mesh[0], self.mesh[0].name
        if self.mesh:
            self._add_filler_dimension(filled, self.world)

    def _add_filler_dimension(self, stride: int, end: int) -> None:
        if end > stride:
            self.mesh.insert(0, MeshAxis(self._new_name(None, "dim"), end // stride, stride))

    def _stride(self, group: Group) -> int:
        """Returns the stride between the members, or 0 if the group fits no mesh dimension."""
        members, size = group.members, len(group.members)
        stride = members[1] - members[0] if size > 1 else 0
        if stride <= 0 or self.world % (stride * size) or members[0] // stride % size:
            return 0
        is_even = members == tuple(range(members[0], members[0] + stride * size, stride))
        return stride if is_even else 0

    def _new_name(self, group: Group | None, fallback: str) -> str:
        given = self._descriptions[group] if group else ""
        given = "" if given in (NO_DESCRIPTION, DEFAULT_DESCRIPTION) else given
        stem = re.sub(r"^mesh_|^[^a-z]+", "", re.sub(r"[^a-z0-9]+", "_", given.lower()))[:30]
        numbered = (f"{stem or fallback}_{number}" for number in itertools.count(1))
        candidates = itertools.chain([stem], numbered)
        name = next(name for name in candidates if name and name not in self._taken)
        self._taken.add(name)
        return name

    def shows(self, group: Group) -> bool:
        return self._can_name_all or group in self._names

    def name(self, group: Group) -> str:
        if group not in self._names:
            self._names[group] = self.part_of(group, group.members)
        return self._names[group]

    def part_of(self, group: Group, members: Collection[int]) -> str:
        """Declares a named group with these members, and returns its name."""
        self.named[name := self._new_name(group, "group")] = members
        return name

    def members(self, name: str) -> Collection[int]:
        """The ranks that take a step on this group."""
        return self.named.get(name, range(self.world))

    def ranks(self, ranks: Collection[int]) -> str:
        """Spells ranks as ranges or as mesh coordinates, whichever is shorter."""
        if len(ranks) == self.world:
            return "all"
        coordinates = {axis: {axis.coordinate(rank) for rank in ranks} for axis in self.mesh}
        if not coordinates or math.prod(map(len, coordinates.values())) != len(ranks):
            return spans(ranks)
        limits = (
            f"{axis.name}: {spans(values)}"
            for axis, values in coordinates.items()
            if len(values) < axis.size
        )
        return min(spans(ranks), f"{{{', '.join(limits)}}}", key=len)

"""Replacements for process-wide objects, which show each rank on a thread its own contents."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator, MutableMapping
from inspect import CO_OPTIMIZED
from typing import Any, ClassVar, TextIO

import torch
from torch.distributed import distributed_c10d

from emulator.model.source import Origin, origin
from emulator.runtime.current_rank import current
from emulator.runtime.output import Output
from emulator.runtime.rank import Rank

_c10d: Any = torch._C._distributed_c10d
_imports_under_way = getattr(sys.modules["_frozen_importlib"], "_module_locks", True)
_TABLES = [
    name for name, value in vars(distributed_c10d._World).items() if isinstance(value, property)
]
_DICTS = set(_TABLES) - {"pg_config_info", "default_pg", "group_count", "comms"}


class _SharedRankMaps(dict[Any, dict[int, int]]):
    """Each group's map from global to group rank. Sharing equal maps avoids quadratic memory."""

    _last: ClassVar[dict[int, int]] = {}

    def __setitem__(self, group: Any, rank_map: dict[int, int]) -> None:
        if rank_map != _SharedRankMaps._last:
            _SharedRankMaps._last = rank_map
        super().__setitem__(group, _SharedRankMaps._last)


class GroupTables:
    """One rank's copy of what torch's `_World` keeps in module globals."""

    pg_config_info = distributed_c10d._World.pg_config_info

    def __init__(self, rank: Rank | None = None) -> None:
        self.default_pg = None
        self.group_count = 0
        self.comms: list[object] = []
        for name in _DICTS:
            setattr(self, name, {})
        self.pg_group_ranks = _SharedRankMaps()


def _per_rank_property(name: str) -> property:
    def get(world: PerRankWorld) -> object:
        rank = current()
        return getattr(rank.part(GroupTables) if rank else world.callers_value, name)

    def set(world: PerRankWorld, value: object) -> None:
        rank = current()
        setattr(rank.part(GroupTables) if rank else world.callers_value, name, value)

    return property(get, set)


class PerRankWorld:
    def __init__(self, callers_value: object) -> None:
        self.callers_value = callers_value


for _name in _TABLES:
    setattr(PerRankWorld, _name, _per_rank_property(_name))


def _default_group(_: type) -> object:
    """`GroupMember.WORLD`, but None while a torch module loads and may store it as a default."""
    if _imports_under_way:
        reader = sys._getframe(1).f_code
        if not reader.co_flags & CO_OPTIMIZED and origin(reader.co_filename) is Origin.TORCH:
            return None
    rank = current()
    return rank.part(GroupTables).default_pg if rank else distributed_c10d._world.default_pg


DEFAULT_GROUP = property(_default_group, vars(type(distributed_c10d.GroupMember))["WORLD"].fset)


class RegisteredGroups:
    """torch keeps its registry of group names for each thread, when it keeps ranks apart."""

    def __init__(self, rank: Rank) -> None:
        self._names: set[str] = set()

    def update(self, tables: Any) -> None:
        """Registers, on this thread, the groups that the rank's other threads have made."""
        groups = {name: group for group, name in tables.pg_names.items()}
        for name in self._names | groups.keys():
            _c10d._unregister_process_group(name)
        for name, group in groups.items():
            _c10d._register_process_group(name, group)
        self._names = set(groups)


def share_groups_with_this_thread(rank: Rank) -> None:
    rank.thread.part(RegisteredGroups).update(rank.part(GroupTables))


class RankState:
    """One rank's environment variables, output and exit handlers."""

    def __init__(self, rank: Rank) -> None:
        self.variables: dict[bytes, bytes] = {}
        self.output: Output | None = None
        self.exit_handlers: list[Callable[[], object]] = []


class PerRankEnviron(MutableMapping[bytes, bytes]):
    """Replaces the dict behind `os.environ`."""

    def __init__(self, callers_value: dict[bytes, bytes]) -> None:
        self._callers_value = callers_value
        self._written: set[bytes] = set()

    @property
    def _own(self) -> dict[bytes, bytes]:
        rank = current()
        return rank.part(RankState).variables if rank else self._callers_value

    def __getitem__(self, name: bytes) -> bytes:
        return self._own[name]

    def __setitem__(self, name: bytes, value: bytes) -> None:
        self._written.add(name)
        self._own[name] = value

    def __delitem__(self, name: bytes) -> None:
        self._written.add(name)
        del self._own[name]

    def __iter__(self) -> Iterator[bytes]:
        return iter(self._own)

    def __len__(self) -> int:
        return len(self._own)

    def restore_c_environment(self) -> None:
        """`os.environ` also writes to the C library's environment, which all ranks share."""
        for name in self._written:
            if name in self._callers_value:
                os.putenv(name, self._callers_value[name])
            else:
                os.unsetenv(name)


class PerRankStream:
    def __init__(self, callers_value: TextIO, name: str) -> None:
        self._callers_value = callers_value
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        rank = current()
        output = rank.part(RankState).output if rank and not rank.is_in_a_fork else None
        if output is None or attribute == "fileno":
            return getattr(self._callers_value, attribute)
        return getattr(output.stream(self._name), attribute)


def drop_inherited_groups() -> None:
    """Makes a forked rank start without process groups, whichever ones the caller had."""
    if distributed_c10d.is_initialized():
        # The old groups are kept alive, since Gloo's destructor would wait for threads that the
        # fork lacks.
        _inherited.append(distributed_c10d._world)
        distributed_c10d._world = GroupTables()  # type: ignore[assignment]
        _c10d._unregister_all_process_groups()


_inherited: list[object] = []

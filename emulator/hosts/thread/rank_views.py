"""Stand-ins for process-wide objects, which show each rank its own."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator, MutableMapping
from inspect import CO_OPTIMIZED
from typing import Any, ClassVar, TextIO

import torch
from torch.distributed import distributed_c10d

from emulator.model.source import Origin, origin
from emulator.runtime.output import Output
from emulator.runtime.rank import Rank, current

_c10d: Any = torch._C._distributed_c10d
_imports_under_way = getattr(sys.modules["_frozen_importlib"], "_module_locks", True)
_TABLES = [k for k, v in vars(distributed_c10d._World).items() if isinstance(v, property)]
_DICTS = set(_TABLES) - {"pg_config_info", "default_pg", "group_count", "comms"}


class _Numberings(dict[Any, dict[int, int]]):
    """Each group's table of its members. Ranks share equal ones, or the square would be kept."""

    _last: ClassVar[dict[int, int]] = {}

    def __setitem__(self, group: Any, numbering: dict[int, int]) -> None:
        if numbering != _Numberings._last:
            _Numberings._last = numbering
        super().__setitem__(group, _Numberings._last)


class GroupTables:
    """What torch's `_World` keeps in module globals."""

    pg_config_info = distributed_c10d._World.pg_config_info

    def __init__(self, rank: Rank | None = None) -> None:
        self.default_pg = None
        self.group_count = 0
        self.comms: list[object] = []
        for name in _DICTS:
            setattr(self, name, {})
        self.pg_group_ranks = _Numberings()


def _table_of_each_rank(name: str) -> property:
    def get(world: WorldOfEachRank) -> object:
        rank = current()
        return getattr(rank.part(GroupTables) if rank else world.outside, name)

    def set(world: WorldOfEachRank, value: object) -> None:
        rank = current()
        setattr(rank.part(GroupTables) if rank else world.outside, name, value)

    return property(get, set)


class WorldOfEachRank:
    def __init__(self, outside: object) -> None:
        self.outside = outside


for _name in _TABLES:
    setattr(WorldOfEachRank, _name, _table_of_each_rank(_name))


def _default_group(_: type) -> object:
    """Some of torch's modules make this a default argument, which would keep one rank's."""
    if _imports_under_way:
        reader = sys._getframe(1).f_code
        if not reader.co_flags & CO_OPTIMIZED and origin(reader.co_filename) is Origin.TORCH:
            return None
    rank = current()
    return rank.part(GroupTables).default_pg if rank else distributed_c10d._world.default_pg


DEFAULT_GROUP = property(_default_group, vars(type(distributed_c10d.GroupMember))["WORLD"].fset)


class Private:
    """The rest of what a rank has to itself."""

    def __init__(self, rank: Rank) -> None:
        self.variables: dict[bytes, bytes] = {}
        self.output: Output | None = None
        self.exit_handlers: list[Callable[[], object]] = []


class VariablesOfEachRank(MutableMapping[bytes, bytes]):
    def __init__(self, outside: dict[bytes, bytes]) -> None:
        self._outside = outside
        self._written: set[bytes] = set()

    @property
    def _own(self) -> dict[bytes, bytes]:
        rank = current()
        return rank.part(Private).variables if rank else self._outside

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

    def mend_the_process(self) -> None:
        """os.environ also writes through to the C library, which has only one environment."""
        for name in self._written:
            if name in self._outside:
                os.putenv(name, self._outside[name])
            else:
                os.unsetenv(name)


class StreamOfEachRank:
    def __init__(self, outside: TextIO, name: str) -> None:
        self._outside = outside
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        rank = current()
        output = rank.part(Private).output if rank and not rank.is_in_a_fork else None
        if output is None or attribute == "fileno":
            return getattr(self._outside, attribute)
        return getattr(output.stream(self._name), attribute)


def forget_the_callers_groups() -> None:
    """A forked rank starts with none, whatever the process that started the run had."""
    if distributed_c10d.is_initialized():
        # Kept, since Gloo's destructor would wait for threads that the fork left behind.
        _inherited.append(distributed_c10d._world)
        distributed_c10d._world = GroupTables()  # type: ignore[assignment]
        _c10d._unregister_all_process_groups()


_inherited: list[object] = []

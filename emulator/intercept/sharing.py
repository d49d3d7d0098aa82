"""Letting ranks share one process: each sees its own torch.distributed, environment and output."""

from __future__ import annotations

import inspect
import logging
import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from typing import Any, TextIO

import torch
from torch.distributed import distributed_c10d

from emulator.engine.host import Ended, Line
from emulator.engine.messages import Exit
from emulator.hosts.output import Output
from emulator.intercept import mocks, parking, thread_profiler
from emulator.intercept.helpers import Helpers
from emulator.intercept.mocks import Mocks
from emulator.intercept.patches import Patches
from emulator.intercept.program import run_rank
from emulator.intercept.rank import Rank, current, driving
from emulator.intercept.swapping import Globals, Snapshot
from emulator.job import ENVIRONMENT_DEFAULTS, Job
from emulator.trace.source import Origin, origin

_c10d: Any = torch._C._distributed_c10d
_environ: Any = os.environ
_CALLER = -1
_TABLES = [k for k, v in vars(distributed_c10d._World).items() if isinstance(v, property)]


class GroupTables:
    """What torch's `_World` keeps in module globals."""

    pg_config_info = distributed_c10d._World.pg_config_info

    def __init__(self, rank: Rank | None = None) -> None:
        self.default_pg = None
        self.group_count = 0
        self.comms: list[object] = []
        for name in _TABLES:
            if not hasattr(type(self), name):
                vars(self).setdefault(name, {})


def _table_of_each_rank(name: str) -> property:
    def get(world: _WorldOfEachRank) -> object:
        rank = current()
        return getattr(rank.part(GroupTables) if rank else world.outside, name)

    def set(world: _WorldOfEachRank, value: object) -> None:
        rank = current()
        setattr(rank.part(GroupTables) if rank else world.outside, name, value)

    return property(get, set)


class _WorldOfEachRank:
    def __init__(self, outside: object) -> None:
        self.outside = outside


for _name in _TABLES:
    setattr(_WorldOfEachRank, _name, _table_of_each_rank(_name))


def _default_group(_: type) -> object:
    """Some of torch's modules make this a default argument, which would keep one rank's."""
    reader = sys._getframe(1).f_code
    if not reader.co_flags & inspect.CO_OPTIMIZED and origin(reader.co_filename) is Origin.TORCH:
        return None
    rank = current()
    return rank.part(GroupTables).default_pg if rank else distributed_c10d._world.default_pg


_WORLD = property(_default_group, vars(type(distributed_c10d.GroupMember))["WORLD"].fset)


class _Private:
    """The rest of what a rank has to itself."""

    def __init__(self, rank: Rank) -> None:
        self.variables: dict[bytes, bytes] = {}
        self.output: Output | None = None


def _encoded(variables: dict[str, str]) -> dict[bytes, bytes]:
    return {name.encode(): value.encode() for name, value in variables.items()}


class _VariablesOfEachRank(MutableMapping[bytes, bytes]):
    def __init__(self, outside: dict[bytes, bytes]) -> None:
        self._outside = outside
        self._written: set[bytes] = set()

    @property
    def _own(self) -> dict[bytes, bytes]:
        rank = current()
        return rank.part(_Private).variables if rank else self._outside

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


class _StreamOfEachRank:
    def __init__(self, outside: TextIO, name: str) -> None:
        self._outside = outside
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        rank = current()
        output = rank.part(_Private).output if rank and not rank.is_in_a_fork else None
        if output is None or attribute == "fileno":
            return getattr(self._outside, attribute)
        return getattr(output.stream(self._name), attribute)


def _set_signal_handler(set_handler: Callable[..., object], /, *args: Any, **kwargs: Any) -> object:
    if rank := driving():
        rank.refuse("a signal handler on a rank that is a thread; process isolation has them")
    return set_handler(*args, **kwargs)


def _unless_ended(report: Callable[[Any], None], failure: Any) -> None:
    if failure.exc_type is not Ended:
        report(failure)


class SharedProcess(Patches):
    """Holds the ranks of one run, and whose turn it is to see its own globals."""

    def __init__(self, job: Job, lines: Sequence[Line], outputs: Sequence[Output]) -> None:
        super().__init__()
        self._ranks = [Rank(job, index, line) for index, line in enumerate(lines)]
        for rank, output in zip(self._ranks, outputs, strict=True):
            private = rank.part(_Private)
            own = _encoded(job.environment(rank.index))
            private.variables = _encoded(ENVIRONMENT_DEFAULTS) | _environ._data | own
            private.output = output
        self._mocks = [rank.part(Mocks) for rank in self._ranks]
        self._globals = Globals()
        self._on_stage = _CALLER
        self._snapshots: dict[int, Snapshot] = {}

    def __enter__(self) -> SharedProcess:
        self.callback(self._let_go)
        self.set(distributed_c10d, "_world", _WorldOfEachRank(distributed_c10d._world))
        for name in ("_backend", "_default_pg_init_method"):
            self.set(distributed_c10d, name, getattr(distributed_c10d, name))
        _c10d._set_thread_isolation_mode(True)
        self.callback(_c10d._set_thread_isolation_mode, False)
        variables = _VariablesOfEachRank(_environ._data)
        self.callback(variables.mend_the_process)
        self.set(os.environ, "_data", variables)
        self.set(os.environb, "_data", variables)
        for name in ("stdout", "stderr"):
            self.set(sys, name, _StreamOfEachRank(getattr(sys, name), name))
        self.set(type(distributed_c10d.GroupMember), "WORLD", _WORLD)
        self.wrap(signal, "signal", _set_signal_handler)
        self._restore_settings_at_the_end()
        mocks.install(self)
        thread_profiler.install(self)
        self.wrap(threading, "excepthook", _unless_ended)
        self.callback(self.bring_on, _CALLER)
        return self

    def _restore_settings_at_the_end(self) -> None:
        """Ranks share these, but the caller does not inherit what they make of them."""
        root = logging.getLogger()
        self.callback(setattr, root, "handlers", root.handlers.copy())
        self.callback(root.setLevel, root.level)
        self.callback(os.chdir, os.getcwd())
        anomalies = torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()
        self.callback(torch.set_anomaly_enabled, *anomalies)
        self.callback(
            torch._C._set_deterministic_algorithms,
            torch.are_deterministic_algorithms_enabled(),
            warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
        )

    def run(self, index: int) -> Exit:
        sys.path, warnings.filters = sys.path.copy(), list(warnings.filters)
        try:
            return run_rank(self._ranks[index], self._ranks[index].part(Helpers).join_threads)
        finally:
            _c10d._unregister_all_process_groups()

    def bring_on(self, index: int) -> None:
        leaving, self._on_stage = self._on_stage, index
        if index == leaving:
            return
        if leaving != _CALLER and self._mocks[leaving].active:
            self._mocks[leaving].lift()
        self._snapshots[leaving] = self._globals.save()
        self._globals.restore(self._snapshots.get(index) or self._snapshots[_CALLER])
        if index != _CALLER and self._mocks[index].active:
            self._mocks[index].lay()

    def end_processes(self, index: int) -> None:
        self._ranks[index].part(Helpers).kill_processes()

    def helper_threads(self, index: int) -> list[threading.Thread]:
        return self._ranks[index].part(Helpers).threads_to_end()

    def unblock(self, thread: threading.Thread) -> None:
        parking.unblock(thread)

    def _let_go(self) -> None:
        _c10d._set_global_rank(
            distributed_c10d.get_rank() if distributed_c10d.is_initialized() else -1
        )
        for rank in self._ranks:
            rank.let_go()


def forget_the_callers_groups() -> None:
    """A forked rank starts with none, whatever the process that started the run had."""
    if distributed_c10d.is_initialized():
        # Kept, since Gloo's destructor would wait for threads that the fork left behind.
        _inherited.append(distributed_c10d._world)
        distributed_c10d._world = GroupTables()  # type: ignore[assignment]
        _c10d._unregister_all_process_groups()


_inherited: list[object] = []

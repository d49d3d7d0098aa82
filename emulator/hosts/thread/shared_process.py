"""Letting ranks share one process, each with its own process groups, environment and output."""

from __future__ import annotations

import atexit
import functools
import gc
import logging
import os
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.distributed import distributed_c10d

from emulator.backends import versions
from emulator.comm.host import EngineConnection, RankEnded
from emulator.comm.protocol import Exit
from emulator.hosts.program import run_rank
from emulator.hosts.thread import loggers, mocks, profiler, rank_views
from emulator.hosts.thread.overlays import RankOverlay, SwappedWorkingFolder, own_overlay
from emulator.hosts.thread.random_generators import PYTHON_GENERATOR
from emulator.hosts.thread.rank_globals import RankGlobals
from emulator.model.job import ENVIRONMENT_DEFAULTS, Job
from emulator.model.source import Origin, origin
from emulator.runtime.children.helpers import Helpers
from emulator.runtime.current_rank import call_outside_rank, current
from emulator.runtime.output import Output
from emulator.runtime.patches import Patches
from emulator.runtime.rank import Rank
from emulator.runtime.threads.life_cycle import join_all, threads_to_end

_c10d: Any = torch._C._distributed_c10d
_environ: Any = os.environ
_CALLER = -1


def _encoded(variables: dict[str, str]) -> dict[bytes, bytes]:
    return dict(zip(map(str.encode, variables), map(str.encode, variables.values()), strict=True))


def _register_exit_handler(register: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The program's handlers run when its rank exits, and a library's when the process does."""
    rank = current()
    if rank is None or origin(sys._getframe(2).f_code.co_filename) is not Origin.USER:
        return register(*args, **kwargs)
    handler = functools.partial(args[0], *args[1:], **kwargs)
    rank.part(rank_views.RankState).exit_handlers.append(handler)
    return args[0]


def _clean_up(rank: Rank) -> None:
    join_all(rank)
    rank.part(Helpers).join_all()
    for handler in reversed(rank.part(rank_views.RankState).exit_handlers):
        try:
            handler()
        except Exception:
            traceback.print_exc()


def _change_folder(change: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    if overlay := own_overlay():
        overlay.add_once(SwappedWorkingFolder())
    change(*args, **kwargs)


def _report_unless_rank_ended(report: Callable[[Any], None], failure: Any) -> None:
    if not issubclass(failure.exc_type, RankEnded):
        report(failure)


class SharedProcess(Patches):
    """The ranks of one run on threads, and the patches that keep them apart."""

    call_outside_rank = staticmethod(call_outside_rank)

    def __init__(
        self, job: Job, connections: Sequence[EngineConnection], outputs: Sequence[Output]
    ) -> None:
        super().__init__()
        self._ranks = [Rank(job, index, connection) for index, connection in enumerate(connections)]
        inherited = _encoded(ENVIRONMENT_DEFAULTS) | _environ._data
        for rank, output in zip(self._ranks, outputs, strict=True):
            state = rank.part(rank_views.RankState)
            state.variables = inherited | _encoded(job.environment(rank.index))
            state.output = output
            rank.on_switch = functools.partial(rank_views.share_groups_with_this_thread, rank)
        self._overlays = [rank.part(RankOverlay) for rank in self._ranks]
        self._overlays.append(RankOverlay(self._ranks[0]))  # the caller's, which stays empty
        self._callers_world = distributed_c10d._world
        self._job = job
        self._globals = {_CALLER: RankGlobals()}
        self._running = _CALLER

    def __enter__(self) -> SharedProcess:
        self.callback(self._release_ranks)
        self.set(threading.current_thread(), "dryrank_task", None)  # it runs the engine
        self.set(distributed_c10d, "_world", rank_views.PerRankWorld(distributed_c10d._world))
        for name in ("_backend", "_default_pg_init_method"):
            self.set(distributed_c10d, name, getattr(distributed_c10d, name))
        _c10d._set_thread_isolation_mode(True)
        self.callback(_c10d._set_thread_isolation_mode, False)
        variables = rank_views.PerRankEnviron(_environ._data)
        self.callback(variables.restore_c_environment)
        self.set(os.environ, "_data", variables)
        self.set(os.environb, "_data", variables)
        for name in ("stdout", "stderr"):
            self.set(sys, name, rank_views.PerRankStream(getattr(sys, name), name))
        self.set(type(distributed_c10d.GroupMember), "WORLD", rank_views.DEFAULT_GROUP)
        # Older versions of torch give the process a fake CUDA device guard that belongs to the
        # calling thread, and is freed when that thread ends.
        if versions.release() < (2, 14):
            self.set(torch._C, "_ensureCUDADeviceGuardSet", lambda: None)
        self.wrap(atexit, "register", _register_exit_handler)
        self._restore_settings_at_the_end()
        # Collect cycles less often: the next turn frees nearly all that a turn allocates.
        self.callback(gc.set_threshold, *gc.get_threshold())
        gc.set_threshold(gc.get_threshold()[0] * max(10, len(self._ranks) // 8))
        self.wrap(os, "chdir", _change_folder)
        loggers.install(self)
        mocks.install(self)
        profiler.install(self)
        self.wrap(threading, "excepthook", _report_unless_rank_ended)
        self.enter_context(PYTHON_GENERATOR.shared_by_ranks(self._globals[_CALLER].python_stream))
        self.callback(self.switch_to, _CALLER)
        return self

    def _restore_settings_at_the_end(self) -> None:
        """Ranks share these settings, but their changes must not reach the caller."""
        root = logging.getLogger()
        self.callback(setattr, root, "handlers", root.handlers.copy())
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
            return run_rank(self._ranks[index], functools.partial(_clean_up, self._ranks[index]))
        finally:
            _c10d._unregister_all_process_groups()

    def switch_to(self, index: int) -> None:
        """Replaces the globals and patches of the rank that ran last with those of this rank."""
        leaving, self._running = self._running, index
        if index == leaving:
            return
        saved, overlays = self._globals, self._overlays
        if overlays[leaving].changes:
            overlays[leaving].deactivate()
        if leaving in saved:  # unless Ctrl-C cut its start short
            saved[leaving].save()
        if index in saved:
            saved[index].restore()
        else:
            saved[index] = saved[_CALLER].start_rank(self._job, index)
        if overlays[index].changes:
            overlays[index].activate()

    def end_processes(self, index: int) -> None:
        self._ranks[index].part(Helpers).kill_processes()

    def helper_threads(self, index: int) -> list[threading.Thread]:
        return threads_to_end(self._ranks[index])

    def _release_ranks(self) -> None:
        callers = self._callers_world.default_pg
        _c10d._set_global_rank(callers.rank() if callers else -1)
        for rank in self._ranks:
            rank.let_go()

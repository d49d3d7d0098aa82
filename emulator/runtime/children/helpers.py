"""A rank's helpers: the processes that it starts, which run in real time."""

from __future__ import annotations

import contextlib
import os
import weakref
from typing import Any

from emulator.comm.protocol import External, ExternalKind
from emulator.runtime.call_sites import is_on_stack
from emulator.runtime.children.descendants import is_running, marked_processes
from emulator.runtime.rank import Rank

DATA_LOADER = "/torch/utils/data/"
FEEDER = "QueueFeederThread"
_MANAGER = "/multiprocessing/managers.py"


class Helpers:
    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        rank.has_helpers = self.any_alive
        self._children: dict[External, Any] = {}  # each with its psutil.Process
        # Popen objects are held weakly, since their pipes close only when they are collected.
        self.to_kill: weakref.WeakSet[Any] = weakref.WeakSet()
        self._to_join: weakref.WeakSet[Any] = weakref.WeakSet()
        self.may_have_orphans = False  # a command has exited, and may have left others running

    def add_process(self, pid: int, name: str | None = None) -> None:
        """Watches a process through psutil, since polling would reap it before the program does."""
        import psutil  # late, since most ranks start none

        # A DataLoader's workers are only ever waited for inside the DataLoader, and a manager only
        # passes data between the other processes.
        if is_on_stack(DATA_LOADER) or (self._rank.job.spawning and is_on_stack(_MANAGER)):
            return
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            self._children[External(ExternalKind.CHILD, repr(name or process.name()), pid)] = (
                process
            )

    def join_at_exit(self, popen: Any) -> None:
        ends_with_its_object = is_on_stack("/concurrent/") or is_on_stack(_MANAGER)
        if not ends_with_its_object:
            self._to_join.add(popen)

    def any_alive(self) -> bool:
        for child, process in list(self._children.items()):
            if not is_running(process):
                self._children.pop(child, None)
                self.may_have_orphans = True
        return bool(self._children)

    @property
    def pids(self) -> tuple[int, ...]:
        return tuple(child.pid for child in self._children) if self.any_alive() else ()

    def children(self) -> list[External]:
        """Returns the running children, including those that a shell has left in the background."""
        self.any_alive()
        if self.may_have_orphans:
            self.may_have_orphans = False
            for process in marked_processes(self._rank.mark_of_children, orphans_of=os.getpid()):
                self.add_process(process.pid)
        return list(self._children)

    def join_all(self) -> None:
        """Waits for the children that the interpreter would wait for at exit."""
        while self._to_join:
            self._to_join.pop().wait()

    def kill_processes(self) -> None:
        self._children = {}  # a rank that sleeps on its way out must not wait for them
        while self.to_kill:
            with contextlib.suppress(OSError, KeyError):  # the last may just have been collected
                popen = self.to_kill.pop()
                popen.kill()
                popen.wait()

"""A rank's helpers: the threads and processes that it starts, which run in real time."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from time import monotonic, sleep
from typing import Any, NamedTuple

from emulator.comm.protocol import External, ExternalKind
from emulator.runtime.call_sites import is_on_stack
from emulator.runtime.children.descendants import is_running, marked_processes
from emulator.runtime.current_rank import current
from emulator.runtime.patches import Patches
from emulator.runtime.rank import Rank

DATA_LOADER = "/torch/utils/data/"
FEEDER = "QueueFeederThread"
_MANAGER = "/multiprocessing/managers.py"

# How much real time a rank's sleeps give its threads, in seconds.
_MOST_FOR_ONE_SLEEP = 0.5
_ALLOWANCE = 2.0  # for each new helper
_ALLOWANCE_FOR_POLLING = 10.0  # for a daemon; polling any other helper has no limit
_POLL_INTERVAL = 0.002
_TIME_TO_CLOSE = 0.02


class _Helper(NamedTuple):
    is_alive: Callable[[], bool]
    is_daemon: bool
    thread: threading.Thread | None = None
    child: External | None = None


class Helpers:
    """The threads and child processes of one rank."""

    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        rank.has_helpers = self.any_alive
        self._activity_at_last_sleep = -1
        self._helpers: list[_Helper] = []
        # Popen objects are held weakly, since their pipes close only when they are collected.
        self.to_kill: weakref.WeakSet[Any] = weakref.WeakSet()
        self._to_join: weakref.WeakSet[Any] = weakref.WeakSet()
        self.may_have_orphans = False  # a command has exited, and may have left others running
        self._time_given = 0.0
        self.threads: list[threading.Thread] = []

    def add(self, helper: _Helper) -> None:
        # A DataLoader's helpers are only ever waited for inside the DataLoader.
        if not (is_on_stack(DATA_LOADER) or (self._rank.job.spawning and _is_relay())):
            self._helpers.append(helper)
            self._time_given = 0.0

    def add_process(self, pid: int, name: str | None = None, is_daemon: bool = False) -> None:
        """Watches a process through psutil, since polling would reap it before the program does."""
        import psutil  # late, since most ranks start none

        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            child = External(ExternalKind.CHILD, repr(name or process.name()), pid)
            self.add(_Helper(functools.partial(is_running, process), is_daemon, child=child))

    def join_at_exit(self, popen: Any) -> None:
        ends_with_its_object = is_on_stack("/concurrent/") or is_on_stack(_MANAGER)
        if not ends_with_its_object:
            self._to_join.add(popen)

    def any_alive(self) -> bool:
        if self._helpers:
            living = [helper for helper in self._helpers if helper.is_alive()]
            self.may_have_orphans |= any(
                helper.child for helper in self._helpers if helper not in living
            )
            self._helpers = living
        return any(helper.thread not in _idle_threads for helper in self._helpers)

    def any_busy(self) -> bool:
        """Ignores daemon threads that are blocked, as a progress bar's monitor is."""
        return self.any_alive() and not all(
            thread in _idle_threads or (is_daemon and thread and thread.ident in blocked_on)
            for _, is_daemon, thread, _ in self._helpers
        )

    def children(self) -> list[External]:
        """Returns the running children, including those that a shell has left in the background."""
        self.any_alive()
        if self.may_have_orphans:
            self.may_have_orphans = False
            for process in marked_processes(self._rank.mark_of_children, orphans_of=os.getpid()):
                self.add_process(process.pid)
        return [helper.child for helper in self._helpers if helper.child]

    def _running_threads(self) -> list[_Helper]:
        threads = (helper for helper in self._helpers if helper.thread and helper.is_alive())
        return [helper for helper in threads if helper.thread not in _idle_threads]

    def give_threads_time(self, seconds: float) -> None:
        """Gives the rank's threads some real time, since its sleep may be waiting for them."""
        if not (threads := self._running_threads()):
            return
        seconds = min(seconds, _MOST_FOR_ONE_SLEEP)
        is_polling = self._activity_at_last_sleep == self._rank.activity
        self._activity_at_last_sleep = self._rank.activity
        if not is_polling or all(helper.is_daemon for helper in threads):
            allowance = _ALLOWANCE_FOR_POLLING if is_polling else _ALLOWANCE
            seconds = max(min(seconds, allowance - self._time_given), 0)
            self._time_given += seconds
        until = monotonic() + seconds
        while self._running_threads() and (left := until - monotonic()) > 0:
            sleep(min(left, _POLL_INTERVAL))

    def join_all(self) -> None:
        """Waits for the helpers that the interpreter would wait for at exit."""
        for thread in self.threads:
            if not thread.daemon and not _belongs_to_a_pool(thread):
                thread.join()
        while self._to_join:
            self._to_join.pop().wait()

    def threads_to_end(self) -> list[threading.Thread]:
        """Leaves out the threads of pools and queues, which may belong to the caller's objects."""
        for thread in filter(_belongs_to_a_pool, self.threads):
            thread.join(_TIME_TO_CLOSE)
            thread.dryrank_owner = None  # type: ignore[attr-defined]
        return [thread for thread in self.threads if not _belongs_to_a_pool(thread)]

    def release(self) -> None:
        """Lets the threads outlive the run, as those of a test's fixtures may."""
        for thread in self.threads:
            thread.dryrank_owner = None  # type: ignore[attr-defined]

    def kill_processes(self) -> None:
        self._helpers = []  # a rank that sleeps on its way out must not wait for its threads
        while self.to_kill:
            with contextlib.suppress(OSError, KeyError):  # the last may just have been collected
                popen = self.to_kill.pop()
                popen.kill()
                popen.wait()


_idle_threads: set[threading.Thread] = set()
# What each thread of a rank is blocked on, by the thread's id.
blocked_on: dict[int | None, object] = {}


@contextlib.contextmanager
def waiting_for_other_process(is_indefinite: bool) -> Iterator[None]:
    """Marks this thread as idle during an endless wait for another process to write."""
    if is_indefinite:
        _idle_threads.add(threading.current_thread())
    try:
        yield
    finally:
        _idle_threads.discard(threading.current_thread())


def _is_relay() -> bool:
    """Whether the helper being started only passes data between processes, as a manager's does."""
    return is_on_stack(_MANAGER) or is_on_stack("/multiprocessing/resource_sharer.py")


def _belongs_to_a_pool(thread: threading.Thread) -> bool:
    module = getattr(getattr(thread, "_target", thread), "__module__", None)
    return (module or type(thread).__module__).startswith(("concurrent.", "multiprocessing."))


def _start_thread(start: Callable[[threading.Thread], None], thread: threading.Thread) -> None:
    if rank := current():
        thread.dryrank_owner = rank  # type: ignore[attr-defined]
    start(thread)
    if rank and not rank.is_in_a_fork:
        helpers = rank.part(Helpers)
        helpers.threads = [*filter(threading.Thread.is_alive, helpers.threads), thread]
        # A queue's feeder thread only writes what was put, so it never ends the rank's own wait.
        if thread.name != FEEDER:
            helpers.add(_Helper(thread.is_alive, thread.daemon, thread))


def install(patches: Patches) -> None:
    patches.wrap(threading.Thread, "start", _start_thread)

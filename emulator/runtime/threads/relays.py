"""The threads that are no tasks, and which of them could end a task's wait.

A relay only moves data to or from other processes. It is part of the world outside the engine, and
as a task it would make the schedule depend on when those processes answer.
"""

from __future__ import annotations

import multiprocessing.queues
import os
import sys
import threading
from concurrent.futures import Future
from typing import Any

from emulator.comm.protocol import Releaser
from emulator.runtime.patches import Patches
from emulator.runtime.rank_base import RankBase

_OF_QUEUES = ("multiprocessing.queues", "multiprocessing.resource_sharer", "torch.utils.data")


def _module_of(thread: Any) -> str:
    return getattr(getattr(thread, "_target", None), "__module__", None) or type(thread).__module__


def _arguments(thread: Any) -> tuple[object, ...]:
    return tuple(getattr(thread, "_args", ()))


def is_relay(thread: threading.Thread) -> bool:
    module = _module_of(thread)
    if module == "multiprocessing.pool":  # a ThreadPool has the same threads, on plain queues
        return any(isinstance(it, multiprocessing.queues.SimpleQueue) for it in _arguments(thread))
    return module.startswith((*_OF_QUEUES, "concurrent.futures.process"))


def belongs_to_a_pool(thread: threading.Thread) -> bool:
    return _module_of(thread).startswith(("concurrent.", "multiprocessing."))


def _delivers_results(relay: Any) -> bool:
    name = getattr(getattr(relay, "_target", None), "__name__", None)
    return name == "_handle_results" or _module_of(relay) == "concurrent.futures.process"


def _feeds(relay: threading.Thread, awaited: object) -> bool:
    return awaited is not None and any(argument is awaited for argument in _arguments(relay))


def is_fed_by_a_relay(awaited: object) -> bool:
    """Whether this is a process pool's future, or the queue of a DataLoader's pinning thread."""
    if isinstance(awaited, Future):
        return any(
            awaited is item.future
            for thread in threading.enumerate()
            for item in list(getattr(thread, "pending_work_items", {}).values())
        )
    return any(is_relay(thread) and _feeds(thread, awaited) for thread in threading.enumerate())


def releaser_of(awaited: object, rank: RankBase) -> Releaser:
    """Returns who, apart from the tasks, could end a wait for this queue, future or the like."""
    found = Releaser.UNKNOWN if _bare_threads() - _bare_at_first else Releaser.TASK
    for thread in _threads():
        if hasattr(thread, "dryrank_task") or thread.ident == rank.main_ident:
            continue
        if not is_relay(thread):
            found = Releaser.UNKNOWN
        elif getattr(thread, "dryrank_owner", None) not in (rank, None):
            continue
        elif _delivers_results(thread) or _feeds(thread, awaited):
            return Releaser.OWN_HELPER
    return found


def _threads() -> list[threading.Thread]:
    return [it for it in threading.enumerate() if not isinstance(it, threading._DummyThread)]


def _bare_threads() -> set[int | None]:
    """Returns the threads that run Python code, but were started by `_thread` or natively."""
    running: set[int | None] = set(sys._current_frames())
    return running.difference(thread.ident for thread in _threads())


_bare_at_first: set[int | None] = set()  # such as the one that connects a worker of pytest-xdist
os.register_at_fork(after_in_child=_bare_at_first.clear)  # a fork's new threads get those ids


def install(patches: Patches) -> None:
    _bare_at_first.clear()
    _bare_at_first.update(_bare_threads())

"""The threads that are no tasks, and which of them could end a task's wait.

A relay only moves data to or from other processes. It is part of the world outside the engine, and
as a task it would make the schedule depend on when those processes answer.
"""

from __future__ import annotations

import multiprocessing.queues
import threading
from typing import Any

from emulator.comm.protocol import Releaser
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


def releaser_of(awaited: object, rank: RankBase) -> Releaser:
    """Returns who, apart from the tasks, could end a wait for this queue, future or the like."""
    found = Releaser.OTHER_RANK
    for thread in threading.enumerate():
        if hasattr(thread, "dryrank_task") or isinstance(thread, threading._DummyThread):
            continue
        if thread.ident == rank.main_ident:
            continue
        if not is_relay(thread):
            found = Releaser.UNKNOWN
        elif getattr(thread, "dryrank_owner", None) not in (rank, None):
            continue
        elif _delivers_results(thread) or any(it is awaited for it in _arguments(thread)):
            return Releaser.OWN_HELPER
    return found

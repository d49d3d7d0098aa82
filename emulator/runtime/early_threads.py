"""The threads that a process has started before it becomes a rank, as below `dryrank exec`.

Until then they wait in real time, in short steps, so that each can be made a task in the middle of
its wait. That wait then starts again in virtual time, in which no time has passed before the rank.
"""

from __future__ import annotations

import math
import os
import threading
from collections.abc import Callable
from time import monotonic

from emulator.runtime.current_rank import current
from emulator.runtime.rank import Rank
from emulator.runtime.rank_base import this_thread
from emulator.runtime.thread_tasks import Threads

_STEP = 0.05  # real seconds


class EarlyThreads:
    def __init__(self, stays_in_real_time: Callable[[threading.Thread], bool]) -> None:
        self._stays_in_real_time = stays_in_real_time
        self._forget()
        os.register_at_fork(after_in_child=self._forget)

    def _forget(self) -> None:
        self._lock = threading.Lock()
        self._waiting: set[threading.Thread] = set()
        self._claimed: list[threading.Thread] = []

    def claim(self, rank: Rank) -> None:
        """Makes tasks of the threads that are waiting. The others follow at their next wait."""
        threads = rank.part(Threads)
        with self._lock:
            self._claimed = [it for it in threading.enumerate() if it != threading.current_thread()]
            for thread in self._claimed:
                thread.dryrank_owner = rank  # type: ignore[attr-defined]
                if thread in self._waiting:
                    rank.tell(threads.announce(threads.add(thread)))

    def includes_this_thread(self) -> bool:
        thread = threading.current_thread()
        if this_thread.task is not None or thread is threading.main_thread():
            return False
        is_early = current() is None or thread in self._claimed
        return is_early and not self._stays_in_real_time(thread)

    def wait(self, attempt: Callable[[float], object], timeout: float | None) -> bool:
        """Returns whether an attempt succeeded. If not, the time is up or the thread is a task."""
        thread, has_succeeded = threading.current_thread(), False
        deadline = math.inf if timeout is None else monotonic() + timeout
        with self._lock:
            self._waiting.add(thread)
        while not (has_succeeded or current()) and (left := deadline - monotonic()) > 0:
            has_succeeded = bool(attempt(min(left, _STEP)))
        with self._lock:
            self._waiting.remove(thread)
            if rank := current():
                self._claimed.remove(thread)
        if rank:
            rank.part(Threads).adopt()
        return has_succeeded


of_this_process: EarlyThreads | None = None  # set in a process that may become a rank


def around_this_thread() -> EarlyThreads | None:
    return of_this_process if of_this_process and of_this_process.includes_this_thread() else None

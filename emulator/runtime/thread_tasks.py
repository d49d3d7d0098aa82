"""Making a rank's thread a task of the engine, and ending that task."""

from __future__ import annotations

import contextlib
import itertools
import threading
from collections.abc import Hashable

from emulator.comm.protocol import FromThread, ThreadExit, ThreadStarted, Wake
from emulator.model.source import Frame
from emulator.runtime.rank import Rank
from emulator.runtime.rank_base import name_of, this_thread
from emulator.runtime.rank_thread import RankThread

# The threads that are blocked on each lock, queue or the like. Ranks on threads may share those.
waiters: dict[Hashable, list[RankThread]] = {}


def wake(key: Hashable, only_one: bool = False) -> None:
    """Tells the threads that wait for this key to try again. Any thread may call this."""
    waker, blocked = this_thread.task, waiters.get(key, [])
    for thread in blocked[:1] if only_one else blocked[:]:
        with contextlib.suppress(ValueError):
            blocked.remove(thread)
        rank, thread.is_idle = thread.rank, False
        if waker is None or waker.is_parked or waker.rank.thread is not waker:
            rank.line.tell(Wake(thread.number))
        else:
            waker.woken_key = key
            waker.rank.tell(Wake(thread.number, None if rank is waker.rank else rank.index))


class Threads:
    def __init__(self, rank: Rank) -> None:
        self._rank, self._numbers = rank, itertools.count(1)
        self.started: list[threading.Thread] = []  # tasks or not, without some that have ended

    def add(self, thread: threading.Thread) -> RankThread:
        task = RankThread(self._rank, next(self._numbers), thread)
        self._rank.threads[task.number] = thread.dryrank_task = task  # type: ignore[attr-defined]
        self._rank.has_had_threads = True
        return task

    def announce(self, task: RankThread) -> ThreadStarted:
        thread = task.thread
        assert thread is not None
        ids = thread.ident or 0, thread.native_id or 0
        return ThreadStarted(task.number, name_of(thread), thread.daemon, *ids)

    def begin(self, task: RankThread, origin: tuple[Frame, ...] = ()) -> None:
        """On the new thread: waits for its first turn."""
        assert task.thread is not None
        this_thread.rank, this_thread.task = self._rank, task
        this_thread.name, this_thread.origin = name_of(task.thread), origin
        self._rank.take_turn(task, None)
        self._rank.processor_time.start()

    def end(self, task: RankThread) -> None:
        """On the thread itself, as the last thing that it does."""
        rank = self._rank
        task.has_ended = True
        del rank.threads[task.number]
        wake(task)
        rank.flush()
        rank.ended_threads.append(task)
        this_thread.task = None
        rank.line.send(FromThread(task.number, ThreadExit()))

    def adopt(self) -> None:
        """Makes a task of this running thread, and adds it unless another thread has."""
        thread = threading.current_thread()
        if (task := getattr(thread, "dryrank_task", None)) is None or task.rank is not self._rank:
            task = self.add(thread)
            self._rank.line.tell(self.announce(task))
        _adopted.end = _EndWithThread(self, task)
        self.begin(task)


class _EndWithThread:
    """Python drops a thread's local values when the thread ends."""

    def __init__(self, threads: Threads, task: RankThread) -> None:
        self._threads, self._task = threads, task

    def __del__(self) -> None:
        task = self._task
        if not task.has_ended and getattr(task.thread, "ident", None) == threading.get_ident():
            self._threads.end(task)


_adopted = threading.local()

"""One thread of an emulated rank, which takes turns as a task of the engine."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from emulator.comm.host import EngineConnection
from emulator.comm.protocol import External, FromThread, Reply, Request
from emulator.runtime.processor_time import ProcessorTime
from emulator.runtime.rank_base import PartGetter, Parts, RankBase


class RankThread:
    def __init__(self, rank: RankBase, number: int, thread: threading.Thread | None = None) -> None:
        self.rank: Any = rank
        self.number, self.thread = number, thread  # the main thread has 0 and None
        self.parts = Parts(rank)
        self.part: PartGetter = self.parts.__getitem__
        self.processor_time = ProcessorTime()
        self.is_parked = number != 0  # only a signal handler or a finalizer can run on it meanwhile
        self.is_outside = False  # it has told the engine that it blocks in real time
        self.polls_outside = False  # its last such wait has timed out
        self.was_woken = False  # its last wait for another thread has not
        self.is_waiting = False  # for another thread
        self.is_idle = False  # it is a pool's worker, and has no work
        self.has_ended = False
        self.woken_key: object = None  # of the threads that it has woken in this turn

        # It counts its own sleeps, to tell whether it only polls.
        self.sleeps = self.unreported_sleeps = self.activity_at_sleep = 0
        self.checks_siblings = False  # between these sleeps, at what only another rank can change
        self.exhausted: set[External] = set()  # these get no more real time

        # These are attributes of the rank while the thread has the turn, and kept here otherwise.
        self.saved: tuple[Any, ...] = 0, None, None

    @contextlib.contextmanager
    def in_real_time(self) -> Iterator[None]:
        before, self.is_outside = self.is_outside, True
        try:
            yield
        finally:
            self.is_outside = before

    def ask(self, line: EngineConnection, request: Request | None) -> Reply:
        """Ends the thread's turn, and returns when it has the next. A new thread has no request.

        The thread counts as parked until its rank has switched to it.
        """
        self.is_parked, self.woken_key = True, None
        try:
            if request is None:
                return line.await_turn(self.number)
            if self.number == 0:
                return line.ask(request)
            line.send(FromThread(self.number, request))
            return line.await_turn(self.number)
        except BaseException:
            self.is_parked = False
            raise

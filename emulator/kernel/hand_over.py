"""Passing the turn from one thread straight to the next, with one switch of threads."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from queue import Empty

from emulator.kernel.real_waits import RealLock, RealQueue


class HandOver:
    """While this is open, the thread that ends its turn steps the scheduler and wakes the next.

    The main thread only supervises. It takes over for whatever needs real time or a thread that
    belongs to no task, and when a turn takes long.
    """

    def __init__(self, pass_turn: Callable[[], bool]) -> None:
        """`pass_turn` ends the running turn, and returns whether it has begun another."""
        self.lock = RealLock()  # held by the thread that steps the scheduler
        self.is_open = False
        self._pass_turn = pass_turn
        self._closings = RealQueue[None]()
        self._error: BaseException | None = None

    def supervise(
        self, begin_turn: Callable[[], None], is_late: Callable[[], bool], interval: float
    ) -> None:
        """On the main thread: begins a turn, and returns when the main thread is needed again."""
        try:
            with self.lock:
                self.is_open = True
                begin_turn()
            while self.is_open:
                with contextlib.suppress(Empty):
                    self._closings.get(timeout=interval)
                with self.lock:
                    self.is_open = self.is_open and not is_late()
        finally:
            with self.lock:
                self.is_open = False
        if self._error is not None:
            raise self._error

    def pass_turn(self) -> None:
        """On the running task's thread, which holds the lock and has found the hand-over open."""
        try:
            if not self._pass_turn():
                self.close()
        except BaseException as error:
            self._error = error
            self.close()

    def close(self) -> None:
        """Leaves the rest to the main thread. The caller holds the lock."""
        self.is_open = False
        self._closings.put(None)

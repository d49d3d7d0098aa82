"""Passing each of the engine's replies to the thread whose turn it begins."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable

from emulator.comm.protocol import Reply
from emulator.kernel.real_waits import RealLock, RealQueue


class Mailboxes:
    """The thread that has waited longest reads the connection, for itself and for the others."""

    def __init__(self, receive: Callable[[], Reply]) -> None:
        self._receive = receive
        self._lock = RealLock()
        self._waiting: list[int] = []
        # None in a mailbox makes its thread the reader.
        self._mailboxes: defaultdict[int, RealQueue[Reply | None]] = defaultdict(RealQueue)

    def await_turn(self, thread: int) -> Reply:
        with self._lock:
            mailbox = self._mailboxes[thread]
            is_reader = not self._waiting and mailbox.empty()
            if mailbox.empty():
                self._waiting.append(thread)
        if not is_reader and (passed_on := mailbox.get()) is not None:
            return passed_on
        try:
            while (reply := self._receive()).thread != thread:
                with self._lock:
                    if reply.thread in self._waiting:
                        self._waiting.remove(reply.thread)
                    self._mailboxes[reply.thread].put(reply)
            return reply
        finally:
            with self._lock:
                self._waiting.remove(thread)
                if self._waiting:
                    self._mailboxes[self._waiting[0]].put(None)

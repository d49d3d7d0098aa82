"""The calling thread as a parent. The engine then runs on a thread of its own."""

from __future__ import annotations

import threading

from emulator.comm.host import RankEnded
from emulator.comm.protocol import Exit, Message, Reply, Request
from emulator.hosts.thread.host import ThreadHost
from emulator.model.trace.records import PARENT


class CallerHost(ThreadHost):
    def __init__(self) -> None:
        super().__init__(PARENT, None)
        self._thread = threading.current_thread()
        self._is_leaving = False

    def resume(self, reply: Reply) -> None:
        self._replies.put(reply)

    def wait_for_the_first_turn(self) -> None:
        self._replies.get()

    def ask(self, request: Request) -> Reply:
        """Raises Ended once the run is over."""
        if not self._stopped:
            self._asked.put(request)
            if reply := self._replies.get():
                return reply
        raise RankEnded

    def receive(self, seconds: float) -> list[Message]:
        return [Exit()] if self._is_leaving else super().receive(seconds)

    def leave(self) -> None:
        """Whatever the caller was in the middle of, its next words are its last."""
        self._is_leaving = True
        self._asked.put(Exit())

    def stop(self) -> None:
        self._stopped = True
        self._replies.put(None)

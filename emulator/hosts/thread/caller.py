"""The calling thread as the parent of ranks. The engine then runs on a thread of its own."""

from __future__ import annotations

import threading

from emulator.comm.host import RankEnded
from emulator.comm.protocol import Exit, Message, Reply
from emulator.hosts.thread.host import ThreadHost
from emulator.model.trace.waits import PARENT


class CallerHost(ThreadHost):
    def __init__(self) -> None:
        super().__init__(PARENT, None)
        self._thread = threading.main_thread()
        self._is_leaving = False

    def wait_for_first_turn(self) -> None:
        self._replies.get()

    def _ending(self) -> RankEnded:
        """The caller's own code goes on after the run, so none of it is skipped."""
        return RankEnded()

    def leave(self) -> None:
        """Makes the caller's next request an `Exit`, whatever it was in the middle of."""
        self._is_leaving = True
        self._requests.put(Exit())

    def resume(self, reply: Reply) -> None:
        self._mailbox(reply.thread).put(reply)

    def receive(self, seconds: float) -> list[Message]:
        return [Exit()] if self._is_leaving else super().receive(seconds)

    def stop(self) -> None:
        self._is_stopped = True
        self._replies.put(None)
        self._end_parked_threads()

"""The two ends of the connection between the engine and the place where a rank's code runs."""

from __future__ import annotations

import abc
from typing import NoReturn, Protocol

from emulator.comm.protocol import Exit, FromThread, Message, Note, Reply, Request, ThreadStarted
from emulator.kernel.hand_over import HandOver
from emulator.model.source import Frame


class RankEnded(BaseException):
    """Unwinds a rank that the engine has ended."""


class EngineConnection(Protocol):
    """The rank's end."""

    def tell(self, note: Note) -> None:
        """Any thread of the rank may call this."""

    def ask(self, request: Request) -> Reply:
        """Ends the main thread's turn, and returns when it has the next."""

    def send(self, request: FromThread) -> None:
        """Ends the turn of a thread other than the main one."""

    def await_turn(self, thread: int) -> Reply:
        """Returns when that thread has its next turn."""

    def die(self, last: Exit) -> NoReturn:
        """Ends the rank at once, with no clean-up."""


class Host(Protocol):
    """The engine's end."""

    def resume(self, reply: Reply) -> None:
        """Answers the rank's request and lets it run. The first reply starts the rank."""

    def receive(self, seconds: float) -> list[Message]:
        """Returns the rank's messages, once they end in a request or `seconds` have passed."""

    def is_idle(self, thread: ThreadStarted | None) -> bool:
        """Whether the thread has used no processor time since this was last asked.

        None is the main thread, for which the rank's native threads and children count too.
        """

    def may_be_spinning(self, thread: ThreadStarted | None) -> bool:
        """Whether a busy rank could be checking, again and again, what another will change."""

    def stack(self, thread: ThreadStarted | None) -> tuple[Frame, ...]:
        """Returns the user's frames of a thread in the middle of its turn."""

    def log(self, text: str) -> None:
        """Adds lines to the rank's stderr, as a backend's own thread would."""

    def mute(self) -> None:
        """Keeps none of the rank's later output."""

    def stop(self) -> None:
        """Ends the rank, wherever it is. No further line of the program runs."""


class SharesEngineProcess:
    """A host whose rank is a thread beside the engine, and so can pass the turn on itself."""

    hand_over: HandOver | None = None  # the engine sets this


OPEN_TO_ALL = "memory whose other users are not known"


class StartsEarly(abc.ABC):
    """A host that can keep its rank from affecting or observing another, while the rank runs."""

    @abc.abstractmethod
    def shared_memory(self) -> frozenset[str]:
        """Returns an id for each mapping that another process could change, or `OPEN_TO_ALL`."""

    @abc.abstractmethod
    def start_early(self, reply: Reply, tasks: int) -> bool:
        """Like `resume`, before the turn of a rank with so many tasks. Returns whether it could."""

    @abc.abstractmethod
    def give_turn(self, reply: Reply) -> None:
        """Takes the place of `resume` after `start_early`."""

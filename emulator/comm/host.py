"""The two ends of the connection between the engine and the place where a rank's code runs."""

from __future__ import annotations

from typing import NoReturn, Protocol

from emulator.comm.protocol import Exit, Message, Note, Reply, Request
from emulator.kernel.hand_over import HandOver
from emulator.model.source import Frame


class RankEnded(BaseException):
    """Unwinds a rank that the engine has ended."""


class EngineConnection(Protocol):
    """The rank's end."""

    def tell(self, note: Note) -> None:
        """Any thread of the rank may call this."""

    def ask(self, request: Request) -> Reply:
        """Ends the rank's turn, and returns when it has the next."""

    def die(self, last: Exit) -> NoReturn:
        """Ends the rank at once, with no clean-up."""


class Host(Protocol):
    """The engine's end."""

    def resume(self, reply: Reply) -> None:
        """Answers the rank's request and lets it run. The first reply starts the rank."""

    def receive(self, seconds: float) -> list[Message]:
        """Returns the rank's messages, once they end in a request or `seconds` have passed."""

    def is_idle(self) -> bool:
        """Whether the rank has used no processor time since this was last asked."""

    def may_be_spinning(self) -> bool:
        """Whether a busy rank could be checking, again and again, what another will change."""

    def stack(self) -> tuple[Frame, ...]:
        """Returns the user's frames of a rank that is in the middle of its turn."""

    def log(self, text: str) -> None:
        """Adds lines to the rank's stderr, as a backend's own thread would."""

    def mute(self, last_words: str = "") -> None:
        """Adds this to the rank's stderr, and keeps none of the rank's later output."""

    def stop(self) -> None:
        """Ends the rank, wherever it is. No further line of the program runs."""


class SharesEngineProcess:
    """A host whose rank is a thread beside the engine, and so can pass the turn on itself."""

    hand_over: HandOver | None = None  # the engine sets this

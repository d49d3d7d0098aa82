"""What the engine needs from the place where a rank's code runs."""

from __future__ import annotations

from typing import NoReturn, Protocol

from emulator.comm.protocol import Exit, Message, Note, Reply, Request, Stride
from emulator.model.source import Frame


class RankEnded(BaseException):
    """Unwinds a rank that the run has no more use for."""


class EngineConnection(Protocol):
    """The rank's end of its connection to the engine."""

    def tell(self, note: Note) -> None:
        """Any thread of the rank may call this."""

    def ask(self, request: Request) -> Reply: ...

    def die(self, last: Exit) -> NoReturn:
        """End the rank here and now, with no clean-up."""


class Host(Protocol):
    def resume(self, reply: Reply) -> None:
        """Answer the rank's request and let it run. The first reply starts it."""

    def receive(self, seconds: float) -> list[Message]:
        """What the rank has said, once that ends in a request or `seconds` have passed."""

    def is_idle(self) -> bool:
        """Whether the rank has used no processor time since the last time of asking."""

    def may_be_spinning(self) -> bool:
        """Whether a busy rank could be looking, again and again, at what another will change."""

    def stack(self) -> tuple[Frame, ...]:
        """The user's frames of a rank that is in the middle of its turn."""

    def log(self, text: str) -> None:
        """Add lines to the rank's stderr, as a backend's own thread would."""

    def mute(self, last_words: str = "") -> None:
        """Add this to the rank's stderr, and keep none of its output from here on."""

    def stop(self) -> None:
        """End the rank, wherever it is. No further line of the program runs."""


class Strider(Host, Protocol):
    """A host whose ranks may ask for strides."""

    def stride(self, now: int) -> Stride | None:
        """Run the rank, whose last stride is over. Anything but another is kept for `receive`."""

    def keep(self, stride: Stride) -> None:
        """Likewise keep this one, which the rank has just asked for."""

"""Ranks as plain generators, which yield their requests. They cost a few kilobytes each."""

from __future__ import annotations

from collections.abc import Generator

from emulator.comm.protocol import Message, Reply, Request, Stride
from emulator.model.source import Frame
from emulator.runtime.output import Echo, Output

# It is sent a Reply; or only the time, when a stride is over and there is nothing else to tell.
Life = Generator[Request, Reply | int, None]


class GeneratorHost:
    __slots__ = ("_life", "_request", "notes", "output")

    def __init__(self, echo: Echo | None) -> None:
        self.output = Output(echo)
        self.notes: list[Message] = []
        self._request: Request | None = None  # that the engine has yet to hear

    def adopt(self, life: Life) -> None:
        self._life = life
        next(life)  # to where it takes its first reply

    def stride(self, now: int) -> Stride | None:
        request = self._life.send(now)
        if type(request) is Stride and not self.notes:
            return request
        self._request = request
        return None

    def keep(self, stride: Stride) -> None:
        self._request = stride

    def resume(self, reply: Reply) -> None:
        if self._request is None:
            self._request = self._life.send(reply)

    def receive(self, seconds: float) -> list[Message]:
        assert self._request is not None
        said, self._request = [*self.notes, self._request], None
        self.notes.clear()
        return said

    def is_idle(self) -> bool:
        return True

    def may_be_spinning(self) -> bool:
        return False

    def stack(self) -> tuple[Frame, ...]:
        return ()

    def log(self, text: str) -> None:
        self.output.write("stderr", f"{text}\n")

    def mute(self, last_words: str = "") -> None:
        self.output.mute(last_words)

    def stop(self) -> None:
        self.mute()
        self._life.close()

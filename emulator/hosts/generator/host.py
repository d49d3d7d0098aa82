"""Ranks as plain generators, which yield their requests. They cost a few kilobytes each."""

from __future__ import annotations

from collections.abc import Generator

from emulator.comm.protocol import Message, Reply, Request
from emulator.model.source import Frame
from emulator.runtime.output import Echo, Output

RankGenerator = Generator[Request, Reply, None]


class GeneratorHost:
    __slots__ = ("_generator", "notes", "output")

    def __init__(self, echo: Echo | None) -> None:
        self.output = Output(echo)
        self.notes: list[Message] = []  # the generator appends to this

    def adopt(self, generator: RankGenerator) -> None:
        self._generator = generator
        next(generator)  # to where it takes its first reply

    def resume(self, reply: Reply) -> None:
        self.notes.append(self._generator.send(reply))

    def receive(self, seconds: float) -> list[Message]:
        messages = self.notes.copy()
        self.notes.clear()
        return messages

    def is_idle(self, thread: object) -> bool:
        return True

    def may_be_spinning(self, thread: object) -> bool:
        return False

    def stack(self, thread: object) -> tuple[Frame, ...]:
        return ()

    def log(self, text: str) -> None:
        self.output.log(text)

    def mute(self) -> None:
        self.output.mute()

    def stop(self) -> None:
        self.mute()
        self._generator.close()

"""The connection of a placeholder rank, which owns the virtual GPUs of code outside any run."""

from __future__ import annotations

from collections.abc import Callable
from typing import NoReturn

from emulator.comm.protocol import Note, Reply, Request
from emulator.model.trace.rank_events import Hazard, is_emulator_limit


class NoEngine:
    def __init__(self, on_limit: Callable[[Hazard], None]) -> None:
        """`on_limit` is told whatever could not be emulated."""
        self._on_limit = on_limit

    def tell(self, note: Note) -> None:
        if isinstance(note, Hazard) and is_emulator_limit(note):
            self._on_limit(note)

    def ask(self, request: Request) -> Reply:
        return Reply(getattr(request, "until", 0), 0)

    def die(self, last: object) -> NoReturn:
        raise AssertionError("it runs no program")

    send = await_turn = die

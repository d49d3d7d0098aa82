"""All that the coordinator has heard from one rank."""

from __future__ import annotations

import pickle
from typing import NamedTuple

from emulator.comm.protocol import Exit
from emulator.model.trace.records import Injection, Status
from emulator.runtime.output import STREAMS, Echo, Output
from hwmode import protocol
from hwmode.record import entries


class Sentence(NamedTuple):
    """The coordinator ended the rank. Nothing that it does afterwards counts."""

    status: Status
    time: int
    injection: Injection | None = None
    is_overdue: bool = False


class Log:
    def __init__(self, echo: Echo | None = None) -> None:
        self.entries: list[tuple[int, object]] = []
        self.output = Output(echo)
        self.stack = b""
        self.exit: Exit | None = None
        self.death: protocol.RankExited | None = None
        self.sentence: Sentence | None = None
        self.lack: str | None = None
        self.is_ready = self.serves_a_store = False
        self._unread = bytearray()

    @property
    def is_running(self) -> bool:
        return not (self.exit or self.death or self.sentence)

    @property
    def has_failed(self) -> bool:
        return bool(self.exit.error if self.exit else self.death and self.death.code)

    def take(self, wrote: protocol.PipeData) -> list[tuple[int, object]]:
        """The entries that this completes. One that a kill cut short is never completed."""
        if wrote.pipe in STREAMS:
            self.output.add(wrote.pipe, wrote.data)
        elif wrote.pipe == protocol.STACK:
            self.stack += wrote.data
        else:
            self._unread += wrote.data
        found, unread, header = [], self._unread, entries.LENGTH.size
        while len(unread) >= header:
            end = header + entries.LENGTH.unpack_from(unread)[0]
            if len(unread) < end:
                break
            found.append(pickle.loads(unread[header:end]))
            del unread[:end]
        return found

    def add(self, time: int, entry: object) -> bool:
        """False if it comes too late to count."""
        if self.sentence is not None and time > self.sentence.time:
            return False
        match entry:
            case entries.Ready():
                self.is_ready = True
                return True
            case entries.MissingRequirement(what):
                self.lack = what
            case entries.WaitForStore(is_server=True):
                self.serves_a_store = True
            case Exit():
                self.exit = entry
        self.entries.append((time, entry))
        return True

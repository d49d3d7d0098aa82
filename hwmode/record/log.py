"""Everything that the coordinator has received from one rank, before it is interpreted."""

from __future__ import annotations

import pickle
from typing import NamedTuple

from emulator.comm.protocol import Exit
from emulator.model.trace.injections import Injection
from emulator.model.trace.waits import Status
from emulator.runtime.output import STREAMS, Echo, Output
from hwmode import protocol
from hwmode.record import entries


class Termination(NamedTuple):
    """The coordinator ended the rank. Nothing that it does afterwards counts."""

    status: Status
    time: int
    injection: Injection | None = None
    is_overdue: bool = False


class RawLog:
    def __init__(self, echo: Echo | None = None) -> None:
        self.entries: list[tuple[int, object]] = []
        self.output = Output(echo)
        self.stack = b""  # as faulthandler dumped it
        self.exit: Exit | None = None
        self.process_exit: protocol.RankExited | None = None
        self.termination: Termination | None = None
        self.missing_requirement: str | None = None
        self.is_ready = self.serves_store = False
        self._unread = bytearray()

    @property
    def is_running(self) -> bool:
        return not (self.exit or self.process_exit or self.termination)

    @property
    def has_failed(self) -> bool:
        return bool(self.exit.error if self.exit else self.process_exit and self.process_exit.code)

    def decode(self, chunk: protocol.PipeData) -> list[tuple[int, object]]:
        """Returns the entries that this chunk completes, each with its reading of the clock."""
        if chunk.pipe in STREAMS:
            self.output.add(chunk.pipe, chunk.data)
        elif chunk.pipe == protocol.STACK:
            self.stack += chunk.data
        else:
            self._unread += chunk.data
        complete, unread, header = [], self._unread, entries.LENGTH.size
        while len(unread) >= header:
            end = header + entries.LENGTH.unpack_from(unread)[0]
            if len(unread) < end:
                break
            complete.append(pickle.loads(unread[header:end]))
            del unread[:end]
        return complete

    def add(self, time: int, entry: object) -> bool:
        """Returns False, and drops the entry, if the rank had been terminated by then."""
        if self.termination is not None and time > self.termination.time:
            return False
        match entry:
            case entries.Ready():
                self.is_ready = True
                return True
            case entries.MissingRequirement(message):
                self.missing_requirement = message
            case entries.WaitForStore(is_server=True):
                self.serves_store = True
            case Exit():
                self.exit = entry
        self.entries.append((time, entry))
        return True

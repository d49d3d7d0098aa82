"""What one rank has reported, and the calls, waits and end that a trace makes of that."""

from __future__ import annotations

import functools
import math
import pickle
from dataclasses import dataclass
from typing import NamedTuple

from emulator.comm.protocol import Exit
from emulator.hosts.process.host import dumped_frames, error_of_exit_code
from emulator.model.source import CallSite, ErrorInfo
from emulator.model.trace.calls import Call, Group
from emulator.model.trace.injections import Injection
from emulator.model.trace.waits import RankEnd, RankWait, Status, WaitSubject
from emulator.runtime.output import STREAMS, Echo, Output
from hwmode import protocol
from hwmode.record import entries


class Termination(NamedTuple):
    """The coordinator ended the rank. Nothing that it does afterwards counts."""

    status: Status
    time: int
    injection: Injection | None = None
    is_overdue: bool = False


@dataclass(eq=False)
class BlockedSpan:
    """The time that the rank spent in one blocking call."""

    block: entries.BlockingCall
    since: int
    until: float = math.inf
    error: str | None = None
    subject: WaitSubject | None = None  # what it waited for, once the ranks' logs are matched

    @property
    def succeeded(self) -> bool:
        return self.until < math.inf and self.error is None


class RankLog:
    def __init__(self, rank: int, echo: Echo | None = None) -> None:
        self.rank, self.output = rank, Output(echo)
        self.entries: list[tuple[int, object]] = []
        self.spans: list[BlockedSpan] = []
        self.stack = b""  # as faulthandler dumped it
        self.exit: Exit | None = None
        self.process_exit: protocol.RankExited | None = None
        self.termination: Termination | None = None
        self.missing_requirement: str | None = None
        self.is_ready = self.serves_store = False
        self._unread = bytearray()
        self._open_spans: list[BlockedSpan] = []
        # These are filled in after the run, when the ranks' logs are matched.
        self.groups: dict[int, Group] = {}  # by the rank's own numbers
        self.calls: dict[int, Call] = {}
        self.sources: dict[Call, int] = {}  # the senders of wildcard receives
        self.left_at: dict[Group, int] = {}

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
            case entries.CallReturned(error):
                span = self._open_spans.pop()
                span.until, span.error = time, error
            case Exit():
                self.exit = entry
        if isinstance(entry, entries.BlockingCall):
            self.spans.append(BlockedSpan(entry, time))
            self._open_spans.append(self.spans[-1])
        self.entries.append((time, entry))
        return True

    def read_calls(self) -> None:
        """Call it once `groups` is filled in."""
        for time, entry in self.entries:
            match entry:
                case entries.OpPosted(op, group_number, seq, signature, site, continues, marks):
                    group = self.groups[group_number]
                    position = group.members.index(self.rank)
                    call = Call(self.rank, group, position, seq, signature, site, time, continues)
                    self.calls[op], call.marks = call, marks
                case entries.OpRetracted(op):
                    del self.calls[op]
                case entries.OpEnded(op, error, source):
                    self.calls[op].ended, self.calls[op].error = time, error
                    if source is not None:
                        self.sources[self.calls[op]] = source
                case entries.GroupLeft(group_number):
                    self.left_at[self.groups[group_number]] = time
        for span in self.spans:
            if isinstance(span.block, entries.WaitForOp):
                span.subject = self.calls.get(span.block.op)

    def wait_at(self, time: int) -> RankWait | None:
        for span in reversed(self.spans):
            if span.subject is not None and span.since <= time <= span.until:
                return RankWait(self.rank, span.subject, span.block.site, span.since)
        # DDP waits in C++ and NCCL on the GPU, which shows only as an unfinished operation.
        for call in self.calls.values():
            if call.posted <= time and (call.ended is None or (call.error and call.ended >= time)):
                return RankWait(self.rank, call, call.site, call.posted)
        return None

    def last_site(self) -> CallSite:
        sites = (getattr(entry, "site", None) for _, entry in reversed(self.entries))
        return next(filter(None, sites), CallSite())

    @functools.cached_property
    def end(self) -> RankEnd:
        """Known only once the rank has stopped running. The analysis of failures may replace it."""
        termination, exited = self.termination, self.process_exit
        if self.exit is not None:
            error = self.exit.error
            time = next(time for time, entry in reversed(self.entries) if entry is self.exit)
            return RankEnd(Status.FAILED if error else Status.FINISHED, time, error)
        if termination is not None and termination.injection is not None:
            error = ErrorInfo("SIGKILL", "Killed", self.last_site().frames)
            fault = termination.injection.fault
            return RankEnd(Status.FAILED, termination.time, error, fault=fault)
        if termination is not None and (exited is None or exited.time > termination.time):
            return RankEnd(termination.status, termination.time)
        assert exited is not None
        frames = dumped_frames(self.stack) or self.last_site().frames
        error = error_of_exit_code(exited.code, frames)
        return RankEnd(Status.FAILED if error else Status.FINISHED, exited.time, error)

"""One rank's entries, turned into the calls, waits and end that a trace holds."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from emulator.hosts.process.host import dumped_frames, error_of_exit_code
from emulator.model.source import CallSite, ErrorInfo
from emulator.model.trace.calls import Call, Group
from emulator.model.trace.waits import RankEnd, RankWait, Status, WaitSubject
from hwmode.record import entries
from hwmode.record.log import RawLog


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


@dataclass(eq=False)
class RankLog:
    rank: int
    raw: RawLog
    spans: list[BlockedSpan] = field(default_factory=list)
    groups: dict[int, Group] = field(default_factory=dict)  # by the rank's own numbers
    calls: dict[int, Call] = field(default_factory=dict)
    sources: dict[Call, int] = field(default_factory=dict)  # the senders of wildcard receives
    left_at: dict[Group, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        open_spans = []
        for time, entry in self.raw.entries:
            if isinstance(entry, entries.BlockingCall):
                self.spans.append(BlockedSpan(entry, time))
                open_spans.append(self.spans[-1])
            elif isinstance(entry, entries.CallReturned):
                span = open_spans.pop()
                span.until, span.error = time, entry.error
        self.end = self._read_end()

    def read_calls(self) -> None:
        """Call it once `groups` is filled in."""
        for time, entry in self.raw.entries:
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
        sites = (getattr(entry, "site", None) for _, entry in reversed(self.raw.entries))
        return next(filter(None, sites), CallSite())

    def _read_end(self) -> RankEnd:
        raw, termination, exited = self.raw, self.raw.termination, self.raw.process_exit
        if raw.exit is not None:
            error = raw.exit.error
            time = next(time for time, entry in reversed(raw.entries) if entry is raw.exit)
            return RankEnd(Status.FAILED if error else Status.FINISHED, time, error)
        if termination is not None and termination.injection is not None:
            error = ErrorInfo("SIGKILL", "Killed", self.last_site().frames)
            return RankEnd(
                Status.FAILED, termination.time, error, fault=termination.injection.fault
            )
        if termination is not None and (exited is None or exited.time > termination.time):
            return RankEnd(termination.status, termination.time)
        assert exited is not None
        error = error_of_exit_code(exited.code, dumped_frames(raw.stack) or self.last_site().frames)
        return RankEnd(Status.FAILED if error else Status.FINISHED, exited.time, error)

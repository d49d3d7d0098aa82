"""One rank's entries, read into the trace's own terms."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from emulator.hosts.process.host import death_by, dumped_frames
from emulator.model.source import Error, Site
from emulator.model.trace.records import Call, End, Group, Status, Subject, Wait
from hwmode.record import entries
from hwmode.record.log import Log


@dataclass(eq=False)
class Stay:
    """A stretch that the rank spent in one blocking call."""

    block: entries.BlockingCall
    since: int
    until: float = math.inf
    error: str | None = None
    subject: Subject | None = None

    @property
    def succeeded(self) -> bool:
        return self.until < math.inf and self.error is None


@dataclass(eq=False)
class RankLog:
    rank: int
    log: Log
    stays: list[Stay] = field(default_factory=list)
    groups: dict[int, Group] = field(default_factory=dict)  # by the rank's own numbers
    calls: dict[int, Call] = field(default_factory=dict)
    sources: dict[Call, int] = field(default_factory=dict)
    left: dict[Group, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        open_stays = []
        for time, entry in self.log.entries:
            if isinstance(entry, entries.BlockingCall):
                self.stays.append(Stay(entry, time))
                open_stays.append(self.stays[-1])
            elif isinstance(entry, entries.CallReturned):
                stay = open_stays.pop()
                stay.until, stay.error = time, entry.error
        self.end = self._read_the_end()

    def read_calls(self) -> None:
        """Once the groups are known."""
        for time, entry in self.log.entries:
            match entry:
                case entries.OpPosted(op, number, seq, signature, site, continues, marks):
                    group = self.groups[number]
                    position = group.members.index(self.rank)
                    call = Call(self.rank, group, position, seq, signature, site, time, continues)
                    self.calls[op], call.marks = call, marks
                case entries.OpRetracted(op):
                    del self.calls[op]
                case entries.OpEnded(op, error, source):
                    self.calls[op].ended, self.calls[op].error = time, error
                    if source is not None:
                        self.sources[self.calls[op]] = source
                case entries.GroupLeft(number):
                    self.left[self.groups[number]] = time
        for stay in self.stays:
            if isinstance(stay.block, entries.WaitForOp):
                stay.subject = self.calls.get(stay.block.op)

    def wait_at(self, time: int) -> Wait | None:
        for stay in reversed(self.stays):
            if stay.subject is not None and stay.since <= time <= stay.until:
                return Wait(self.rank, stay.subject, stay.block.site, stay.since)
        # DDP waits in C++, and NCCL in the GPU. Only the operation that never succeeded shows it.
        for call in self.calls.values():
            if call.posted <= time and (call.ended is None or (call.error and call.ended >= time)):
                return Wait(self.rank, call, call.site, call.posted)
        return None

    def last_site(self) -> Site:
        sites = (getattr(entry, "site", None) for _, entry in reversed(self.log.entries))
        return next(filter(None, sites), Site())

    def _read_the_end(self) -> End:
        log, sentence = self.log, self.log.sentence
        if log.exit is not None:
            error = log.exit.error
            time = next(time for time, entry in reversed(log.entries) if entry is log.exit)
            return End(Status.FAILED if error else Status.FINISHED, time, error)
        if sentence is not None and sentence.injection is not None:
            error = Error("SIGKILL", "Killed", self.last_site().frames)
            return End(Status.FAILED, sentence.time, error, fault=sentence.injection.fault)
        if sentence is not None and (log.death is None or log.death.time > sentence.time):
            return End(sentence.status, sentence.time)
        assert log.death is not None
        error = death_by(log.death.code, dumped_frames(log.stack) or self.last_site().frames)
        return End(Status.FAILED if error else Status.FINISHED, log.death.time, error)

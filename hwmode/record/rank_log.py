"""What one rank has reported, and the calls, waits and end that a trace makes of that."""

from __future__ import annotations

import functools
import math
import pickle
import signal
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from emulator.comm.protocol import Exit
from emulator.hosts.process.host import error_of_exit_code
from emulator.hosts.process.stacks import dumped_frames
from emulator.model.operations import POINT_TO_POINT, OpKind
from emulator.model.source import CallSite, ErrorInfo
from emulator.model.trace.calls import Call, Group
from emulator.model.trace.injections import Injection
from emulator.model.trace.rendezvous import KeyWait
from emulator.model.trace.waits import NoProgress, RankEnd, RankWait, Status, WaitSubject
from emulator.runtime.output import STREAMS, Echo, Output
from hwmode import protocol
from hwmode.record import entries
from hwmode.record.entries import MAIN_THREAD


class Termination(NamedTuple):
    """The coordinator ended the rank. Nothing that it does afterwards counts."""

    status: Status
    time: int
    injection: Injection | None = None
    is_overdue: bool = False


@dataclass(eq=False)
class BlockedSpan:
    """The time that a thread spent in one blocking call."""

    block: entries.BlockingCall
    since: int
    thread: int
    until: float = math.inf
    error: str | None = None
    subject: WaitSubject | None = None  # what it waited for, once the ranks' logs are matched

    @property
    def succeeded(self) -> bool:
        return self.until < math.inf and self.error is None

    @property
    def is_prompt(self) -> bool:
        """Whether this is a store call that waited for no key, as a heartbeat's are."""
        block, wait = self.block, self.subject
        if not (isinstance(block, entries.WaitForKeys) and isinstance(wait, KeyWait)) or self.error:
            return False
        return not block.blocks or (self.succeeded and wait.set_at is None)


def _is_key(wait: RankWait) -> bool:
    return isinstance(wait.subject, KeyWait)


def _may_be_listening(wait: RankWait) -> bool:
    call = wait.subject
    return _is_key(wait) or (isinstance(call, Call) and call.signature.kind is OpKind.RECV)


class RankLog:
    def __init__(self, rank: int, echo: Echo | None = None) -> None:
        self.rank, self.output = rank, Output(echo)
        self.entries: list[tuple[int, object]] = []
        self.spans: list[BlockedSpan] = []
        self.stack = b""  # as faulthandler dumped it
        self.exit: Exit | None = None
        self.process_exit: protocol.RankExited | None = None
        self.termination: Termination | None = None
        self.preemption: Injection | None = None
        self.end_after_sigterm: RankEnd | None = None  # the launcher's
        self.missing_requirement: str | None = None
        self.is_ready = self.serves_store = False
        self._unread = bytearray()
        self._open_spans: defaultdict[int, list[BlockedSpan]] = defaultdict(list)  # by thread
        self._thread_of_op: dict[int, int] = {}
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
        thread, entry = entry if isinstance(entry, entries.OnThread) else (MAIN_THREAD, entry)
        match entry:
            case entries.Ready():
                self.is_ready = True
                return True
            case entries.MissingRequirement(message):
                self.missing_requirement = message
            case entries.WaitForStore(is_server=True):
                self.serves_store = True
            case entries.OpPosted(op):
                self._thread_of_op[op] = thread
            case entries.CallReturned(error):
                span = self._open_spans[thread].pop()
                span.until, span.error = time, error
            case Exit():
                self.exit = entry
        if isinstance(entry, entries.BlockingCall):
            self.spans.append(BlockedSpan(entry, time, thread))
            self._open_spans[thread].append(self.spans[-1])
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
                    self.calls[op], call.marks, call.training = call, marks, entry.training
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

    def wait_at(self, time: int, failing: Sequence[WaitSubject] = ()) -> RankWait | None:
        """Returns the one wait that stands for the rank's threads.

        That is the first of `failing` that a thread is in, or else the main thread's wait in
        torch.distributed, or else another thread's. A thread that waits for a key or a message may
        only be listening, so it counts only while the main thread waits for a thread.
        """
        blocked, unfinished = self._blocked_at(time), self._unfinished_at(time)
        main = blocked.pop(MAIN_THREAD, None) or unfinished.get(MAIN_THREAD)
        others = sorted(blocked.values(), key=lambda wait: (_may_be_listening(wait), _is_key(wait)))
        unawaited = [wait for at, wait in unfinished.items() if at not in (MAIN_THREAD, *blocked)]
        for subject in failing:
            for wait in (main, *others, *unawaited):
                if wait is not None and wait.subject is subject:
                    return wait
        if main is not None and self._holds_main_thread(main, time):
            return main
        if not self._waits_for_a_thread(time):
            others = [wait for wait in others if not _may_be_listening(wait)]
        return next(filter(None, (*others, main, *unawaited)), None)

    def _waits_for_a_thread(self, time: int) -> bool:
        spans = (span for span in self.spans if isinstance(span.block, entries.WaitForThread))
        return any(span.since <= time <= span.until for span in spans)

    def _holds_main_thread(self, wait: RankWait, time: int) -> bool:
        """A message that is under way holds up nothing until the program waits for it."""
        if isinstance(call := wait.subject, Call) and call.signature.kind in POINT_TO_POINT:
            return MAIN_THREAD in self._blocked_at(time)
        return wait.subject is not NoProgress.SLEEPING

    def _blocked_at(self, time: int) -> dict[int, RankWait]:
        """Returns each thread's innermost blocking call."""
        return {
            span.thread: RankWait(self.rank, span.subject, span.block.site, span.since)
            for span in self.spans
            if span.subject is not None and span.since <= time <= span.until
            if span.thread == MAIN_THREAD or not span.is_prompt
        }

    def _unfinished_at(self, time: int) -> dict[int, RankWait]:
        """DDP waits in C++ and NCCL on the GPU, which shows only as an unfinished operation."""
        first: dict[int, RankWait] = {}
        for op, call in self.calls.items():
            if call.posted <= time and (call.ended is None or (call.error and call.ended >= time)):
                wait = RankWait(self.rank, call, call.site, call.posted)
                first.setdefault(self._thread_of_op[op], wait)
        return first

    def is_main_thread_waiting(self, time: int) -> bool:
        """Whether it waits in torch.distributed or for a thread."""
        wait = self._blocked_at(time).get(MAIN_THREAD) or self._unfinished_at(time).get(MAIN_THREAD)
        if wait is not None:
            return wait.subject is not NoProgress.SLEEPING
        return self._waits_for_a_thread(time)

    def last_site(self, hit_by: Injection | None = None) -> CallSite:
        """Returns the call at which the fault fired, or else the main thread's last."""
        if hit_by is not None and hit_by.rank == self.rank:
            return hit_by.site
        sites = (getattr(entry, "site", None) for _, entry in reversed(self.entries))
        return next((site for site in sites if site and site.thread is None), CallSite())

    @functools.cached_property
    def end(self) -> RankEnd:
        """Known only once the rank has stopped running. The analysis of failures may replace it."""
        termination, exited = self.termination, self.process_exit
        if self.exit is not None:
            error = self.exit.error
            time = next(time for time, entry in reversed(self.entries) if entry is self.exit)
            return RankEnd(Status.FAILED if error else Status.FINISHED, time, error)
        if termination is not None and termination.injection is not None:
            error = ErrorInfo("SIGKILL", "Killed", self.last_site(termination.injection).frames)
            fault = termination.injection.fault
            return RankEnd(Status.FAILED, termination.time, error, fault=fault)
        if termination is not None and (exited is None or exited.time > termination.time):
            return RankEnd(termination.status, termination.time)
        assert exited is not None
        frames = dumped_frames(self.stack) or self.last_site().frames
        error = error_of_exit_code(exited.code, frames)
        if self.preemption is not None and -exited.code in (signal.SIGTERM, signal.SIGKILL):
            return RankEnd(Status.FAILED, exited.time, error, fault=self.preemption.fault)
        return RankEnd(Status.FAILED if error else Status.FINISHED, exited.time, error)

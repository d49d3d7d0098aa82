"""Working out which real errors followed from which.

A rank can write down an error only after the backend has closed its connections, so its peers may
get their word in first. A cause is therefore moved to just before its earliest effect.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from emulator.backends.gloo import rules as gloo
from emulator.model.operations import POINT_TO_POINT
from emulator.model.trace.records import (
    Call,
    Failure,
    Group,
    Stall,
    Status,
    Trace,
    Wait,
    WaitSnapshot,
)
from emulator.model.units import MILLISECOND
from hwmode.record.errors import ErrorCause, cause_of, find_abort, store_timeout_ms
from hwmode.record.matching import Meetings
from hwmode.record.rank_log import RankLog, Stay


@dataclass(eq=False)
class _Mishap:
    wait: Wait
    time: int
    message: str
    cause: ErrorCause | None  # None where the backend aborted the process
    store: str | None = None
    closed_by: int | None = None
    follows: _Mishap | None = None


@dataclass(frozen=True)
class _Closure:
    rank: int
    time: int
    timeout: _Mishap | None
    is_first_hand: bool  # the rank had not itself lost a peer


class Failures:
    """`slack` is how much later than it happened a real event may be written down."""

    def __init__(
        self, trace: Trace, stories: Sequence[RankLog], meetings: Meetings, slack: int
    ) -> None:
        self._trace, self._stories, self._meetings = trace, stories, meetings
        self._slack = slack
        self._mishaps = [sorted(self._read(story), key=lambda it: it.time) for story in stories]
        self._served = {
            (call.rank, call.group, call.seq)
            for call in trace.calls
            if call.ended is not None
            and not call.error
            and call.signature.kind not in POINT_TO_POINT
        }

    def _read(self, story: RankLog) -> Iterator[_Mishap]:
        aborted = self._read_the_abort(story)
        for call in story.calls.values():
            cause = cause_of(call.error)
            if call.error and call.ended is not None and (cause or call is aborted):
                wait = story.wait_at(call.ended)
                if wait is None or wait.subject is not call:
                    wait = Wait(story.rank, call, call.site, call.posted)
                yield _Mishap(wait, call.ended, call.error, cause)
        for stay in story.stays:
            is_own = not isinstance(stay.subject, Call) or stay.subject.error != stay.error
            if stay.subject and stay.error and is_own and (cause := cause_of(stay.error)):
                wait = Wait(story.rank, stay.subject, stay.block.site, stay.since)
                store = getattr(stay.block, "store", None)
                yield _Mishap(wait, self._gave_up_at(stay), stay.error, cause, store)

    def _gave_up_at(self, stay: Stay) -> int:
        """A store's client raises its timeout only once the frozen server has thawed."""
        waited = store_timeout_ms(stay.error or "")
        if waited is None or stay.subject not in self._trace.holdups:
            return int(stay.until)
        return int(min(stay.since + waited * MILLISECOND / self._trace.time_scale, stay.until))

    def _read_the_abort(self, story: RankLog) -> Call | None:
        """The call of which only stderr tells that it failed."""
        abort, end = find_abort(story.log.output.text("stderr")), story.end
        if abort is None:
            return None
        patience = round((abort.timeout_ms or 0) * MILLISECOND / self._trace.time_scale)
        calls = list(story.calls.values())
        if abort.timeout_ms is None:
            suspects = [call for call in calls if call.ended is None] or calls[-1:]
        else:
            # Aborting a communicator ends its kernels, which looks like success.
            suspects = [c for c in calls if (c.ended or end.time) - c.posted >= 0.99 * patience]
        for call in suspects[:1]:
            call.ended = min(call.posted + patience, end.time) if patience else end.time
            call.error = abort.message
            if end.error is not None and end.error.type == "SIGABRT":
                frames = end.error.frames or call.site.frames
                story.end = end._replace(
                    error=end.error._replace(message=call.error, frames=frames)
                )
            return call
        return None

    def record(self) -> None:
        everything = sorted((it for own in self._mishaps for it in own), key=lambda it: it.time)
        for mishap in everything:
            if mishap.cause in (ErrorCause.LOST_PEER, ErrorCause.OWN_CLOSURE):
                self._trace_back(mishap)
        failures: dict[_Mishap, Failure] = {}
        shared: WaitSnapshot | None = None
        for mishap in sorted(everything, key=lambda it: it.time):
            if mishap.cause is not ErrorCause.TIMEOUT:
                impasse = self._impasse(mishap.time)
            elif shared and self._times_out_with(shared, mishap):
                impasse = shared
            else:
                impasse = shared = self._impasse(mishap.time)
            follows = failures.get(mishap.follows) if mishap.follows else None
            failures[mishap] = Failure(
                mishap.wait, impasse, mishap.message, mishap.closed_by, follows
            )
        self._trace.failures = sorted(failures.values(), key=lambda failure: failure.impasse.time)
        self._give_up_on_the_stuck()

    def _times_out_with(self, impasse: WaitSnapshot, mishap: _Mishap) -> bool:
        wait = impasse.waits.get(mishap.wait.rank)
        is_same = wait is not None and wait.subject is mishap.wait.subject
        return is_same and mishap.time - impasse.time < self._slack

    def _impasse(self, time: int) -> WaitSnapshot:
        alive = [story for story in self._stories if story.end.time >= time]
        return WaitSnapshot(time, {s.rank: wait for s in alive if (wait := s.wait_at(time))})

    def _give_up_on_the_stuck(self) -> None:
        stuck = {s.rank: s.end for s in self._stories if s.end.status is Status.STUCK}
        if stuck:
            waits = {rank: end.wait for rank, end in stuck.items() if end.wait}
            impasse = WaitSnapshot(max(end.time for end in stuck.values()), waits)
            self._trace.failures += [Failure(wait, impasse, None) for wait in waits.values()]

    def _trace_back(self, mishap: _Mishap) -> None:
        call = mishap.wait.subject
        if not isinstance(call, Call):
            assert not isinstance(call, Stall)
            host = self._meetings.hosts.get(mishap.store or "")
            if host not in (None, mishap.wait.rank) and "connectFullMesh" not in mishap.message:
                mishap.closed_by = host
            closure = (
                None if host is None else _Closure(host, self._stories[host].end.time, None, True)
            )
        elif (own := self._timeout_in(call.rank, call.group)) and own.time <= mishap.time:
            mishap.follows, closure = own, None
        elif closure := self._closure_behind(call, mishap.time):
            mishap.closed_by, mishap.follows = closure.rank, closure.timeout
        if closure is not None and mishap.time <= closure.time <= mishap.time + self._slack:
            if closure.timeout is not None:
                closure.timeout.time = min(closure.timeout.time, mishap.time - 1)
            elif (story := self._stories[closure.rank]).log.exit is None:
                story.end = story.end._replace(time=min(story.end.time, mishap.time - 1))

    def _timeout_in(self, rank: int, group: Group) -> _Mishap | None:
        for mishap in self._mishaps[rank]:
            subject = mishap.wait.subject
            is_ruin = isinstance(subject, Call) and subject.error and subject.group is group
            if is_ruin and mishap.cause is ErrorCause.TIMEOUT:
                return mishap
        return None

    def _closure_of(self, rank: int, group: Group) -> _Closure:
        story, timeout = self._stories[rank], self._timeout_in(rank, group)
        gone = min(story.end.time, story.left.get(group, math.inf))
        if timeout is not None and timeout.time <= gone:
            return _Closure(rank, timeout.time, timeout, True)
        lost = [
            it for it in self._mishaps[rank] if it.cause is ErrorCause.LOST_PEER and it.time <= gone
        ]
        return _Closure(rank, int(gone), None, not lost)

    def _closure_behind(self, call: Call, time: int) -> _Closure | None:
        """The error names only a port, so this is the likeliest of the members that were gone."""
        members, signature = call.group.members, call.signature
        if signature.kind in POINT_TO_POINT:
            near = set(members) if call.peer is None else {call.peer}
        else:
            near = {members[at] for at in gloo.neighbours(signature, call.position, len(members))}
        closures = [
            closure
            for rank in set(members).intersection(range(len(self._stories))) - {call.rank}
            if (closure := self._closure_of(rank, call.group)).time
            <= time + self._slack * closure.is_first_hand
        ]

        def unlikeliness(it: _Closure) -> tuple[bool, bool, bool, int]:
            has_served = (it.rank, call.group, call.seq) in self._served
            return has_served, it.rank not in near, it.time > time, it.time

        return min(closures, key=unlikeliness, default=None)

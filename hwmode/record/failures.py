"""Working out which real errors followed from which.

A rank can log an error only after the backend has closed its connections, so its peers may log the
effects first. A cause is therefore moved to just before its earliest effect.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from emulator.backends.gloo import rules as gloo
from emulator.model.operations import POINT_TO_POINT
from emulator.model.trace.calls import Call, Group
from emulator.model.trace.rendezvous import GroupJoin, StaleKey
from emulator.model.trace.trace import Trace
from emulator.model.trace.waits import Failure, NoProgress, RankWait, Status, WaitSnapshot
from emulator.model.units import MILLISECOND
from hwmode.record.errors import ErrorCause, cause_of, find_abort, store_timeout_ms
from hwmode.record.rank_log import BlockedSpan, RankLog

_time = operator.attrgetter("time")


@dataclass(eq=False)
class _LoggedError:
    wait: RankWait
    time: int
    message: str
    cause: ErrorCause | None  # None where the backend aborted the process
    store: str | None = None
    closed_by: int | None = None
    follows: _LoggedError | None = None


@dataclass(frozen=True)
class _Disconnect:
    """A rank closed its connections in a group, by timing out, by leaving it, or by ending."""

    rank: int
    time: int
    timeout: _LoggedError | None
    is_primary: bool  # the rank had not itself lost a peer


class FailureAnalysis:
    """`slack` is how much later than a real event its entry may be written."""

    def __init__(
        self, trace: Trace, logs: Sequence[RankLog], store_hosts: Mapping[str, int], slack: int
    ) -> None:
        self._trace, self._logs, self._store_hosts, self._slack = trace, logs, store_hosts, slack
        self._errors = [sorted(self._read_errors(log), key=_time) for log in logs]  # by rank
        collectives = (call for call in trace.calls if call.signature.kind not in POINT_TO_POINT)
        completed = (call for call in collectives if call.ended is not None and not call.error)
        self._completed = {(call.rank, call.group, call.seq) for call in completed}

    def _read_errors(self, log: RankLog) -> Iterator[_LoggedError]:
        aborted = self._read_abort(log)
        for call in log.calls.values():
            cause = cause_of(call.error)
            if call.error and call.ended is not None and (cause or call is aborted):
                wait = log.wait_at(call.ended, failing=[call])
                if wait is None or wait.subject is not call:
                    wait = RankWait(log.rank, call, call.site, call.posted)
                yield _LoggedError(wait, call.ended, call.error, cause)
        for span in log.spans:
            is_new = not isinstance(span.subject, Call) or span.subject.error != span.error
            if span.subject and span.error and is_new and (cause := cause_of(span.error)):
                wait = RankWait(log.rank, span.subject, span.block.site, span.since)
                store = getattr(span.block, "store", None)
                yield _LoggedError(wait, self._gave_up_at(span), span.error, cause, store)

    def _gave_up_at(self, span: BlockedSpan) -> int:
        """A store's client raises its timeout only once the frozen server has resumed."""
        waited = store_timeout_ms(span.error or "")
        if waited is None or span.subject not in self._trace.blocked_by:
            return int(span.until)
        return int(min(span.since + waited * MILLISECOND / self._trace.time_scale, span.until))

    def _read_abort(self, log: RankLog) -> Call | None:
        """Marks and returns the call whose failure shows only on stderr, if there is one."""
        abort, end = find_abort(log.output.text("stderr")), log.end
        if abort is None:
            return None
        timeout = round((abort.timeout_ms or 0) * MILLISECOND / self._trace.time_scale)
        calls = list(log.calls.values())
        if abort.timeout_ms is None:
            unfinished = [call for call in calls if call.ended is None]
            suspects = unfinished or [call for call in calls if call.error][-1:] or calls[-1:]
        else:
            # Aborting a communicator ends its kernels, which looks like success.
            suspects = [c for c in calls if (c.ended or end.time) - c.posted >= 0.99 * timeout]
        if not suspects:
            return None
        call = suspects[0]
        call.ended = min(call.posted + timeout, end.time) if timeout else end.time
        call.error = abort.message
        if end.error is not None and end.error.type == "SIGABRT":
            frames = end.error.frames or call.site.frames
            log.end = end._replace(error=end.error._replace(message=call.error, frames=frames))
        return call

    def record(self) -> None:
        """Fills in the trace's failures."""
        errors = sorted((error for own in self._errors for error in own), key=_time)
        for error in errors:
            if error.cause in (ErrorCause.LOST_PEER, ErrorCause.OWN_CLOSURE):
                self._find_cause(error)
        failures: dict[_LoggedError, Failure] = {}
        shared: WaitSnapshot | None = None  # between the ranks that time out together
        for error in sorted(errors, key=_time):  # again, since causes have been moved
            if error.cause is not ErrorCause.TIMEOUT:
                snapshot = self._snapshot(error.time)
            elif shared and self._times_out_with(shared, error):
                snapshot = shared
            else:
                snapshot = shared = self._snapshot(error.time)
            follows = failures.get(error.follows) if error.follows else None
            failures[error] = Failure(error.wait, snapshot, error.message, error.closed_by, follows)
        self._trace.failures = sorted(failures.values(), key=lambda failure: failure.snapshot.time)
        self._record_stuck_ranks()

    def _times_out_with(self, snapshot: WaitSnapshot, error: _LoggedError) -> bool:
        wait = snapshot.waits.get(error.wait.rank)
        is_same = wait is not None and wait.subject is error.wait.subject
        return is_same and error.time - snapshot.time < self._slack

    def _snapshot(self, time: int) -> WaitSnapshot:
        waits = {}
        for log, errors in zip(self._logs, self._errors, strict=True):
            soon = (error for error in errors if time <= error.time <= time + self._slack)
            failing = [error.wait.subject for error in sorted(soon, key=_time)]
            if log.end.time >= time and (wait := log.wait_at(time, failing)):
                waits[log.rank] = wait
        return WaitSnapshot(time, waits)

    def _record_stuck_ranks(self) -> None:
        if stuck := {log.rank: log.end for log in self._logs if log.end.status is Status.STUCK}:
            waits = {rank: end.wait for rank, end in stuck.items() if end.wait}
            snapshot = WaitSnapshot(max(end.time for end in stuck.values()), waits)
            self._trace.failures += [Failure(wait, snapshot, None) for wait in waits.values()]

    def _find_cause(self, error: _LoggedError) -> None:
        """Finds who closed the connection, and moves that event to before the error."""
        call, cause = error.wait.subject, None
        if not isinstance(call, Call):
            assert not isinstance(call, NoProgress)
            if (host := self._store_hosts.get(error.store or "")) is not None:
                cause = _Disconnect(host, self._logs[host].end.time, None, True)
                if host != error.wait.rank and "connectFullMesh" not in error.message:
                    error.closed_by = host
        elif (own := self._timeout_in(call.rank, call.group)) and own.time <= error.time:
            error.follows = own
        elif cause := self._likeliest_disconnect(call, error.time):
            error.closed_by, error.follows = cause.rank, cause.timeout
        if cause is not None and error.time <= cause.time <= error.time + self._slack:
            if cause.timeout is not None:
                cause.timeout.time = min(cause.timeout.time, error.time - 1)
            elif (log := self._logs[cause.rank]).exit is None:
                log.end = log.end._replace(time=min(log.end.time, error.time - 1))

    def _timeout_in(self, rank: int, group: Group) -> _LoggedError | None:
        for error in self._errors[rank]:
            call = error.wait.subject
            broke_group = isinstance(call, Call) and call.error and call.group is group
            if broke_group and error.cause is ErrorCause.TIMEOUT:
                return error
        return None

    def _disconnect_of(self, rank: int, group: Group) -> _Disconnect:
        log, timeout = self._logs[rank], self._timeout_in(rank, group)
        gone = min(log.end.time, log.left_at.get(group, math.inf))
        if timeout is not None and timeout.time <= gone:
            return _Disconnect(rank, timeout.time, timeout, True)
        causes = (error.cause for error in self._errors[rank] if error.time <= gone)
        return _Disconnect(rank, int(gone), None, ErrorCause.LOST_PEER not in causes)

    def _likeliest_disconnect(self, call: Call, time: int) -> _Disconnect | None:
        """The error names only a port, so this guesses among the members that were gone."""
        members, signature = call.group.members, call.signature
        if signature.kind in POINT_TO_POINT:
            peers = set(members) if call.peer is None else {call.peer}
        else:
            peers = {members[at] for at in gloo.neighbours(signature, call.position, len(members))}
        others = set(members).intersection(range(len(self._logs))) - {call.rank}
        disconnects = (self._disconnect_of(rank, call.group) for rank in others)
        in_time = [d for d in disconnects if d.time <= time + (self._slack if d.is_primary else 0)]

        def unlikeliness(gone: _Disconnect) -> tuple[bool, bool, bool, int]:
            had_finished = (gone.rank, call.group, call.seq) in self._completed
            return had_finished, gone.rank not in peers, gone.time > time, gone.time

        return min(in_time, key=unlikeliness, default=None)


def note_stale_keys(trace: Trace, earlier_attempts: Sequence[GroupJoin]) -> None:
    """Marks a rank that read a peer's old address from the store.

    Gloo does not say which address it read, so this is inferred from a failure to connect under
    keys that an earlier group had used.
    """
    failed = [
        subject
        for failure in trace.failures
        if isinstance(subject := failure.wait.subject, GroupJoin)
        and "connectFullMesh" in (failure.message or "")
    ]
    for reader in failed:
        spec = reader.group_spec
        same_keys = [join for join in trace.group_joins if join.group_spec[:2] == spec[:2]]
        old = [join for join in earlier_attempts if join.group_spec.prefix == spec.prefix]
        old += [join for join in same_keys if _is_superseded(join, same_keys)]
        old = [join for join in old if join.rank != reader.rank]
        peers = [join for join in old if join.group_spec.declared == spec.declared]
        # Of the ranks that failed, only one that came before a peer can have read its old address.
        first_to_fail = min(set(failed).intersection(same_keys), key=lambda join: join.posted)
        if peers and reader is first_to_fail:
            arrivals = {join.rank: join.posted for join in same_keys if join not in old}
            writer = max(reversed(peers), key=lambda join: arrivals.get(join.rank, trace.duration))
            key = f"{spec.prefix}/cpu//0/{writer.group_spec.position}"
            reader.stale = StaleKey(key, writer, writer not in same_keys, did_harm=True)


def _is_superseded(earlier: GroupJoin, same_keys: Sequence[GroupJoin]) -> bool:
    return earlier.group is not None and any(
        join.posted > earlier.posted
        and join.group is not earlier.group
        and join.rank in earlier.group.members
        for join in same_keys
    )

"""UCC in the engine: it times its own operations out, and reports them in the order of posting."""

from __future__ import annotations

from collections import defaultdict, deque
from functools import partial

from emulator.backends.in_flight import MatchedCollective
from emulator.backends.nccl import rules as nccl
from emulator.backends.policy import RunServices
from emulator.backends.stores import ErrorReply
from emulator.backends.stream_policy import Arrivals, StreamMember, StreamOperation, StreamPolicy
from emulator.backends.ucc import arithmetic, errors
from emulator.backends.ucc.host_collectives import HostCollectives, HostTask, details_of
from emulator.model.backend_traits import BackendTraits
from emulator.model.chunks import Chunks
from emulator.model.operations import POINT_TO_POINT
from emulator.model.trace.calls import Call
from emulator.model.trace.waits import RankWait
from emulator.model.units import to_seconds

_SEND_SLOTS = 254  # in the queue that UCX has in shared memory


class UccPolicy(StreamPolicy):
    def __init__(self, traits: BackendTraits, run: RunServices) -> None:
        super().__init__(traits, run, _SEND_SLOTS)
        self._on_the_host = HostCollectives(self._is_eager)
        self._truncated: set[StreamOperation] = set()  # those that are to fail for it
        self._unreported: defaultdict[int, deque[StreamOperation]] = defaultdict(deque)  # by rank
        self._finished: dict[StreamOperation, str | None] = {}  # of those, with their errors

    def awaited_key(self, key: str, position: int, arrivals: Arrivals) -> str | None:
        """The first member reads a key of each of the others, and then they read its key."""
        came = {*arrivals.present, *arrivals.gave_up}
        lacking = next((other for other in arrivals.needed if other not in came), None)
        if lacking is None and 0 in arrivals.present:
            return None
        return f"group_id{lacking if position == 0 else 0}"

    def submit(self, operation: StreamOperation) -> None:
        self._unreported[operation.call.rank].append(operation)
        if operation.call.signature.kind not in POINT_TO_POINT:
            self._on_the_host.number(operation)
        super().submit(operation)

    def start(self, operation: StreamOperation) -> None:
        signature = operation.call.signature
        if signature.kind in POINT_TO_POINT and _is_on_the_host(operation) and not signature.nbytes:
            operation.call.started = self.scheduler.now
            self._transfer([operation])  # the library skips an empty message
        else:
            super().start(operation)

    def _received(self, send: StreamOperation, recv: StreamOperation) -> Chunks | None:
        if not _is_on_the_host(recv):
            return super()._received(send, recv)
        if send.call.signature.nbytes <= recv.call.signature.nbytes:
            return send.post.parts
        self._log_truncation(recv)
        return ()

    def _is_eager(self, operation: StreamOperation, nbytes: int) -> bool:
        is_pickled = operation.call.signature.pickled  # whose size may change from run to run
        return is_pickled or not nbytes or nbytes <= self._messages.buffer_size(operation)

    def _on_arrival(self, operation: StreamOperation, collective: MatchedCollective) -> None:
        """One member on the host takes the whole collective there."""
        is_here = _is_on_the_host(operation) and collective.size > 1
        if is_here and not collective.is_on_the_host:
            collective.is_on_the_host = True
            self._finish(list(self._on_the_host.start(list(collective.present.values()))))
        elif collective.is_on_the_host:
            self._finish(list(self._on_the_host.start([operation])))
        else:
            super()._on_arrival(operation, collective)

    def _finish(self, tasks: list[HostTask]) -> None:
        for task in tasks:
            operation = task.owner
            operation.result, operation.call.hops = task.result, task.history
            if task.was_truncated:
                self._log_truncation(operation)
            if task.has_failed:
                self._truncated.add(operation)
        if tasks:
            self._transfer(sorted((task.owner for task in tasks), key=_position))

    def _log_truncation(self, operation: StreamOperation) -> None:
        self.run.log(operation.member.rank, f"failure in recv completion {errors.TRUNCATED}")

    def _exchange(self, operations: list[StreamOperation]) -> None:
        super()._exchange(operations)
        for operation in operations:
            signature = operation.call.signature
            if signature.reduce_op == "AVG" and operation.result:
                factor = 1 / len(operations)
                operation.result = (arithmetic.scale(operation.result[0], signature.dtype, factor),)

    def _set_deadline(self, operation: StreamOperation, keeps_order: bool = False) -> None:
        if timeout := operation.post.timeout:
            time = max(operation.call.posted + timeout, self.scheduler.now)
            self.scheduler.set_deadline(operation, time, keeps_order)

    def _expire(self, operation: StreamOperation) -> None:
        call, rank, now = operation.call, operation.member.rank, self.scheduler.now
        retry = partial(self._expire, operation)
        if not operation.has_deadline or self.scheduler.defer_while_frozen(rank, retry):
            return
        seconds = to_seconds(operation.post.timeout)
        self.run.log(rank, f"timeout {seconds:g} sec. has expired on {call.signature.kind.value}")
        self.run.fail(operation.as_wait(), errors.TIMED_OUT)
        call.error, operation.transfer = errors.TIMED_OUT, None
        followers = operation.followers or ()
        expiring = [
            other for other in followers if 0 < other.post.timeout <= now - other.call.posted
        ]
        self.run.blame_same_fault(operation, expiring)
        self.complete(operation, errors.TIMED_OUT)

    def _gives_up(self, member: StreamMember) -> bool:
        return True

    def abort_error(self, member: StreamMember) -> str:
        return nccl.aborted(member.position)

    def complete(self, operation: StreamOperation, error: str | None = None) -> None:
        self._on_the_host.forget(operation)
        operation.call.hops = None
        if operation in self._truncated:
            self._truncated.remove(operation)
            self.run.fail(operation.as_wait(), error := errors.UNHANDLED)
        self._finished[operation] = error
        operation.cancel_deadline()
        self.run.release_followers(operation)
        unreported = self._unreported[operation.call.rank]
        while unreported and unreported[0] in self._finished:
            first = unreported.popleft()
            super().complete(first, self._finished.pop(first))

    def begin_wait(self, operation: StreamOperation, timeout: int | None) -> Call:
        if operation in self._finished:
            operation = self._unreported[operation.call.rank][0]
        return super().begin_wait(operation, timeout)

    def time_out_wait(self, operation: StreamOperation, wait: RankWait) -> ErrorReply:
        raise NotImplementedError("UCC ignores the timeout of a wait, so no rank passes one on")


def _is_on_the_host(operation: StreamOperation) -> bool:
    return details_of(operation).is_on_the_host


def _position(operation: StreamOperation) -> int:
    return operation.call.position


POLICY = UccPolicy

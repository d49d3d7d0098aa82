"""UCC in the engine: it times its own operations out, and reports them in the order of posting."""

from __future__ import annotations

from collections import defaultdict, deque
from functools import partial

from emulator.backends.nccl import rules as nccl
from emulator.backends.policy import RunServices
from emulator.backends.stores import ErrorReply
from emulator.backends.stream_policy import StreamMember, StreamOperation, StreamPolicy
from emulator.model.backend_traits import BackendTraits
from emulator.model.trace.calls import Call
from emulator.model.trace.waits import RankWait
from emulator.model.units import to_seconds

_TIMED_OUT = "Timeout expired"


class UccPolicy(StreamPolicy):
    def __init__(self, traits: BackendTraits, run: RunServices) -> None:
        super().__init__(traits, run, nccl.SEND_SLOTS)
        self._unreported: defaultdict[int, deque[StreamOperation]] = defaultdict(deque)  # by rank
        self._finished: dict[StreamOperation, str | None] = {}  # of those, with their errors

    def submit(self, operation: StreamOperation) -> None:
        self._unreported[operation.call.rank].append(operation)
        super().submit(operation)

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
        self.run.fail(operation.as_wait(), _TIMED_OUT)
        call.error, operation.transfer = _TIMED_OUT, None
        followers = operation.followers or ()
        expiring = [
            other for other in followers if 0 < other.post.timeout <= now - other.call.posted
        ]
        self.run.blame_same_fault(operation, expiring)
        self.complete(operation, _TIMED_OUT)

    def _gives_up(self, member: StreamMember) -> bool:
        return True

    def abort_error(self, member: StreamMember) -> str:
        return nccl.aborted(member.position)

    def complete(self, operation: StreamOperation, error: str | None = None) -> None:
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


POLICY = UccPolicy

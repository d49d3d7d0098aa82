"""An operation that is queued on a CUDA stream, and the handle of a call that makes some."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from emulator.backends.call_plans import BoundPlan, Plan, Transfer
from emulator.backends.call_policy import GroupStatus, StreamCallPolicy
from emulator.backends.nccl.rules import SEND_SLOTS
from emulator.client.blocking import Blocking
from emulator.client.client import Client
from emulator.client.handles import CallHandle, WhenOver
from emulator.client.invocation import Invocation
from emulator.client.pending_ops import GroupState, PendingOp
from emulator.comm.protocol import Await, Completion, Payload, Release
from emulator.model.operations import OpKind
from emulator.model.source import CallSite
from emulator.model.torch_errors import error_class


class StreamQueue(Protocol):
    """What the client needs of a CUDA stream."""

    pending: list[Any]  # the operations that it waits for
    # The ids of its latest operations, over or not. Had no send been buffered, they might still
    # hold it up, and the diagnosis checks for that.
    recent: tuple[int, ...]


class Devices(Protocol):
    """What the client needs of a rank's GPUs."""

    @property
    def count(self) -> int: ...

    def physical(self, index: int, /) -> int: ...

    def current_stream(self, index: int, /) -> StreamQueue: ...

    def new_stream(self, index: int, /) -> StreamQueue: ...


class StreamOpOwner(GroupStatus, Protocol):
    """The group of an operation."""

    client: Client
    devices: Devices

    @property
    def stream_policy(self) -> StreamCallPolicy: ...

    def note_completion(self, completion: Completion) -> None: ...

    def after_a_failed_wait(self) -> Blocking[None]: ...


def remember(stream: StreamQueue, ops: tuple[int, ...]) -> None:
    stream.recent = (stream.recent + ops)[-SEND_SLOTS:]


def synchronize(client: Client, stream: StreamQueue, site: CallSite) -> Blocking[None]:
    for op in list(stream.pending):
        yield from client.wait(op, site)


class StreamOp(PendingOp):
    """An operation on a stream. The watchdog may give it an error long before it ends."""

    timeout = 0
    number = 0  # the watchdog's, which the calls of a batch share
    is_timed = False
    ended: int | None = None
    gpu: int | None = None
    stream: StreamQueue | None = None  # the backend's own, on which it runs
    posted: int | None = None  # not until its batch ends
    after: Sequence[StreamOp] = ()  # the unfinished operations that it is queued behind
    read_payload: Callable[[], Payload] | None = None  # None without data
    ready_at = 0  # when the kernels ahead of it end, once it is released
    is_held: bool = False  # it was posted without its data, which kernels have yet to compute
    end: Any = None  # its `Point` among the kernels of a rank with data

    def __init__(
        self, owner: StreamOpOwner, group: GroupState, seq: int, transfer: Transfer
    ) -> None:
        super().__init__(owner.client, group, seq, transfer, owner.stream_policy.error_type)
        self._owner = owner
        self.site = CallSite()
        self.on_verdict: list[Callable[[], None]] = []  # called at its error, or else at its end
        self.on_end: list[Callable[[], None]] = []  # before its stream goes on; none may block

    @property
    def only_holds_up_streams(self) -> bool:
        return not (self.after_done or self.on_verdict or self.group.is_abandoned)

    def take_payload(self) -> Payload:
        read, self.read_payload = self.read_payload, None
        if read is None or self._ops is None:
            return None
        with self._ops.unobserved():
            return read()

    def release(self, start: int) -> None:
        self.is_held, self.ready_at = False, start
        self.client.tell(Release(self.id, start, None if self.done else self.take_payload()))

    def complete(self, completion: Completion) -> Blocking[None]:
        self._owner.note_completion(completion)
        if completion.is_interim:
            self.error = completion.error
        else:
            self.after, earlier_error = (), self.error
            try:
                yield from super().complete(completion)
            finally:
                self.ended = completion.time
                while self.on_end:
                    self.on_end.pop(0)()
                if self.end is not None:
                    self.end.reach(completion.time)
            self.error = earlier_error or self.error
            self._note_any_error()
            if self.stream is not None and not self.client.may_send:  # its order no longer matters
                self.stream.pending = [op for op in self.stream.pending if not op.done]
        while self.on_verdict:
            self.on_verdict.pop(0)()

    def skip(self) -> Blocking[None]:
        """Ends an operation that is never posted, and leaves its tensors as they are."""
        del self.client.in_flight[self.id]
        self._ops = self._receive = self._give_back = self.read_payload = None
        return self.complete(Completion(self.id))

    def wait_for_verdict(self, site: CallSite, timeout: int) -> Blocking[None]:
        """The timeout counts from when the operation was queued."""
        while not (self.done or self.error):
            yield from self.client.block_on(Await(self.id, site, timeout, self.posted or 0))


def time_on_the_gpu(ops: Sequence[StreamOp]) -> int | None:
    """Of one call or batch, including its wait for the peers. None until it has ended."""
    ends = [op.ended for op in ops if op.ended is not None]
    return max(ends) - max(ops[0].ready_at, ops[0].posted or 0) if len(ends) == len(ops) else None


class StreamHandle(CallHandle):
    ops: Sequence[StreamOp]
    # Orders the kernels of a rank with data. It is told whether the host has waited too.
    order_kernels: Callable[[CallSite, bool], None] | None = None
    has_a_fault = False  # which acts when the call ends, so the program must not get past it
    _has_ordered = False

    def __init__(
        self,
        group: StreamOpOwner,
        call: Invocation,
        plan: Plan,
        bound: BoundPlan | None,
        ops: Sequence[StreamOp],
    ) -> None:
        super().__init__(group.client, call, plan, bound, ops)
        self._group, self.gpu = group, ops[0].gpu

    @property
    def is_posted(self) -> bool:
        return self.ops[0].posted is not None

    @property
    def has_verdict(self) -> bool:
        """Whether the call has ended, or one of its operations has an error."""
        return self.is_over or any(op.error for op in self.ops)

    def when_over(self, action: WhenOver) -> None:
        super().when_over(action)
        self.has_a_fault = True

    def wait(self, timeout: int = 0) -> Blocking[None]:
        """Usually this only makes the current stream wait, and not the host."""
        if not self.is_posted:
            return
        group, site, own_timeout = self._group, self.site_of_a_wait(), self.ops[0].timeout
        policy = group.stream_policy
        limit = policy.host_wait_limit(group, self.kind, self.gpu, timeout, own_timeout)
        if not (has_work := self.is_async or group.settings.raises_in_blocking_calls):
            limit = None
        try:
            if limit is not None:
                for op in self.ops:
                    yield from op.wait_for_verdict(site, limit)
            if has_work:
                for op in self.ops:
                    op.raise_if_failed()
            if limit is None:
                yield from self.order_current_stream(site)
            elif self.order_kernels is not None:
                self.order_kernels(site, True)
        except error_class("DistBackendError"):
            yield from group.after_a_failed_wait()
            self.observe_errors()
            raise

    def order_current_stream(self, site: CallSite) -> Blocking[None]:
        """Makes later work on the current stream come after these operations."""
        if self.gpu is None or (self._has_ordered and not self.is_async):
            return
        self._has_ordered = True
        stream = self._group.devices.current_stream(self.gpu)
        if self.client.may_send:
            remember(stream, tuple(op.id for op in self.ops))
        covered = {earlier for op in self.ops for earlier in (op, *op.after)}
        stream.pending[:] = [op for op in stream.pending if not (op.done or op in covered)]
        stream.pending += self.ops
        for op in self.ops:
            op.is_awaited_at_exit = True
        if is_barrier := any(op.kind is OpKind.BARRIER for op in self.ops):
            yield from synchronize(self.client, stream, site)
        if self.order_kernels is not None:
            self.order_kernels(site, is_barrier)

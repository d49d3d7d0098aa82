"""Groups like NCCL's and UCC's, which queue each call behind what is on its stream."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from emulator.backends.call_plans import BoundPlan, Plan, Transfer
from emulator.backends.call_policy import StreamCallPolicy
from emulator.client.blocking import Blocking
from emulator.client.client import Client
from emulator.client.communicators import LazyGroup
from emulator.client.groups import GroupOptions, StreamTensorWatcher, TensorWatcher
from emulator.client.invocation import Invocation
from emulator.client.recorder import GroupRecorder
from emulator.client.stream_ops import (
    Devices,
    StreamHandle,
    StreamOp,
    StreamQueue,
    remember,
    synchronize,
)
from emulator.comm.protocol import EstimateTime, StreamLaunch
from emulator.model.calls import CallSpec
from emulator.model.operations import POINT_TO_POINT, OpKind
from emulator.model.recorder_entries import Entry


class _Accepted(NamedTuple):
    """A call that has passed its checks, and has yet to be posted."""

    call: Invocation
    plan: Plan
    bound: BoundPlan | None
    op: StreamOp
    watcher: Any  # a `StreamTensorWatcher`, in a rank with data


class StreamGroup(LazyGroup):
    __slots__ = (
        "_batch",
        "_estimated",
        "_extensions",
        "_streams",
        "is_timed",
        "launched_collectives",
        "launched_messages",
        "recorder",
    )

    blocking_calls_raise = False  # the host has left the call before the operation fails

    def __init__(
        self, client: Client, policy: StreamCallPolicy, options: GroupOptions, devices: Devices
    ) -> None:
        super().__init__(client, policy, options, devices)
        # The watchdog's numbers. A batch counts as one, and a call that fails to connect counts.
        self.launched_collectives = self.launched_messages = 0
        self._batch: list[_Accepted] | None = None
        self._estimated: list[StreamOp] | None = None  # the calls that are timed, and never run
        self._streams: dict[tuple[int, Hashable], StreamQueue] = {}  # the backend's own
        # More time for each call, until the first call that had it, if there is one yet, has ended.
        self._extensions: tuple[tuple[int, StreamOp | None], ...] = ()
        self.is_timed = False
        self.recorder: GroupRecorder | None = None

    def extend_timeout(self, extra: int) -> None:
        self._extensions += ((extra, None),)

    def _extra_time(self, op: StreamOp) -> int:
        active = [(extra, first or op) for extra, first in self._extensions]
        self._extensions = tuple((extra, first) for extra, first in active if not first.done)
        return sum(extra for extra, _ in self._extensions)

    def _gpu_of(self, call: CallSpec, gpu: int | None) -> int | None:
        policy = self.stream_policy
        if call.kind is not OpKind.BARRIER or not policy.binds_to_gpus:
            return gpu
        is_fixed = policy.binds_to_one_gpu and self.bound_gpu is not None
        return call.device_ids[0] if call.device_ids and not is_fixed else self.usual_gpu()

    def new_op(self, transfer: Transfer) -> StreamOp:
        seq = self.next_seq(transfer.signature.kind in POINT_TO_POINT)
        return StreamOp(self, self, seq, transfer)

    def issue(
        self, call: Invocation, gpu: int | None, watcher: TensorWatcher | None = None
    ) -> Blocking[StreamHandle]:
        spec, policy = call.spec, self.stream_policy
        plan, gpu = policy.plan(spec), self._gpu_of(spec, gpu)
        yield from self.check_usable(gpu)
        private_peer, runs_now = None, self._batch is None and self._estimated is None
        if runs_now:
            private_peer = spec.peer if policy.has_private_pairs(self) else None
            self._count(spec.is_message)
            yield from self.connect_for([spec], gpu, call, private_peer is not None)
        policy.check_launch(spec, self.position)
        key = policy.stream_key(spec, private_peer)
        if gpu is not None and call.is_repeat and spec.outputs and runs_now:
            yield from synchronize(self.client, self._own_stream(gpu, key), call.site)
        accepted = self._accept(call, plan, gpu, watcher)
        if self._estimated is not None:
            self._estimated.append(accepted.op)
            self.undo_seq(spec.is_message)
            yield from accepted.op.skip()
        if runs_now:
            self._launch([accepted], plan.op_type, key, is_private=private_peer is not None)
        elif self._batch is not None:
            self._batch.append(accepted)
        return StreamHandle(self, call, plan, accepted.bound, [accepted.op])

    def _count(self, are_messages: bool) -> None:
        if are_messages:
            self.launched_messages += 1
        else:
            self.launched_collectives += 1

    def _accept(
        self, call: Invocation, plan: Plan, gpu: int | None, watcher: TensorWatcher | None
    ) -> _Accepted:
        bound = self._bind(call, plan, watcher)
        op = self.new_op(plan.transfers[0])
        op.site, op.gpu = call.site, gpu
        op.timeout = self.policy.timeout_of(call.spec, self.timeout)
        if self._extensions:
            op.timeout += self._extra_time(op)
        if bound is not None and call.tensors is not None:
            op.deliver_to(call.tensors.ops, bound.transfers[0])
            op.read_payload = bound.transfers[0].read_payload
        return _Accepted(call, plan, bound, op, watcher)

    def _launch(
        self,
        batch: Sequence[_Accepted],
        op_type: str,
        key: Hashable,
        is_private: bool = False,
        is_batch: bool = False,
    ) -> None:
        """The calls start together, after the current stream and the backend's own stream."""
        ops, first = [accepted.op for accepted in batch], batch[0].call.spec
        unfinished: list[StreamOp] = []
        after: tuple[int, ...] = ()
        start: int | None = 0
        place = None
        if (gpu := ops[0].gpu) is not None:
            own, current = self._own_stream(gpu, key), self.devices.current_stream(gpu)
            unfinished = [op for op in dict.fromkeys(own.pending + current.pending) if not op.done]
            after = _ids_in(own, current)
            own.pending[:], own.recent = ops, ()
            for op in ops:
                op.stream = own
            watcher: StreamTensorWatcher | None = batch[0].watcher
            if watcher is not None:
                start, place = watcher.queue(
                    [(each.watcher, each.op) for each in batch], own, current
                )
        number = self.launched_messages if first.is_message else self.launched_collectives
        launch = self._describe(first, op_type, number, ops[0].timeout, after, is_private)
        launch = launch if place is None else launch._replace(start=start, place=place)
        entries = self._record([each.call.spec for each in batch], is_batch)
        for (call, _, _, op, _), own_entries in zip(batch, entries, strict=True):
            op.posted, op.after, op.is_held = self.client.now, unfinished, start is None
            op.ready_at, op.number, op.is_timed = start or 0, number, self.is_timed
            launch = launch._replace(entries=own_entries) if own_entries else launch
            payload = None if op.is_held else op.take_payload()
            self.post(op, call, op.timeout, payload, launch=launch)

    def _record(self, calls: Sequence[CallSpec], is_batch: bool) -> list[tuple[Entry, ...]]:
        if self.recorder is None:
            return [()] * len(calls)
        seqs = self.launched_collectives, self.launched_messages
        return self.recorder.record(calls, is_batch, seqs, self.timeout, self.is_timed)

    def own_streams(self) -> list[Any]:
        return list(self._streams.values())

    def stream_in_use(self, collective: CallSpec, gpu: int | None) -> Any:
        """Returns the backend's own stream that it would go on, or None if there is none yet."""
        key = self.stream_policy.stream_key(collective, None)
        return None if gpu is None else self._streams.get((gpu, key))

    def _own_stream(self, gpu: int, key: Hashable) -> StreamQueue:
        if (gpu, key) not in self._streams:
            self._streams[gpu, key] = self.devices.new_stream(gpu)
        return self._streams[gpu, key]

    def _describe(
        self,
        call: CallSpec,
        op_type: str,
        number: int,
        timeout: int,
        after: tuple[int, ...],
        is_private: bool,
    ) -> StreamLaunch:
        if self.settings.watchdog is None:
            return StreamLaunch(
                after, details=self.stream_policy.details(call, self.devices.count > 0)
            )
        label = self.stream_policy.label(call, op_type, number, timeout)
        communicator = 0
        if len(self.connections.gpus) > 1 and not is_private:
            gpu = self._gpu_of(call, call.share[0].gpu if call.share else None)
            communicator = self.connections.number_on(gpu)
        return StreamLaunch(after, number, label, is_private, communicator)

    def start_batch(self) -> None:
        self._batch = []

    def end_batch(self) -> Blocking[StreamHandle | None]:
        batch, self._batch = self._batch, None
        if not batch:
            return None
        to_run = [accepted for accepted in batch if not accepted.op.done]  # not just estimated
        batch = to_run or batch
        call, plan, bound, first, _ = batch[0]
        if specs := [accepted.call.spec for accepted in to_run]:
            self._count(all(spec.is_message for spec in specs))
            yield from self.connect_for(specs, first.gpu, call)
            self._launch(batch, "COALESCED", key=None, is_batch=True)
        plan = plan._replace(op_type="COALESCED")
        if len(batch) > 1:
            bound = bound and _merged([accepted.bound for accepted in batch if accepted.bound])
        handle = StreamHandle(self, call, plan, bound, [accepted.op for accepted in batch])
        handle.is_async = True
        return handle

    def start_estimate(self) -> None:
        self._estimated = []

    def end_estimate(self) -> Blocking[int]:
        """Returns how long the calls since `start_estimate` would have taken."""
        ops, self._estimated = self._estimated or [], None
        if ops:  # torch makes the communicator, and NCCL connects no transport
            yield from self.connect_whole_group(ops[0].gpu or 0)
        signatures = tuple(op.signature for op in ops)
        time: int = yield from self.client.request(EstimateTime(self.id, signatures))
        return time

    def _is_one_plain_post(self, call: Invocation, gpu: int | None) -> bool:
        spec, policy = call.spec, self.stream_policy
        if policy.host_wait_limit(self, spec.kind, gpu, 0, self.timeout) is not None:
            return False
        try:
            policy.check_launch(spec, self.position)
        except Exception:
            return False  # `issue` raises it, once the call has been counted
        return super()._is_one_plain_post(call, gpu)

    def _take_place_in_order(self, call: Invocation, gpu: int | None, op: int) -> Hashable:
        self.launched_collectives += 1
        if not self.client.may_send:  # then the order of finished operations cannot matter
            return self.launched_collectives, ()
        self.connections.note_collective(self._whole_group(gpu), call.spec)
        gpu = self.usual_gpu()
        own, current = self._own_stream(gpu, None), self.devices.current_stream(gpu)
        after = _ids_in(own, current)
        own.pending, own.recent, current.pending = [], (op,), []
        remember(current, (op,))
        return self.launched_collectives, after

    def _launch_of(self, call: Invocation, place: Any) -> StreamLaunch:
        (number, after), spec = place, call.spec
        op_type, timeout = (
            self.policy.plan(spec).op_type,
            self.policy.timeout_of(spec, self.timeout),
        )
        return self._describe(spec, op_type, number, timeout, after, is_private=False)


def _ids_in(own: StreamQueue, current: StreamQueue) -> tuple[int, ...]:
    """Returns the operations that a new one must come after."""
    pending = [op.id for op in own.pending + current.pending]
    return tuple(dict.fromkeys([*own.recent, *pending, *current.recent]))


def _merged(plans: Sequence[BoundPlan]) -> BoundPlan:
    return BoundPlan(
        transfers=[transfer for plan in plans for transfer in plan.transfers],
        reads=[tensor for plan in plans for tensor in plan.reads],
        writes=[tensor for plan in plans for tensor in plan.writes],
        result=[tensor for plan in plans for tensor in plan.result],
    )

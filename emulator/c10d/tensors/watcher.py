"""The client's `TensorWatcher`: a call among the other uses of its tensors."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from emulator.backends.call_plans import BoundPlan, CallTensors
from emulator.c10d.tensors.races import RaceWatcher
from emulator.client.invocation import Invocation
from emulator.client.stream_ops import StreamOp
from emulator.cuda.devices import Gpus
from emulator.cuda.kernels.deferring import as_a_kernel
from emulator.cuda.kernels.loans import borrow
from emulator.cuda.kernels.outlines import is_dense
from emulator.cuda.placement import device_of, tag_untagged
from emulator.cuda.queues import Point
from emulator.cuda.races import Launched
from emulator.cuda.streams import Stream
from emulator.cuda.uses import record_launch, record_uses
from emulator.model.operations import OpKind, Role
from emulator.model.trace.calls import QueuePlace
from emulator.model.trace.rank_events import MemoryAccess
from emulator.runtime.rank import Rank


class HostWatcher:
    """For a call that the host's own threads carry out. Torch functions are switched off."""

    def __init__(self, rank: Rank) -> None:
        self._rank = rank

    def check_for_races(self, call: Invocation, bound: BoundPlan) -> None:
        if (races := self._rank.part(RaceWatcher)).watches:
            races.check_call(call.spec.kind, bound.reads, bound.writes, call.site)


def _tensors_of(call: Invocation) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    """Returns those that the call reads, and those that it writes."""
    assert call.tensors is not None
    spec = call.spec
    only_sends = spec.operation.root is Role.DESTINATION and not spec.is_root
    return spec.inputs_among(call.tensors), () if only_sends else spec.outputs_among(call.tensors)


def _place(gpus: Gpus, call: Invocation) -> None:
    """Tags the tensors that C++ has made, so that the operators that use them next are queued."""
    assert call.tensors is not None
    specs = *call.spec.sources, *call.spec.targets
    if call.spec.kind is not OpKind.BARRIER:
        for tensor, spec in zip((*call.tensors.sources, *call.tensors.targets), specs, strict=True):
            tag_untagged(gpus, (tensor,), spec.gpu)


def copy_to_host(gpus: Gpus, call: Invocation, gpu: int) -> None:
    """A backend that works on the host first waits for the current stream of each tensor's GPU."""
    sides = [[(it, device_of(it)) for it in side] for side in _tensors_of(call)]
    for index in sorted({gpu, *(at for side in sides for _, at in side if at is not None)}):
        stream = gpus.current_stream(index)
        reads, writes = ([it for it, at in side if at == index] for side in sides)
        access = MemoryAccess(call.spec.kind.value, stream.name, call.site)
        record_uses(gpus, stream, access, reads, writes)
        stream.synchronize()


class StreamWatcher(HostWatcher):
    """For one call that goes on a stream."""

    def __init__(self, rank: Rank, call: Invocation, is_among_kernels: bool) -> None:
        """Only where operators are queued too do the streams order the uses of the tensors."""
        super().__init__(rank)
        self._gpus, self._original = rank.part(Gpus), call if is_among_kernels else None
        self.call = call
        self.originals: dict[int, Tensor] = {}  # by the ids of the tensors of `self.call`
        if is_among_kernels and call.tensors is not None:
            _place(self._gpus, call)
            self.call = dataclasses.replace(call, tensors=self._borrowed(call.tensors))

    def _borrowed(self, tensors: CallTensors) -> CallTensors:
        distinct = {id(it): it for it in (*tensors.sources, *tensors.targets)}
        with as_a_kernel():
            aliases = {key: borrow(it) if is_dense(it) else it for key, it in distinct.items()}
        self.originals = {id(aliases[key]): it for key, it in distinct.items()}
        sources, targets = ([aliases[id(it)] for it in each] for each in tensors[1:])
        return CallTensors(tensors.ops, sources, targets)

    def queue(
        self, batch: Sequence[tuple[Any, StreamOp]], own: Stream, current: Stream
    ) -> tuple[int | None, QueuePlace]:
        gpus, ops = self._gpus, [op for _, op in batch]
        own.queue.wait(current.mark())
        if gpus.connections.is_single:
            gpus.connections.take_turn(own, gpus)
        count = own.queue.count_a_launch()
        for watcher, _ in batch:
            watcher._record_uses(own, count, current)
        start = None if own.queue.backlog else own.queue.idle_from
        if start is None:
            own.launch(0, ops[0].site, functools.partial(_release, ops, own))
        for op in ops:
            op.end = Point(own.queue.clock.copy(), None, op=op)
            own.queue.wait(op.end)
        return start, own.queue.latest_place(includes_itself=False)

    def _record_uses(self, own: Stream, count: int, current: Stream) -> None:
        """torch keeps the tensors of a call that has a Work alive for as long as it runs."""
        if (call := self._original) is not None:
            has_work = not call.is_blocking
            access = MemoryAccess(call.spec.kind.value, current.name, call.site, has_work=has_work)
            stream = None if call.spec.is_async else current
            by = Launched(own.queue, count, access, stream, self._rank.now)
            record_launch(self._gpus, by, *_tensors_of(call))


def _release(ops: Sequence[StreamOp], stream: Stream) -> None:
    for op in ops:
        op.release(stream.queue.idle_from)

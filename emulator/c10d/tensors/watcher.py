"""The client's `TensorWatcher`: which of a group's operations in flight use which memory."""

from __future__ import annotations

import functools

from emulator.backends.call_plans import BoundPlan
from emulator.c10d.tensors.races import RaceWatcher
from emulator.c10d.tensors.spans import SpanIndex, share_memory
from emulator.client.invocation import Invocation
from emulator.client.stream_ops import StreamOp
from emulator.runtime.rank import Rank


class MemoryWatcher:
    """Its callers have switched torch functions off."""

    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self._readers, self._writers = SpanIndex[StreamOp](), SpanIndex[StreamOp]()

    def check_for_races(self, call: Invocation, bound: BoundPlan) -> None:
        if (races := self._rank.part(RaceWatcher)).watches:
            races.check_call(call.spec.kind, bound.reads, bound.writes, call.site)

    def add(self, op: StreamOp) -> None:
        for index, tensors in ((self._readers, op.reads), (self._writers, op.writes)):
            index.add(op, tensors)
            op.before_done.append(functools.partial(index.discard, op))

    def conflicts_with(self, call: Invocation) -> list[StreamOp]:
        assert call.tensors is not None
        outputs = call.spec.outputs_among(call.tensors)
        used = [*call.spec.inputs_among(call.tensors), *outputs]
        near = {op for tensor in used for op in self._writers.near(tensor)}
        near.update(op for tensor in outputs for op in self._readers.near(tensor))
        return [
            op
            for op in sorted(near, key=lambda op: op.id)
            if share_memory(used, op.writes) or share_memory(outputs, op.reads)
        ]

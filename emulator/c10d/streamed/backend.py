"""What NCCL and UCC share: connecting on first use, and queuing each call behind its stream."""

from __future__ import annotations

import functools
import types
from collections.abc import Hashable, Sequence
from datetime import timedelta
from typing import NamedTuple

import torch.distributed as dist

from emulator.backends.nccl import rules as nccl
from emulator.c10d import posting
from emulator.c10d.backends import Backend, Creation
from emulator.c10d.invocations import OBJECT_APIS, Invocation
from emulator.c10d.plans import Plan
from emulator.c10d.spans import Index
from emulator.c10d.streamed.backlog import Backlog, share_memory
from emulator.c10d.streamed.pending_ops import PendingStreamOp, StreamWork
from emulator.comm.protocol import Communicator, Connect, Post, RegisterGroup, StreamLaunch
from emulator.cuda.devices import Gpus
from emulator.cuda.streams import Stream
from emulator.cuda.tensors.placement import unobserved
from emulator.model.job import MOST_GPUS
from emulator.model.operations import POINT_TO_POINT
from emulator.model.source import Site
from emulator.model.units import from_seconds
from emulator.runtime.call_sites import capture_site

WHOLE_GROUP = Communicator("0")


class Queued(NamedTuple):
    """A call that has passed its checks."""

    call: Invocation
    plan: Plan
    flight: PendingStreamOp
    gpu: int | None


class StreamedBackend(Backend):
    raises_in_blocking_calls = True
    error_type: type[RuntimeError] = RuntimeError

    def __init__(
        self,
        store: dist.Store,
        rank: int,
        size: int,
        timeout: timedelta,
        watch: nccl.WatchdogSettings | None,
    ) -> None:
        super().__init__(store, rank, size)
        self.options = types.SimpleNamespace(backend=self.NAME, _timeout=timeout)
        self.connected: set[Communicator] = set()
        self._inputs, self._outputs = (
            Index[PendingStreamOp](),
            Index[PendingStreamOp](),
        )  # in flight
        self._streams: dict[tuple[int, Hashable], Stream] = {}
        made = self.owner.part(Creation)
        request = RegisterGroup(self.enrolment, capture_site(), self.NAME, watch, made.split)
        made.split = None
        self._joined(self.owner.ask(request), timeout)

    def timeout_of(self, call: Invocation) -> int:
        return self.group.timeout

    def connecting_timeout(self) -> int:
        return from_seconds(self.store.timeout.total_seconds())

    def limit_of(self, flight: PendingStreamOp, timeout: int) -> int:
        """How long a wait() with this timeout may block the host. 0 is without limit."""
        return 0

    def after_a_failed_wait(self) -> None:
        self.abort()

    def blocks_the_host(
        self, flights: Sequence[PendingStreamOp], gpu: int | None, limit: int
    ) -> bool:
        raise NotImplementedError

    def connect(
        self, lanes: Sequence[Communicator], gpu: int | None, site: Site, is_split: bool = False
    ) -> None:
        """A split connects through its parent, and not through the store."""
        if fresh := tuple(lane for lane in dict.fromkeys(lanes) if lane not in self.connected):
            rank, job, where = self.owner, self.owner.job, None
            if gpu is not None:
                node = job.place(rank.index)[0]
                where = node * MOST_GPUS + rank.part(Gpus).physical(gpu)
            asked = tuple(
                lane._replace(uses_the_store=False) if is_split else lane for lane in fresh
            )
            rank.ask(Connect(self.group.id, asked, where, site, self.connecting_timeout()))
            self.connected.update(fresh)

    def follow(self, call: Invocation, gpu: int | None, stream: Hashable) -> None:
        """A call may take what an earlier one on its stream is still producing."""
        own = None if gpu is None else self._streams.get((gpu, stream))
        if own is None or all(entry.done for entry in own.pending):
            return
        outputs = call.outputs
        used = [*call.inputs, *outputs]
        with unobserved():
            near = {flight for tensor in used for flight in self._outputs.near(tensor)}
            near.update(flight for tensor in outputs for flight in self._inputs.near(tensor))
        for flight in sorted((it for it in near if it.stream is own), key=lambda it: it.op):
            if share_memory(used, flight.outputs) or share_memory(outputs, flight.inputs):
                flight.wait(call.site)

    def prepare(self, call: Invocation, plan: Plan, gpu: int | None) -> Queued:
        posting.look_for_hazards(self.owner, plan, call.site)
        seq = self.group.next_seq(call.kind in POINT_TO_POINT)
        flight = PendingStreamOp(self.owner, self.group, seq, plan, call.site)
        flight.error_type, flight.timeout = self.error_type, self.timeout_of(call)
        return Queued(call, plan, flight, gpu)

    def launch(self, batch: Sequence[Queued], stream: Hashable, launch: StreamLaunch) -> None:
        """They start together, after the current stream and after this one of the backend's own."""
        rank, gpu = self.owner, batch[0].gpu
        flights, earlier, recent = [queued.flight for queued in batch], [], []
        if gpu is not None:
            gpus = rank.part(Gpus)
            if (gpu, stream) not in self._streams:
                self._streams[gpu, stream] = gpus.new_stream(gpu)
            own, current = self._streams[gpu, stream], gpus.current_stream(gpu)
            earlier = [
                it
                for it in dict.fromkeys([*own.pending, *current.pending])
                if isinstance(it, PendingStreamOp)
            ]
            recent = list(rank.part(Backlog).recent(current))
            own.pending[:] = flights
            for flight in flights:
                flight.stream = own
                self._index(flight)
        launch = launch._replace(after=tuple(dict.fromkeys([*(it.op for it in earlier), *recent])))
        for call, plan, flight, _ in batch:
            flight.posted, flight.after = rank.now, [it for it in earlier if not it.done]
            signature, payload = plan.transfers[0][:2]
            marks = rank.mark(signature, continues=False)
            about = signature, call.site, flight.timeout, payload
            rank.tell(
                Post(flight.op, self.group.id, flight.seq, *about, marks=marks, launch=launch)
            )

    def _index(self, flight: PendingStreamOp) -> None:
        with unobserved():
            for index, tensors in ((self._inputs, flight.inputs), (self._outputs, flight.outputs)):
                index.add(flight, tensors)
                flight.before_landing.append(functools.partial(index.discard, flight))

    def work_for(self, batch: Sequence[Queued], is_tagged: bool) -> StreamWork:
        """`is_tagged` is whether the tensors are on a virtual GPU, where every use shows."""
        (call, plan, _, gpu), flights = batch[0], [queued.flight for queued in batch]
        site = call.site
        # torch's own callers go on in C++, or under their own dispatch.
        may_go_on = is_tagged and site.via is None and site.api not in OBJECT_APIS
        if len(batch) > 1:
            results = [tensor for queued in batch for tensor in queued.plan.result or ()]
            inputs = [tensor for queued in batch for tensor in queued.plan.inputs]
            outputs = [tensor for queued in batch for tensor in queued.plan.outputs]
            plan = plan._replace(
                op_type="COALESCED", result=results, inputs=inputs, outputs=outputs
            )
        work = StreamWork(self, plan, flights, site, gpu, may_go_on)
        posting.hand_over(self.owner, work, plan, flights, call)
        if gpu is not None:
            flights[-1].watch = work.watch
        return work

    def in_flight(self) -> list[PendingStreamOp]:
        flights = self.owner.in_flight.values()
        return [it for it in flights if isinstance(it, PendingStreamOp) and it.group is self.group]

"""NCCL and UCC on shapes: connecting on first use, and queuing each call behind its stream."""

from __future__ import annotations

import sys
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from emulator.backends.nccl import rules as nccl
from emulator.comm.protocol import (
    Communicator,
    Connect,
    Post,
    RegisterGroup,
    StreamLaunch,
    Stride,
)
from emulator.model.operations import Kind
from emulator.model.source import Site
from emulator.model.trace.records import GroupSpec
from emulator.shapes.backend import Backend, WhenOver, Work
from emulator.shapes.calls import Invocation
from emulator.shapes.player import Flight, Play, Player, Raised

WHOLE_GROUP = Communicator("0")
Queued = tuple[Invocation, Flight, int]  # with its number in the group


class Gpu:
    """A rank's current stream, and how its groups are to connect."""

    __slots__ = ("keeps_order", "patience", "pending", "player", "recent")

    def __init__(self, player: Player, patience: int, keeps_order: bool) -> None:
        """The order of operations that are over matters only where sends may be buffered."""
        self.player, self.patience, self.keeps_order = player, patience, keeps_order
        self.pending: tuple[int, ...] = ()
        self.recent: tuple[int, ...] = ()  # over or not

    def order(self, flights: Sequence[Flight]) -> None:
        """The stream is to wait for these."""
        ops, in_flight = tuple(it.op for it in flights), self.player.in_flight
        self.recent = (self.recent + ops)[-nccl.SEND_SLOTS :]
        covered = {op for it in flights if not it.done for op in it.after}.union(ops)
        self.pending = (*(op for op in self.pending if op in in_flight and op not in covered), *ops)
        for flight in flights:
            flight.is_awaited_at_exit = True

    def drain(self, forgets: bool = True) -> Play[None]:
        player = self.player
        for op in self.pending:
            if flight := player.in_flight.get(op):
                yield from player.wait(flight, player.site)
        self.pending = () if forgets else self.pending


@dataclass(eq=False)
class StreamWork:
    backend: Streamed
    call: Invocation
    flights: list[Flight]
    is_async: bool

    def wait(self, timeout: int = 0) -> Play[None]:
        backend, player = self.backend, self.backend.player
        if self.flights[0].posted is None:  # its batch has yet to end
            return
        try:
            limit = backend.limit_of(self.call, timeout)
            for flight in () if limit is None else self.flights:
                yield from player.wait_for_a_verdict(flight, limit or 0)
            for flight in self.flights if self.is_async or backend.raises_when_blocking else ():
                if error := player.heed(flight):
                    raise error
            if limit is None:
                backend.gpu.order(self.flights)
                if self.call.kind is Kind.BARRIER:
                    yield from backend.gpu.drain(forgets=False)
        except Raised as error:
            if error.type == "DistBackendError":
                yield from backend.after_a_failed_wait()
                for flight in self.flights:
                    player.heed(flight)
            raise

    def when_over(self, action: WhenOver) -> None:
        self.flights[0].on_landing.append(lambda ending: action(ending.error is None))

    def let_go(self) -> None:
        """Nothing withdraws an operation from a stream."""


class Streamed(Backend):
    __slots__ = ("_connected", "_streams", "gpu", "watch")
    name: str

    def __init__(
        self,
        gpu: Gpu,
        watch: nccl.WatchdogSettings | None,
        enrolment: GroupSpec,
        description: str,
        members: tuple[int, ...],
        timeout: int,
    ) -> None:
        super().__init__(gpu.player, enrolment, description, members, timeout)
        self.gpu, self.watch = gpu, watch
        self._connected: tuple[Communicator, ...] = ()
        self._streams: dict[Hashable, tuple[int, ...]] = {}  # the last on each of its own

    @property
    def raises_when_blocking(self) -> bool:
        return self.watch is None or self.watch.blocking_wait

    def limit_of(self, call: Invocation, timeout: int) -> int | None:
        """How long a wait blocks the host: 0 is without limit, and None is not at all."""
        raise NotImplementedError

    def abort(self) -> Play[None]:
        yield from ()

    def after_a_failed_wait(self) -> Play[None]:
        return self.abort()

    def connecting_timeout(self) -> int:
        return self.gpu.patience

    def join(self, split: tuple[int, int] | None = None) -> Play[None]:
        request = RegisterGroup(self.enrolment, self.player.site, self.name, self.watch, split)
        self.id = yield from self.player.ask(request)

    def connect(self, lanes: Sequence[Communicator], site: Site, gpu: int | None) -> Play[None]:
        if fresh := tuple(lane for lane in dict.fromkeys(lanes) if lane not in self._connected):
            yield from self.player.ask(
                Connect(self.id, fresh, gpu, site, self.connecting_timeout())
            )
            self._connected += fresh

    def follow(self, call: Invocation, again: Work | None) -> Play[None]:
        """A call waits for an earlier one that is still writing its tensors."""
        if isinstance(again, StreamWork) and call.outputs and again.flights[0].posted is not None:
            yield from self.player.wait(again.flights[0], call.site)

    def _queue(self, stream: Hashable, ops: tuple[int, ...]) -> tuple[int, ...]:
        """What they must come after."""
        earlier, self._streams[stream] = self._streams.get(stream, ()), ops
        return tuple(dict.fromkeys(earlier + self.gpu.pending))

    def launch(self, batch: Sequence[Queued], stream: Hashable, launch: StreamLaunch) -> None:
        earlier = self._queue(stream, tuple(flight.op for _, flight, _ in batch))
        self.post(batch, launch._replace(after=tuple(dict.fromkeys(earlier + self.gpu.recent))))
        for _, flight, _ in batch:
            flight.after = earlier

    def post(self, batch: Sequence[Queued], launch: StreamLaunch) -> None:
        for call, flight, seq in batch:
            flight.posted, about = self.player.now, (call.signature, call.site, self.timeout)
            self.player.tell(Post(flight.op, self.id, seq, *about, launch=launch))

    def set_key(self, *differences: object) -> None:
        """As a string that members share, which is hashed once and not at every stride."""
        self.key = sys.intern(repr((self.id, self.timeout, *differences)))

    def stride_with(self, call: Invocation, number: int) -> Stride:
        """`number` is the watchdog's for it."""
        if not self.gpu.keeps_order and (known := self.stride_again(call.strides)):
            return known
        player, gpu, op = self.player, self.gpu, self.player.ops
        player.ops += 1
        self.collectives += 1
        after: tuple[int, ...] = ()
        if gpu.keeps_order:
            after = tuple(dict.fromkeys(self._queue(None, (op,)) + gpu.recent))
            gpu.pending, gpu.recent = (), (*gpu.recent, op)[-nccl.SEND_SLOTS :]
        launch = StreamLaunch(after, number, self.label(call, call.form.op_type, number))
        about = self.id, self.collectives, call.signature, call.site, self.timeout
        stride = Stride(call.site, Post(op, *about, launch=launch), 0, gpu.keeps_order)
        if not gpu.keeps_order:
            call.strides[self.key] = op, self.collectives, stride
        return stride

    def take_back(self, post: Post) -> Flight:
        """The engine has taken the long way with a stride, which is now in flight."""
        self.watch_over(flight := self.track(post.op, post.seq, post.signature.kind))
        return flight

    def watch_over(self, flight: Flight) -> None:
        """For a backend that learns from how its operations end."""

    def label(self, call: Invocation, op_type: str, number: int) -> str:
        return ""


class Ucc(Streamed):
    __slots__ = ()
    name = "ucc"

    def limit_of(self, call: Invocation, timeout: int) -> int | None:
        return 0 if call.kind is Kind.BARRIER else None

    def issue(self, call: Invocation, again: Work | None = None) -> Play[Work | None]:
        yield from self.connect([WHOLE_GROUP], call.site, None)
        yield from self.follow(call, again)
        flight, seq = self.new_flight(call.kind)
        if call.kind is Kind.BARRIER:  # it runs on the CPU
            self.post([(call, flight, seq)], StreamLaunch(()))
        else:
            self.launch(
                [(call, flight, seq)], call.kind if call.is_message else None, StreamLaunch(())
            )
        return StreamWork(self, call, [flight], not call.is_blocking or call.is_message)

    def warm_up(self, call: Invocation) -> Play[None]:
        if self.key is None and call.kind is not Kind.BARRIER:
            yield from self.connect([WHOLE_GROUP], call.site, None)
            self.set_key()

    def stride(self, call: Invocation) -> Stride | None:
        return None if call.kind is Kind.BARRIER else self.stride_with(call, 0)

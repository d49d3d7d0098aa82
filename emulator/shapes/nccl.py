"""NCCL on shapes."""

from __future__ import annotations

from collections.abc import Sequence

from emulator.backends.nccl import rules as nccl
from emulator.comm.protocol import CloseGroup, Communicator, Completion, StreamLaunch, Stride
from emulator.model.job import MOST_GPUS
from emulator.model.operations import Kind
from emulator.shapes.backend import Work
from emulator.shapes.calls import Invocation
from emulator.shapes.player import Flight, Play, Raised
from emulator.shapes.streamed import WHOLE_GROUP, Queued, Streamed, StreamWork


class Nccl(Streamed):
    __slots__ = ("_batch", "_extra", "_is_aborted", "_messages")
    name = "nccl"
    error_type = "DistBackendError"

    def join(self, split: tuple[int, int] | None = None) -> Play[None]:
        self._batch: list[Queued] | None = None
        # torch counts a batch as one, and also counts a call that then fails to connect.
        self._messages = self._extra = 0
        self._is_aborted = False
        return super().join(split)

    def limit_of(self, call: Invocation, timeout: int) -> int | None:
        return timeout or self.timeout * self.raises_when_blocking or None

    def issue(self, call: Invocation, again: Work | None = None) -> Play[Work | None]:
        yield from self._check_the_communicator()
        if self._batch is None:
            self._messages += call.is_message
            yield from self._connect_for(call)
        yield from self.follow(call, again)
        flight, seq = self.new_flight(call.kind)
        self.watch_over(flight)
        if self._batch is None:
            self._launch([(call, flight, seq)], call.form.op_type, self._private_peer(call))
        else:
            self._batch.append((call, flight, seq))
        return StreamWork(self, call, [flight], not call.is_blocking or call.is_message)

    def _check_the_communicator(self) -> Play[None]:
        if self._is_aborted:
            raise Raised(self.error_type, nccl.aborted(self.enrolment.position))
        yield from ()

    def _private_peer(self, call: Invocation) -> int | None:
        return call.peer

    def _connect_for(self, call: Invocation) -> Play[None]:
        lane = self._lane(call, is_private=self._private_peer(call) is not None)
        try:
            yield from self.connect([lane], call.site, self._where(call))
        except Raised:
            self._extra += not call.is_message
            raise

    def warm_up(self, call: Invocation) -> Play[None]:
        if self.key is None and not (self._is_aborted or self.raises_when_blocking):
            yield from self._connect_for(call)
            self.set_key(self._extra, self.enrolment.position == 0)

    def stride(self, call: Invocation) -> Stride | None:
        number = self.collectives + self._extra + 1
        return None if self.key is None else self.stride_with(call, number)

    def watch_over(self, flight: Flight) -> None:
        flight.on_landing.append(self._note_an_abort)

    def _note_an_abort(self, ending: Completion) -> Play[None]:
        if ending.error is not None and ending.error == nccl.aborted(self.enrolment.position):
            self._is_aborted, self.key = True, None
        yield from ()

    def _where(self, call: Invocation) -> int:
        """A barrier that comes first names no GPU, and torch guesses one."""
        job, index = self.player.job, self.player.index
        node, local = job.place(index)
        is_guess = call.kind is Kind.BARRIER and not self._connected
        return node * MOST_GPUS + (index if is_guess else local) % job.gpus

    def _lane(self, call: Invocation, is_private: bool) -> Communicator:
        if call.peer is None:
            return WHOLE_GROUP
        low, high = sorted((self.enrolment.position, call.peer))
        return Communicator(f"{'' if is_private else '0/'}{low}:{high}", (low, high), is_private)

    def label(self, call: Invocation, op_type: str, number: int) -> str:
        sides = call.inputs or call.outputs, call.outputs or call.inputs
        given, wanted = (side.numel if side else 1 for side in sides)
        return nccl.work_label(number, op_type, given, wanted, self.timeout)

    def _launch(self, batch: Sequence[Queued], op_type: str, private_peer: int | None) -> None:
        call = batch[0][0]
        number = self._messages if call.is_message else self.collectives + self._extra
        label = self.label(call, op_type, number)
        self.launch(batch, private_peer, StreamLaunch((), number, label, private_peer is not None))

    def start_a_batch(self) -> None:
        self._batch = []

    def end_the_batch(self, works: list[Work]) -> Play[list[Work]]:
        batch, self._batch = self._batch, None
        if not batch:
            return []
        calls, flights = [it[0] for it in batch], [it[1] for it in batch]
        self._messages += all(call.is_message for call in calls)
        for lanes in ([WHOLE_GROUP], [self._lane(call, is_private=False) for call in calls]):
            yield from self.connect(lanes, calls[0].site, self._where(calls[0]))
        self._launch(batch, "COALESCED", private_peer=None)
        return [StreamWork(self, calls[0], flights, is_async=True)]

    def abort(self) -> Play[None]:
        self._is_aborted, self.key = True, None
        flights, player = self.in_flight(), self.player
        player.tell(CloseGroup(self.id))
        for flight in flights:
            if flight.posted is not None:
                yield from player.wait(flight, player.site)
                player.heed(flight)

    def shut_down(self) -> Play[None]:
        for flight in self.in_flight():
            flight.is_awaited_at_exit = True
            yield from self.player.wait(flight, self.player.site)
        yield from self.abort()

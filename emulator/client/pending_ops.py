"""A rank's operations between their posting and their completion, and how a group numbers them."""

from __future__ import annotations

from collections.abc import Callable

from emulator.backends.call_plans import BoundTransfer, Receiver, TensorOps, Transfer
from emulator.client.blocking import Blocking
from emulator.client.client import Client
from emulator.comm.protocol import CloseGroup, Completion
from emulator.model.chunks import Chunks
from emulator.model.operations import POINT_TO_POINT
from emulator.model.source import CallSite
from emulator.model.torch_errors import error_class
from emulator.model.trace.rank_events import UnobservedError

Callback = Callable[[], Blocking[None] | None]  # it may block


class GroupState:
    """One rank's count of its calls on a group, emulated or real."""

    __slots__ = ("collectives", "id", "is_abandoned", "messages")

    def __init__(self, id: int) -> None:
        self.id = id
        self.collectives = self.messages = 0
        self.is_abandoned = False  # the program no longer holds the group

    def next_seq(self, is_message: bool) -> int:
        if is_message:
            self.messages += 1
            return self.messages
        self.collectives += 1
        return self.collectives

    def undo_seq(self, is_message: bool) -> None:
        if is_message:
            self.messages -= 1
        else:
            self.collectives -= 1


class PendingOp:
    done = False
    error: str | None = None
    source: int | None = None  # of a receive
    missing: tuple[int, ...] = ()  # the members that a failed monitored barrier lacked
    _ops: TensorOps | None = None  # None without data
    _receive: Receiver | None = None
    _give_back: Callable[[bool], None] | None = None

    def __init__(
        self, client: Client, group: GroupState, seq: int, transfer: Transfer, error_type: str
    ) -> None:
        self.client, self.group, self.seq, self.error_type = client, group, seq, error_type
        self.signature, self.kind = transfer.signature, transfer.signature.kind
        self.is_awaited_at_exit = self.kind not in POINT_TO_POINT
        self.before_done: list[Callable[[], None]] = []  # before the results are written
        self.after_done: list[Callback] = []
        self._error_on_arrival = transfer.error_on_arrival
        self.id = client.new_op(self)

    def deliver_to(self, ops: TensorOps, bound: BoundTransfer) -> None:
        """The payload is left out, so that it is freed once the engine is done with it."""
        self._ops, self._receive, self._give_back = ops, bound.receive, bound.give_back

    def complete(self, completion: Completion) -> Blocking[None]:
        self.error, self.source = completion.error, completion.source
        self.missing = completion.missing
        if self._ops is not None:
            with self._ops.unobserved():
                self._write_results(completion.payload)
            self._receive = self._give_back = None
        self.error = self.error or self._error_on_arrival
        self._note_any_error()
        self.done = True
        if self.group.is_abandoned:
            abandon(self.client, self.group)
        while self.after_done:
            yield from self.after_done.pop(0)() or ()

    def _write_results(self, payload: Chunks) -> None:
        while self.before_done:
            self.before_done.pop()()
        if self._give_back is not None:
            self._give_back(self.error is None)
        if self.error is None and self._receive is not None:
            try:
                self._receive(payload)
            except RuntimeError as error:
                self.error, self.error_type = str(error), type(error).__name__

    def _note_any_error(self) -> None:
        if self.error is not None and self.is_awaited_at_exit:
            self.client.unobserved[self.id] = UnobservedError.of(self.group.id, self.seq, self.kind)

    def observe_error(self) -> Exception | None:
        """Returns the error, which from here on the program knows of."""
        if self.error is None:
            return None
        self.client.unobserved.pop(self.id, None)
        return error_class(self.error_type)(self.error)

    def raise_if_failed(self) -> None:
        """No variable holds the error, since that cycle would keep a destroyed group connected."""
        if self.error is not None:
            self.observe_error()
            raise error_class(self.error_type)(self.error)


def pending_ops(client: Client) -> list[PendingOp]:
    return [op for op in client.in_flight.values() if isinstance(op, PendingOp)]


def abandon(client: Client, group: GroupState) -> None:
    """A group that nobody holds finishes its collectives, and then closes its connections."""
    group.is_abandoned = True
    if not any(op.group is group and op.is_awaited_at_exit for op in pending_ops(client)):
        client.tell(CloseGroup(group.id))


def finish_collectives(client: Client) -> Blocking[None]:
    """Waits for the collectives in flight, as a backend does before its process exits."""
    while awaited := [op for op in pending_ops(client) if op.is_awaited_at_exit]:
        for op in awaited:
            yield from client.wait(op, CallSite())
    while client.unobserved:
        client.tell(client.unobserved.popitem()[1])

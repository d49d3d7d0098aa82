"""What the backends that run on CUDA streams have in common.

A communicator's kth collective matches every member's kth, whatever they are. All members finish it
together, and none notices that a peer has died.
"""

from __future__ import annotations

import abc
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from emulator.backends.in_flight import LiveGroup, MatchedCollective, Member, Operation
from emulator.backends.ordered_delivery import OrderedExchange
from emulator.backends.policy import Policy, RunServices
from emulator.backends.stores import ErrorReply
from emulator.backends.stream_messages import MessageChannels
from emulator.kernel.tasks import Task
from emulator.model.backend_traits import BackendTraits
from emulator.model.chunks import Chunks
from emulator.model.operations import POINT_TO_POINT
from emulator.model.trace.calls import Call


class GroupStore(Protocol):
    is_gone: bool


class Arrivals(NamedTuple):
    """The positions of a communicator's members, while they connect."""

    needed: Sequence[int]
    present: Collection[int]
    gave_up: Collection[int]  # what they wrote is still in the store


@dataclass(eq=False, slots=True)
class StreamMember(Member):
    store: GroupStore | None = None
    settings: Any = None  # of its watchdog, in the backend's own form
    is_closed: bool = False  # destroyed, aborted, or its rank has ended
    has_timed_out: bool = False
    last_enqueued: int = -1  # the numbers that the watchdog's log shows
    last_completed: int = -1
    connecting: tuple[Task, ...] = ()  # its threads that wait for a transport, which an abort frees


StreamOperation = Operation[StreamMember]


class StreamPolicy(Policy[StreamMember]):
    shares_unique_id = False  # members connect by an id that the first one puts in the store

    def __init__(self, traits: BackendTraits, run: RunServices, send_slots: int) -> None:
        super().__init__(traits, run)
        choices = self.scheduler.choices
        self._messages = MessageChannels(
            traits, send_slots, choices, self._transfer, self._received
        )

    def add_member(
        self, rank: Task, group: LiveGroup, position: int, store: GroupStore | None, settings: Any
    ) -> StreamMember:
        return StreamMember(rank, group, position, self._expire, store, settings)

    def awaited_key(self, key: str, position: int, arrivals: Arrivals) -> str | None:
        """Returns the store's key that a connecting member lacks, or None if it is past the store.

        `key` is the communicator's.
        """
        return None if self.shares_unique_id and arrivals.needed[0] in arrivals.present else key

    def connect_error(self, member: StreamMember, key: str, store_error: ErrorReply) -> ErrorReply:
        """Returns what a member raises when the store fails it while it connects."""
        return store_error

    def check_gpus(self, gpus: Mapping[int, int | None]) -> ErrorReply | None:
        """Returns the error for every member if a communicator can't be made on these GPUs."""
        return None

    def stale_id_error(self) -> tuple[int, ErrorReply]:
        """With `shares_unique_id`: for how long a member dials an old id, and what it raises."""
        raise NotImplementedError

    @abc.abstractmethod
    def _set_deadline(self, operation: StreamOperation, keeps_order: bool = False) -> None:
        """The time counts from when the operation was posted, not from when it started."""

    @abc.abstractmethod
    def _expire(self, operation: StreamOperation) -> None: ...

    @abc.abstractmethod
    def _gives_up(self, member: StreamMember) -> bool:
        """Whether an operation that has timed out can no longer match a late peer's."""

    @abc.abstractmethod
    def abort_error(self, member: StreamMember) -> str: ...

    def submit(self, operation: StreamOperation) -> None:
        operation.member.last_enqueued = operation.post.launch.number
        self._set_deadline(operation)
        if operation.can_start:
            self.start(operation)

    def start(self, operation: StreamOperation) -> None:
        call, member = operation.call, operation.member
        if (call.error or not member.rank.alive) and self._has_given_up(call, member.group):
            return
        call.started = self.scheduler.now
        if call.signature.kind in POINT_TO_POINT:
            self._messages.offer(operation)
            return
        collective: MatchedCollective = self.run.join(operation, call.seq, MatchedCollective)
        collective.present[call.position] = operation
        self._on_arrival(operation, collective)

    def _received(self, send: StreamOperation, recv: StreamOperation) -> Chunks | None:
        """None means that neither ends. Sizes that differ are undefined, and taken to hang."""
        return send.post.parts if send.call.signature.nbytes == recv.call.signature.nbytes else None

    def _on_arrival(self, operation: StreamOperation, collective: MatchedCollective) -> None:
        present = collective.present
        if len(present) == collective.size and self.has_partners(operation):
            self._exchange([present[position] for position in range(collective.size)])

    def _exchange(self, operations: list[StreamOperation]) -> None:
        signatures = [operation.call.signature for operation in operations]
        exchange = OrderedExchange(self.traits, signatures)
        if not exchange.can_end():
            return
        if all(operation.post.payload is not None for operation in operations):
            results = exchange.results([operation.post.parts for operation in operations])
            for operation, result in zip(operations, results, strict=True):
                operation.result = result
        self._transfer(operations)

    def _transfer(self, operations: list[StreamOperation]) -> None:
        run = self.run
        run.transfer(run.slowest(operations), run.jitter(operations[0].call), operations)

    def has_partners(self, operation: StreamOperation) -> bool:
        if operation.collective is not None:
            calls = [
                other.call
                for other in operation.collective.present.values()
                if other.call.error is not None or not other.member.rank.alive
            ]
        else:
            partner = operation.call.partner
            calls = [operation.call, *([partner] if partner and not partner.was_buffered else [])]
        return not any(self._has_given_up(call, operation.member.group) for call in calls)

    def _has_given_up(self, call: Call, group: LiveGroup) -> bool:
        if call.ended is not None:
            return call.error is not None
        member = group.members[call.position]
        return (call.error is not None and self._gives_up(member)) or not member.rank.alive

    def on_interrupted(self, operation: StreamOperation) -> None:
        self._set_deadline(operation, keeps_order=True)

    def complete(self, operation: StreamOperation, error: str | None = None) -> None:
        member = operation.member
        if operation.call.ended is not None or not member.rank.alive:
            return
        if error is None:
            member.last_completed = operation.post.launch.number
        self.run.end(operation, error)
        if operation.collective is not None:
            self.run.leave_collective(operation)

    def begin_wait(self, operation: StreamOperation, timeout: int | None) -> Call:
        return operation.head().call if operation.behind else operation.call

    def close(self, member: StreamMember) -> None:
        member.is_closed = True
        self.abort_operations(member)

    def abort_operations(self, member: StreamMember) -> None:
        """Ends this member's operations with an error. No peer is told."""
        for operation in self.run.in_flight(member.rank):
            if operation.member is member:
                StreamPolicy.complete(self, operation, self.abort_error(member))
        connecting, member.connecting = member.connecting, ()
        for task in connecting:
            if task.alive:
                self.scheduler.wake(task)

    def on_exit(self, member: StreamMember, was_killed: bool) -> None:
        member.is_closed = True
        for operation in self.run.in_flight(member.rank):
            if operation.member is member:
                operation.cancel_deadline()

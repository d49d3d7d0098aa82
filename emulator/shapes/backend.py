"""What the backends on shapes share: one rank's side of a group, and the Work of a call."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

from emulator.comm.protocol import Stride
from emulator.model.operations import POINT_TO_POINT, Kind
from emulator.model.trace.records import GroupSpec, UnobservedError
from emulator.shapes.calls import Invocation, Strides
from emulator.shapes.player import Flight, Play, Player

# It is told whether the call succeeded, before the steps learn of that.
WhenOver = Callable[[bool], Play[None]]
_UNKNOWN = -1, -1, None


class Work(Protocol):
    def wait(self, timeout: int = 0) -> Play[None]: ...

    def when_over(self, action: WhenOver) -> None: ...

    def let_go(self) -> None:
        """The steps hold it no longer."""


class Backend:
    __slots__ = (
        *("collectives", "description", "enrolment", "id", "key"),
        *("members", "messages", "player", "timeout"),
    )
    error_type = "RuntimeError"

    def __init__(
        self,
        player: Player,
        enrolment: GroupSpec,
        description: str,
        members: tuple[int, ...],
        timeout: int,
    ) -> None:
        """`members` are numbered as torch numbers them."""
        self.player, self.enrolment, self.description = player, enrolment, description
        self.members, self.timeout = members, timeout
        self.id = -1
        self.key: object = None  # once it can stride; members with equal ones stride alike
        self.collectives = self.messages = 0

    def join(self) -> Play[None]:
        raise NotImplementedError

    def issue(self, call: Invocation, again: Work | None = None) -> Play[Work | None]:
        """None if it is over. `again` is the Work of an earlier call on the same tensors."""
        raise NotImplementedError

    def warm_up(self, call: Invocation) -> Play[None]:
        """Do for a blocking collective what must come before any stride."""
        yield from ()

    def stride_again(self, known: Strides) -> Stride | None:
        """Issue what another member has just issued, if this one is in step with it."""
        op, seq, stride = known.get(self.key, _UNKNOWN)
        if op != self.player.ops or seq != self.collectives + 1:
            return None
        self.player.ops, self.collectives = op + 1, seq
        return stride

    def stride(self, call: Invocation) -> Stride | None:
        """Issue a blocking collective with nothing else in flight, if there is a short way."""
        return None

    def start_a_batch(self) -> None:
        """Only NCCL has batches."""

    def end_the_batch(self, works: list[Work]) -> Play[list[Work]]:
        yield from ()
        return works

    def shut_down(self) -> Play[None]:
        yield from ()

    def abandon(self) -> None:
        """Nobody holds the group any more."""

    def new_flight(self, kind: Kind) -> tuple[Flight, int]:
        """With its number in the group."""
        player, is_message = self.player, kind in POINT_TO_POINT
        self.messages += is_message
        self.collectives += not is_message
        player.ops += 1
        seq = self.messages if is_message else self.collectives
        return self.track(player.ops - 1, seq, kind), seq

    def track(self, op: int, seq: int, kind: Kind) -> Flight:
        name = UnobservedError.of(self.id, seq, kind)
        flight = Flight(op, name, self.error_type, kind not in POINT_TO_POINT)
        self.player.in_flight[op] = flight
        return flight

    def in_flight(self) -> list[Flight]:
        return [it for it in self.player.in_flight.values() if it.name.group == self.id]

"""A rank's operations between their posting and their end."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch

from emulator.c10d import profiler
from emulator.c10d.borrowing import BorrowedTensor
from emulator.c10d.plans import GroupRank, Payload, Transfer
from emulator.comm.protocol import Await, CloseGroup, Completion
from emulator.model.operations import POINT_TO_POINT, Kind
from emulator.model.source import Site
from emulator.model.trace.records import Hazard, UnobservedError
from emulator.runtime.rank import Rank


@dataclass(eq=False)
class GroupState:
    id: int
    seat: GroupRank
    timeout: int
    backend: str = "gloo"
    collectives: int = 0
    messages: int = 0
    abandoned: bool = False  # the program has let go of it
    has_timed_out = False
    was_aborted = False

    def next_seq(self, is_point_to_point: bool) -> int:
        if is_point_to_point:
            self.messages += 1
            return self.messages
        self.collectives += 1
        return self.collectives

    def take_back(self, is_point_to_point: bool) -> None:
        self.messages -= is_point_to_point
        self.collectives -= not is_point_to_point


class PendingOp:
    is_awaited_at_exit = True
    done = False
    error: str | None = None
    error_type: type[RuntimeError] = RuntimeError
    source: int | None = None
    missing: tuple[int, ...] = ()
    _receive: Callable[[Payload], None] | None = None
    _loan: BorrowedTensor | None = None
    _end_event: Callable[[], None] | None = None

    def __init__(self, rank: Rank, group: GroupState, seq: int, transfer: Transfer) -> None:
        self.group = group
        self.seq = seq
        self.kind = transfer.signature.kind
        self.is_awaited_at_exit = self.kind not in POINT_TO_POINT
        self.before_landing: list[Callable[[], None]] = []
        self.after_landing: list[Callable[[], None]] = []
        self._rank = rank
        self._receive, self._loan = transfer.receive, transfer.loan
        self._end_event = profiler.begin_event(transfer, group.backend)
        self.op = rank.new_op(self)

    def wait(self, site: Site, timeout: int | None = None) -> None:
        rank = self._rank
        since = rank.now
        while not self.done:
            if not (rank.undelivered and rank.deliver()):
                rank.ask(Await(self.op, site, timeout, since))

    def heed(self) -> RuntimeError | None:
        """The error, which from here on the program knows of."""
        if self.error is None:
            return None
        self._rank.unheeded.pop(self.op, None)
        return self.error_type(self.error)

    def raise_if_failed(self) -> None:
        """The error is kept in no variable: that cycle would keep a destroyed group connected."""
        if self.error is not None:
            self.heed()
            raise self.error_type(self.error)

    def land(self, completion: Completion) -> None:
        self.error, self.source = completion.error, completion.source
        self.missing = completion.missing
        with torch._C.DisableTorchFunction():
            while self.before_landing:
                self.before_landing.pop()()
            if self._loan is not None:
                self._loan.take_back(holds_the_result=self.error is None)
            if self.error is None and self._receive is not None:
                try:
                    self._receive(completion.payload)
                except RuntimeError as error:
                    self.error, self.error_type = str(error), type(error)
        if self.error is not None and self.is_awaited_at_exit:
            self._rank.unheeded[self.op] = UnobservedError.of(self.group.id, self.seq, self.kind)
        self.done, self._receive, self._loan = True, None, None
        if self._end_event is not None:
            self._end_event()
        if self.group.abandoned:
            abandon(self._rank, self.group)
        while self.after_landing:
            self.after_landing.pop(0)()


def waited_twice(kind: Kind, began: Site, site: Site) -> Hazard:
    return Hazard(
        "waited-twice", f"wait[s] a second time for {kind.value}", site, (kind.value, began)
    )


def _collectives(rank: Rank) -> list[PendingOp]:
    flights = [flight for flight in rank.in_flight.values() if isinstance(flight, PendingOp)]
    return [flight for flight in flights if flight.is_awaited_at_exit]


def may_lend(rank: Rank) -> bool:
    """Not where a fault could undo the operation, or another's callback take the rank away.

    Nor where an exploration compares what the ranks receive, which it sees only in a copy.
    """
    is_busy = any(isinstance(flight, PendingOp) for flight in rank.in_flight.values())
    return not (rank.job.faults or rank.job.rank_hash_seeds or is_busy)


def abandon(rank: Rank, group: GroupState) -> None:
    """A group that nobody holds finishes its collectives, then closes its connections."""
    group.abandoned = True
    if not any(flight.group is group for flight in _collectives(rank)):
        rank.tell(CloseGroup(group.id))


def finish_collectives(rank: Rank) -> None:
    """As Gloo does before a process exits."""
    while flights := _collectives(rank):
        for flight in flights:
            flight.wait(Site())
    while rank.unheeded:
        rank.tell(rank.unheeded.popitem()[1])

"""The operations whose futures a rank has handed out, and polling for the end of any operation."""

from __future__ import annotations

from collections.abc import Iterator

from emulator.client.backoff import Backoff
from emulator.client.pending_ops import PendingOp
from emulator.model.units import MICROSECOND
from emulator.runtime.rank import Rank


class PendingFutures:
    """A future's callbacks run only while one of the rank's threads waits for the engine."""

    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self._ops: list[PendingOp] = []
        self._backoff = Backoff(rank, 10 * MICROSECOND, free_looks=100)

    def add(self, op: PendingOp) -> None:
        self._ops = [*self.unfinished(), op]

    def pop(self) -> PendingOp | None:
        return self._ops.pop(0) if self._ops else None

    def unfinished(self) -> Iterator[PendingOp]:
        return (op for op in self._ops if not op.done)

    def oldest(self) -> PendingOp | None:
        return next(self.unfinished(), None)

    def poll(self) -> None:
        """Lets a little time pass, for a program that asks whether an operation is over."""
        self._rank.nap(self._rank.now + self._backoff.next_cost())

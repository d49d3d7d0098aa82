"""How much virtual time a look costs, so that a loop of looks gets somewhere."""

from __future__ import annotations

from emulator.intercept.rank import Rank
from emulator.trace.units import SECOND


class Backoff:
    """After its free looks, each costs a hundredth of the time spent looking so far.

    A ten-minute wait then takes a few thousand looks, and ends at most 1% late.
    """

    def __init__(self, rank: Rank, step: int, free_looks: int) -> None:
        self._rank = rank
        self._step = step
        self._free_looks = free_looks
        self._activity = -1
        self._looks = self._spent = 0

    def next_cost(self) -> int:
        if self._activity != self._rank.activity:
            self._activity, self._looks, self._spent = self._rank.activity, 0, 0
        self._looks += 1
        cost = self._step
        if self._looks > self._free_looks:
            cost = min(max(cost, self._spent // 100), SECOND)
        self._spent += cost
        return cost

"""How much virtual time a poll costs, so that a loop of polls gets somewhere."""

from __future__ import annotations

from emulator.client.client import Client
from emulator.model.units import SECOND


class Backoff:
    """After the first `free_looks`, each poll costs a hundredth of the time spent polling so far.

    A ten-minute wait then takes a few thousand polls, and ends at most 1% late.
    """

    def __init__(self, client: Client, step: int, free_looks: int) -> None:
        self._client, self._step, self._free_looks = client, step, free_looks
        self._activity = -1
        self._polls = self._spent = 0

    def next_cost(self) -> int:
        if self._activity != self._client.activity:
            self._activity, self._polls, self._spent = self._client.activity, 0, 0
        self._polls += 1
        cost = self._step
        if self._polls > self._free_looks:
            cost = min(max(cost, self._spent // 100), SECOND)
        self._spent += cost
        return cost

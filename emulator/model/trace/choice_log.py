"""The decisions of a run."""

from __future__ import annotations

import itertools

MOST_DEPARTURES = 100_000


class ChoiceLog(list[int]):
    """Those made since the last `fold`. Option 0 is the plainest, and most picks are that."""

    def __init__(self) -> None:
        self._folded = 0
        self._departures: list[tuple[int, int]] = []

    def departures(self) -> list[tuple[int, int]]:
        """The first picks that were not 0, each after its index in the run."""
        own = itertools.compress(enumerate(self, self._folded), self)
        return [*self._departures, *itertools.islice(own, MOST_DEPARTURES - len(self._departures))]

    def fold(self) -> None:
        self._departures = self.departures()
        self._folded += len(self)
        self.clear()

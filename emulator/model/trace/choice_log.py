"""The choices that a run made among its possible schedules."""

from __future__ import annotations

import itertools

MOST_DEPARTURES = 100_000


class ChoiceLog(list[int]):
    """The options picked since the last `fold`. Most picks are 0, which is the default option."""

    def __init__(self) -> None:
        self._folded = 0
        self._departures: list[tuple[int, int]] = []

    def departures(self) -> list[tuple[int, int]]:
        """Returns the earliest picks that were not 0, as pairs of index in the run and pick."""
        recent = itertools.compress(enumerate(self, self._folded), self)
        room = MOST_DEPARTURES - len(self._departures)
        return [*self._departures, *itertools.islice(recent, room)]

    def fold(self) -> None:
        """Frees memory by keeping only the departures of the picks so far."""
        self._departures = self.departures()
        self._folded += len(self)
        self.clear()

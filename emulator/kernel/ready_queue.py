"""The line of ranks that are ready for a turn, by their numbers."""

from __future__ import annotations

import bisect
from typing import Generic, TypeVar

T = TypeVar("T")

_FEW = 16


class Line(Generic[T]):
    """Joining and leaving at the front take constant time, however long it is."""

    def __init__(self) -> None:
        self.arrivals: list[tuple[int, T]] = []  # each with minus its number
        self._last_first: list[tuple[int, T]] = []

    def __len__(self) -> int:
        return len(self._last_first) + len(self.arrivals)

    def last_first(self) -> list[tuple[int, T]]:
        """The line itself, for the caller to take from."""
        line, arrivals = self._last_first, self.arrivals
        if not arrivals:
            return line
        if len(arrivals) > _FEW:
            line += arrivals
            line.sort()
        else:
            for entry in arrivals:
                bisect.insort(line, entry)
        arrivals.clear()
        return line

    def numbers(self) -> list[int]:
        return [-entry[0] for entry in reversed(self.last_first())]

    def remove(self, number: int) -> None:
        line = self.last_first()
        at = bisect.bisect_left(line, (-number,))
        if at < len(line) and line[at][0] == -number:
            del line[at]

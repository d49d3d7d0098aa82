"""The memory in use on one GPU over time, by the GPU's own clock and not by the host's."""

from __future__ import annotations

_MOST_INTERVALS = 512
_FIRST_INTERVAL = 4096  # nanoseconds


class HistoryBuilder:
    """Keeps the highest use in each interval. Intervals double as the run gets longer."""

    def __init__(self) -> None:
        self.start, self.interval = 0, _FIRST_INTERVAL
        self.highs: list[int] = []
        self._latest = 0

    def add(self, time: int, used: int) -> bool:
        """Returns whether the history has changed."""
        highs = self.highs
        if not highs:
            self.start = time
        while (index := max(time - self.start, 0) // self.interval) >= _MOST_INTERVALS:
            highs[:] = [max(highs[at : at + 2]) for at in range(0, len(highs), 2)]
            self.interval *= 2
        has_changed = index >= len(highs) or used > highs[index]
        if has_changed:
            highs += [self._latest] * (index + 1 - len(highs))
            highs[index] = max(highs[index], used)
        self._latest = used
        return has_changed

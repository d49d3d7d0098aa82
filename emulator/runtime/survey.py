"""The clock readings that a rank reports in an exploration's first runs.

The notes go directly to the engine connection, since sending them through the rank would change its
turns.
"""

from __future__ import annotations

from collections import Counter

from emulator.model.source import Frame
from emulator.model.trace.rank_events import ClockRead
from emulator.runtime.call_sites import capture_site
from emulator.runtime.rank import Rank

_MOST_READINGS = 20_000  # for one location


class Surveyor:
    def __init__(self, rank: Rank) -> None:
        assert rank.job.instrumentation is not None
        self._rank = rank
        self._attempt_and_rank = rank.job.attempt, rank.index
        self._earlier = rank.job.instrumentation.readings
        self._reads: Counter[tuple[Frame, ...]] = Counter()

    def read_clock(self, time: int) -> int:
        """Returns the earlier run's reading for this location and count, if it made one."""
        location = capture_site().frames
        count = self._reads[location]
        self._reads[location] += 1
        if count < len(earlier := self._earlier.get((*self._attempt_and_rank, location), ())):
            return earlier[count]
        if count < _MOST_READINGS:
            self._rank.line.tell(ClockRead(location, time))
        return time

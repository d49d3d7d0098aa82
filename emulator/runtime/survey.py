"""What a rank reports of itself in the runs that an exploration starts from.

These notes go straight down the line, since `Rank.tell` would change the rank's turns.
"""

from __future__ import annotations

from collections import Counter

from emulator.model.faults.triggers import Occasion
from emulator.model.source import Frame, Site
from emulator.model.trace.records import ClockRead, FaultPointReached
from emulator.runtime.call_sites import capture_site
from emulator.runtime.rank import Rank

_MOST_READINGS = 20_000  # at one place


class Surveyor:
    def __init__(self, rank: Rank) -> None:
        assert rank.job.survey is not None
        self._rank = rank
        self._who = rank.job.attempt, rank.index
        self._earlier = rank.job.survey.readings
        self._reads: Counter[tuple[Frame, ...]] = Counter()

    def reach(self, occasion: Occasion, site: Site) -> None:
        self._rank.line.tell(FaultPointReached(occasion.names, site))

    def read_clock(self, time: int) -> int:
        """What the rank read at this place and count in the earlier run, if it did."""
        place = capture_site().frames
        count = self._reads[place]
        self._reads[place] += 1
        if count < len(earlier := self._earlier.get((*self._who, place), ())):
            return earlier[count]
        if count < _MOST_READINGS:
            self._rank.line.tell(ClockRead(place, time))
        return time

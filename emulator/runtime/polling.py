"""The virtual time that polling costs, so that a loop which polls makes progress."""

from __future__ import annotations

import os

from emulator.comm.protocol import Assumption
from emulator.model.units import MICROSECOND, MILLISECOND, SECOND
from emulator.runtime.call_sites import capture_site
from emulator.runtime.rank import Rank

_LEAST_COST, _MOST_COST = 16 * MICROSECOND, 250 * MICROSECOND
_ROUNDS_AT_LEAST_COST = 50_000
_LEAST_SLEEP = 10 * MILLISECOND
_REPORT_THRESHOLD = 500 * MILLISECOND
_ASSUMPTION = (
    "The loop at {} keeps looking at the clock or the like, so dryrank assumed that it waits, and "
    "charged virtual time for each round."
)


class BusyLoop:
    """Charges the rounds of a loop that neither blocks nor communicates.

    The loop may be waiting for a time, or it may be counted work that only notes the time. Nothing
    tells the two apart, so the cost grows slowly. That ends the first, and the second takes
    millions of rounds to outlast a usual timeout.
    """

    def __init__(self, rank: Rank, free_rounds: int = 1000) -> None:
        self._rank, self._free_rounds = rank, free_rounds
        self._activity = -1
        self._rounds = self._spent = self._owed = 0

    def charge(self) -> int:
        """Returns the cost of one more round."""
        if self._activity != self._rank.activity:
            self._activity, self._rounds, self._spent, self._owed = self._rank.activity, 0, 0, 0
        self._rounds += 1
        if self._rounds <= self._free_rounds:
            return 0
        cost = min(max(_LEAST_COST, self._spent // _ROUNDS_AT_LEAST_COST), _MOST_COST)
        self._spent += cost
        self._owed += cost
        return cost

    def collect(self) -> int:
        """Returns how long to sleep for the rounds so far: mostly 0, as a sleep can cost a turn."""
        if self._owed < _LEAST_SLEEP or self._owed < min(self._spent // 100, SECOND):
            return 0
        due, self._owed = self._owed, 0
        crosses_threshold = self._spent - due < _REPORT_THRESHOLD <= self._spent
        if crosses_threshold and (frames := capture_site().frames):
            location = f"{os.path.basename(frames[0].file)}:{frames[0].line}"
            self._rank.line.tell(Assumption(_ASSUMPTION.format(location)))
        return due

"""Numbering the collectives of a group that has several communicators.

Each communicator matches its own calls in order, and members may interleave them differently. So
a rank's own count no longer says which calls meet, and a round is numbered when it first appears.
"""

from __future__ import annotations

from collections import Counter

from emulator.model.trace.calls import Call


class RoundNumbers:
    def __init__(self, size: int, latest: int) -> None:
        """Up to `latest`, the rounds were all on the first communicator, and keep their numbers."""
        self._size, self._settled, self._latest = size, latest, latest
        self._elsewhere = Counter[int]()  # by position: its calls on the further communicators
        self._counts = Counter[tuple[int, int]]()  # by position and further communicator
        # By communicator and place on it: the round's number, and how many members are to come.
        self._open: dict[tuple[int, int], tuple[int, int]] = {}

    def renumber(self, call: Call) -> None:
        position, communicator = call.position, call.communicator
        if communicator:
            self._elsewhere[position] += 1
            self._counts[position, communicator] += 1
            place = self._counts[position, communicator]
        else:
            place = call.seq - self._elsewhere[position]
        is_settled = not communicator and place <= self._settled
        call.own_seq, call.seq = call.seq, place if is_settled else self._take(communicator, place)

    def _take(self, communicator: int, place: int) -> int:
        number, missing = self._open.pop((communicator, place), (self._latest + 1, self._size))
        self._latest = max(self._latest, number)
        if missing > 1:
            self._open[communicator, place] = number, missing - 1
        return number

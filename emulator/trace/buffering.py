"""The order that streams impose, and the cycles that it would have if no send were buffered."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from emulator.trace.cycles import cycles, reached
from emulator.trace.meetings import meeting_of
from emulator.trace.records import Call


class Knot(NamedTuple):
    meetings: set[Hashable]
    sends: list[Call]  # the buffered ones among them

    def order(self) -> tuple[int, int, int, int]:
        """When it began, and what else puts knots in an order."""
        first = self.sends[0]
        return min(send.posted for send in self.sends), first.rank, first.group.id, first.seq

    def lines(self) -> Hashable:
        return frozenset(send.site.frames[:1] for send in self.sends)


class StreamOrder:
    def __init__(self, calls: Sequence[Call]) -> None:
        # All else begins after what it follows has met its partners, which allows of no cycle.
        self._overtaken = [
            earlier
            for call in calls
            if call.after and call.started is not None
            for earlier in call.after
            if earlier.was_buffered
            and not earlier.is_trimmed
            and (earlier.partner is None or (earlier.partner.started or 0) >= call.started)
        ]
        self._followers: defaultdict[Hashable, list[Hashable]] = defaultdict(list)
        for call in calls if self._overtaken else ():
            for earlier in call.after:
                self._followers[meeting_of(earlier)].append(meeting_of(call))

    def knots(self) -> Iterator[Knot]:
        for cycle in cycles(self._followers):
            sends = [it for it in cycle if isinstance(it, Call) and it.was_buffered and it.partner]
            if sends and len(cycle) > 1:
                yield Knot(cycle, sorted(sends, key=lambda it: (it.rank, it.group.id, it.seq)))

    def undecided(self) -> set[Hashable]:
        """The meetings that a receive which is yet to come could tie into a knot."""
        return reached(self._followers, (send for send in self._overtaken if send.partner is None))

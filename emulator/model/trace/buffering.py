"""The order that streams impose, and the cycles that it would have if no send were buffered."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from emulator.model.operations import POINT_TO_POINT
from emulator.model.trace.cycles import cycles, reached
from emulator.model.trace.matching import meeting_of
from emulator.model.trace.records import Call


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
        self._followers: defaultdict[Hashable, list[Hashable]] = defaultdict(list)
        buffered = [call for call in calls if call.was_buffered and call.ended is not None]
        self._unreceived = [send for send in buffered if send.partner is None]
        # A send that ends after its receive has started is as good as unbuffered.
        is_any_early = self._unreceived or any(
            (send.partner.started or 0) >= (send.ended or 0) for send in buffered if send.partner
        )
        for call in _left_waiting(calls) if is_any_early else ():
            own = meeting_of(call)
            for earlier in call.after:
                self._followers[meeting_of(earlier)].append(own)

    def knots(self) -> Iterator[Knot]:
        for cycle in cycles(self._followers):
            sends = [it for it in cycle if isinstance(it, Call) and it.was_buffered and it.partner]
            if sends and len(cycle) > 1:
                yield Knot(cycle, sorted(sends, key=lambda it: (it.rank, it.group.id, it.seq)))

    def undecided(self) -> set[Hashable]:
        """The meetings that a receive which is yet to come could tie into a knot."""
        return reached(self._followers, self._unreceived)


def _left_waiting(calls: Sequence[Call]) -> list[Call]:
    """Plays the calls through with no buffers, at a fraction of a graph's cost."""
    over: set[Call] = set()
    come: set[Call] = set()  # messages
    rounds: defaultdict[Hashable, list[Call]] = defaultdict(list)
    behind: dict[Call, list[Call]] = {}
    for first in calls:
        queue = [first]
        for call in queue:
            if not over.issuperset(call.after):
                ahead = [it for it in call.after if it not in over and not it.is_trimmed]
                if ahead:
                    behind.setdefault(ahead[-1], []).append(call)
                    continue
            if call.signature.kind in POINT_TO_POINT:
                come.add(call)
                if call.partner is None or call.partner not in come:
                    continue
                met = [call, call.partner]
            else:
                (met := rounds[call.group, call.seq]).append(call)
                if len(met) < len(call.group.members):
                    continue
            over.update(met)
            for each in met if behind else ():
                queue += behind.pop(each, ())
    return [call for call in calls if call not in over] if behind else []

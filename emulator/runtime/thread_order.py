"""Noticing two threads that make collectives on one group with nothing to order them.

Collectives match in the order of their calls, which may then differ between ranks. Each thread has
a vector clock, which passes through locks, queues, starts and joins. A thread that sleeps or polls
may be waiting for a flag that dryrank can't see, so it gets the benefit of the doubt at first.
"""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

from emulator.client.pending_ops import GroupState, pending_ops
from emulator.model.source import CallSite
from emulator.model.trace.rank_events import Hazard
from emulator.runtime.rank import Rank

# For each thread's number, its latest collective that is known to have come before. All of a rank's
# collectives are counted together. A clock is never changed in place.
VectorClock = Mapping[int, int]

_MOST_DOUBTFUL_SWITCHES = 2  # one thread hands the group to another, and gets it back


class _Use(NamedTuple):
    thread: int
    number: int  # among all of the rank's collectives
    kind: str
    site: CallSite


class _GroupUses:
    def __init__(self, rank: Rank) -> None:
        self.count = 0
        self.all: VectorClock = {}
        self.latest: dict[int, _Use] = {}  # by the group's id
        self.doubtful_switches: Counter[int] = Counter()  # likewise
        self.reported: set[Hazard] = set()
        self.released: weakref.WeakKeyDictionary[Any, VectorClock] = weakref.WeakKeyDictionary()


class Ordering:
    """What one thread knows to have happened before."""

    def __init__(self, rank: Rank) -> None:
        self._rank, self._uses = rank, rank.part(_GroupUses)
        self.clock: VectorClock = {}
        self._polled_at = 0  # how many collectives the rank had made by then

    def comes_after(self, clock: VectorClock) -> None:
        if clock is not self.clock:
            self.clock = _merged(self.clock, clock)

    def comes_after_all(self) -> None:
        """For a thread that has seen another's progress, without a lock that would say whose."""
        self.comes_after(self._uses.all)

    def release(self, primitive: object) -> None:
        if self.clock and (known := self._uses.released.get(primitive, {})) is not self.clock:
            self._uses.released[primitive] = _merged(self.clock, known)

    def acquire(self, primitive: object) -> None:
        if self._uses.count:
            self.comes_after(self._uses.released.get(primitive, self.clock))

    def may_have_polled(self) -> None:
        self._polled_at = self._uses.count

    def note_a_collective(self, group: GroupState, kind: str, site: CallSite) -> None:
        uses, thread = self._uses, self._rank.thread
        uses.count += 1
        self.clock = {**self.clock, thread.number: uses.count}
        uses.all = {**uses.all, thread.number: uses.count}
        last = uses.latest.get(group.id)
        uses.latest[group.id] = _Use(thread.number, uses.count, kind, site)
        if last is not None and self.clock.get(last.thread, 0) < last.number:
            is_in_flight = any(op.group is group for op in pending_ops(self._rank))
            uses.doubtful_switches[group.id] += 1
            is_habit = uses.doubtful_switches[group.id] > _MOST_DOUBTFUL_SWITCHES
            is_certain = self._polled_at < last.number or (is_in_flight and self._is_blocked(last))
            if is_habit or is_certain:
                self._report(Hazard("unordered-threads", kind, site, (last.kind, last.site)))

    def _is_blocked(self, use: _Use) -> bool:
        other = self._rank.main if use.thread == 0 else self._rank.threads.get(use.thread)
        return other is not None and other.is_parked and not other.is_waiting

    def _report(self, hazard: Hazard) -> None:
        if hazard not in self._uses.reported:
            self._uses.reported.add(hazard)
            self._rank.tell(hazard)


def _merged(one: VectorClock, other: VectorClock) -> VectorClock:
    newer = {thread: count for thread, count in other.items() if count > one.get(thread, 0)}
    return {**one, **newer} if newer else one

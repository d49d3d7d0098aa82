"""A schedule is its departures from the plain one.

Each is addressed by a rank's own count, so taking one away leaves the others where they were.
"""

from __future__ import annotations

import math
from collections import Counter
from typing import NamedTuple

from emulator.comm.world import World
from emulator.kernel.choices import Choices, Topic
from emulator.model.trace.records import Call, GroupJoin
from emulator.model.units import MICROSECOND, MILLISECOND

DEFAULT_LAG = 10 * MILLISECOND
_REGAINED_EACH_TURN = 150 * MICROSECOND  # as much as a transfer may take beyond its least

ChoicePoint = tuple[Topic, int, int]


class Departure(NamedTuple):
    topic: Topic
    rank: int
    nth: int  # of the rank's turns, or of its decisions on this topic; from 1
    pick: int  # for a turn, how often the rank is passed over

    @property
    def place(self) -> ChoicePoint:
        return self.topic, self.rank, self.nth


Schedule = tuple[Departure, ...]


class RecordingScheduler(Choices):
    """Makes a run's choices, and keeps its departures. Left to itself, it makes none.

    A ready rank may be held back while time passes, as a busy machine would hold it: for less
    than `lag`, which it regains a little with each turn, and never when a timeout is near.
    """

    def __init__(self, lag: int) -> None:
        super().__init__(seed=0)
        self.turns: Counter[int] = Counter()  # that each rank has had
        self.subjects: dict[
            ChoicePoint, Call | GroupJoin
        ] = {}  # of the departures that concern a call
        self.ran_out_of_lag = False
        self._lag = lag
        self._behind: Counter[int] = Counter()
        self._asked: Counter[tuple[Topic, int]] = Counter()
        self._picks: Counter[ChoicePoint] = Counter()

    @property
    def schedule(self) -> Schedule:
        return tuple(Departure(*place, pick) for place, pick in self._picks.items())

    def choose_a_rank(self, ready: list[int], may_wait: bool) -> int:
        """A place in `ready`; or its length, to wait for the next event."""
        return 0

    def choose(self, place: ChoicePoint, options: int) -> int:
        return 0

    def next_turn(self, rank: int) -> ChoicePoint:
        return Topic.TURN, rank, self.turns[rank] + 1

    def turn(self, world: World, next_event: float) -> int | None:
        ready, gap = world.ready.numbers(), next_event - world.now
        is_soon = gap < self._lag and next_event + 2 * self._lag < world.next_deadline()
        may_wait = is_soon and all(self._behind[rank] + gap < self._lag for rank in ready)
        self.ran_out_of_lag |= is_soon and not may_wait
        chosen = self.choose_a_rank(ready, may_wait)
        if may_wait or len(ready) > 1:
            self.made.append(chosen)
        for rank in ready[:chosen]:
            self._picks[self.next_turn(rank)] += 1
        if chosen == len(ready):
            self._behind.update(dict.fromkeys(ready, int(gap)))
            return None
        rank = ready[chosen]
        self.turns[rank] += 1
        self._behind[rank] = max(self._behind[rank] - _REGAINED_EACH_TURN, 0)
        return chosen

    def pick(
        self, options: int, topic: Topic = Topic.OTHER, about: Call | GroupJoin | None = None
    ) -> int:
        if options < 2:
            return 0
        # A buffer's size holds for all ranks, whichever of them is the first to send.
        rank = 0 if about is None or topic is Topic.BUFFER else about.rank
        self._asked[topic, rank] += 1
        place = topic, rank, self._asked[topic, rank]
        self.made.append(chosen := self.choose(place, options))
        if chosen:
            self._picks[place] = chosen
            if about is not None:
                self.subjects[place] = about
        return chosen


class ReplayScheduler(RecordingScheduler):
    """Repeats a schedule. Where that no longer fits the program, it does the nearest thing."""

    def __init__(self, lag: int, schedule: Schedule = ()) -> None:
        super().__init__(lag)
        self._wanted = {departure.place: departure.pick for departure in schedule}

    def choose_a_rank(self, ready: list[int], may_wait: bool) -> int:
        soonest, least = 0, math.inf
        for at, place in enumerate(map(self.next_turn, ready)):
            left = self._wanted.get(place, 0) - self._picks[place]
            if left <= 0:
                return at
            if left < least:
                soonest, least = at, left
        return len(ready) if may_wait else soonest

    def choose(self, place: ChoicePoint, options: int) -> int:
        return min(self._wanted.get(place, 0), options - 1)

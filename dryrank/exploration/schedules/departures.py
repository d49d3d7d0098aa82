"""A schedule is stored as its departures from the plain schedule, which always takes option 0.

A departure is addressed by a rank's own count of choices, so shrinking can remove one without
moving the others.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from emulator.comm.protocol import Message, Reply
from emulator.kernel.choices import Choices, Topic
from emulator.kernel.clock import Clock
from emulator.kernel.ready_queue import Indexed
from emulator.kernel.tasks import ThreadChoice
from emulator.model.trace.calls import Call
from emulator.model.trace.rendezvous import GroupJoin
from emulator.model.units import MICROSECOND, MILLISECOND

DEFAULT_LAG = 10 * MILLISECOND
_LAG_REGAINED_PER_TURN = 150 * MICROSECOND  # the longest extra delay of one transfer

ChoicePoint = tuple[Topic, int, int]  # the topic, the rank, and `Departure.nth`
Subject = Call | GroupJoin | ThreadChoice
# Takes a rank, the reply that woke it, and the messages that it then sent.
TurnObserver = Callable[[int, Reply, Sequence[Message]], None]


class Departure(NamedTuple):
    topic: Topic
    rank: int
    nth: int  # counts the rank's turns, or its choices on this topic, from 1
    pick: int  # the option taken; for a turn, how many times the rank is passed over

    @property
    def point(self) -> ChoicePoint:
        return self.topic, self.rank, self.nth


Schedule = tuple[Departure, ...]


class RecordingScheduler(Choices):
    """Makes a run's choices and records its departures. A strategy overrides the `choose` methods.

    A ready rank may be held back while virtual time passes, as on a busy machine. It never falls
    `lag` behind, it catches up a little with each turn, and it is not held when a timeout is near.
    """

    def __init__(self, lag: int) -> None:
        super().__init__(seed=0)
        self.turns: Counter[int] = Counter()  # by rank
        self.calls: dict[ChoicePoint, Subject] = {}  # what each departure affects
        self.ran_out_of_lag = False
        self._lag = lag
        self._behind: Counter[int] = Counter()
        self._choice_counts: Counter[tuple[Topic, int]] = Counter()
        self._picks: Counter[ChoicePoint] = Counter()
        self._observers: list[TurnObserver] = []

    @property
    def schedule(self) -> Schedule:
        return tuple(Departure(*point, pick) for point, pick in self._picks.items())

    def add_observer(self, observer: TurnObserver) -> None:
        self._observers.append(observer)
        self.on_turn = self._notify

    def _notify(self, rank: int, reply: Reply, messages: Sequence[Message]) -> None:
        for observer in self._observers:
            observer(rank, reply, messages)

    def choose_rank(self, ready: list[int], may_wait: bool) -> int:
        """Returns an index into `ready`, or its length to hold all ranks until the next event."""
        return 0

    def choose_option(self, point: ChoicePoint, options: int) -> int:
        return 0

    def next_turn(self, rank: int) -> ChoicePoint:
        return Topic.TURN, rank, self.turns[rank] + 1

    def turn(self, last_first: Sequence[Indexed], clock: Clock) -> int | None:
        ready, next_event = [task.index for task in reversed(last_first)], clock.next_time()
        gap = next_event - clock.now
        is_soon = gap < self._lag and next_event + 2 * self._lag < clock.next_deadline()
        may_wait = is_soon and all(self._behind[rank] + gap < self._lag for rank in ready)
        self.ran_out_of_lag |= is_soon and not may_wait
        chosen = self.choose_rank(ready, may_wait)
        if may_wait or len(ready) > 1:
            self.made.append(chosen)
        for rank in ready[:chosen]:
            self._picks[self.next_turn(rank)] += 1
        if chosen == len(ready):
            self._behind.update(dict.fromkeys(ready, int(gap)))
            return None
        rank = ready[chosen]
        self.turns[rank] += 1
        self._behind[rank] = max(self._behind[rank] - _LAG_REGAINED_PER_TURN, 0)
        return chosen

    def pick(self, options: int, topic: Topic = Topic.OTHER, about: Subject | None = None) -> int:
        if options < 2:
            return 0
        # A buffer's size holds for all ranks, whichever of them is the first to send.
        rank = 0 if about is None or topic is Topic.BUFFER else about.rank
        self._choice_counts[topic, rank] += 1
        point = topic, rank, self._choice_counts[topic, rank]
        self.made.append(chosen := self.choose_option(point, options))
        if chosen:
            self._picks[point] = chosen
            if about is not None:
                self.calls[point] = about
        return chosen


class ReplayScheduler(RecordingScheduler):
    """Repeats a schedule. Where that no longer fits the program, it takes the nearest option."""

    def __init__(self, lag: int, schedule: Schedule = ()) -> None:
        super().__init__(lag)
        self._wanted = {departure.point: departure.pick for departure in schedule}

    def choose_rank(self, ready: list[int], may_wait: bool) -> int:
        soonest, fewest_skips = 0, math.inf
        for index, point in enumerate(map(self.next_turn, ready)):
            skips_left = self._wanted.get(point, 0) - self._picks[point]
            if skips_left <= 0:
                return index
            if skips_left < fewest_skips:
                soonest, fewest_skips = index, skips_left
        return len(ready) if may_wait else soonest

    def choose_option(self, point: ChoicePoint, options: int) -> int:
        return min(self._wanted.get(point, 0), options - 1)

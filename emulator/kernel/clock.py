"""SimPy's clock and queue, with deadlines that can be called off."""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Callable

import simpy


class Deadline:
    __slots__ = ("action",)

    def __init__(self, action: Callable[[], None]) -> None:
        self.action: Callable[[], None] | None = action  # None calls it off

    def __lt__(self, other: Deadline) -> bool:
        return False  # only one that was called off can tie with another


def _act(event: simpy.Event) -> None:
    event.value()  # type: ignore[misc]


class Timeline:
    """Deadlines stay out of SimPy's queue until they are due: nearly all are called off.

    So do the ends of the sleeps of ranks that poll, which are no news to other such ranks.
    """

    def __init__(self, start: int = 0) -> None:
        self.env = simpy.Environment(start)
        self.now = start
        self.next_event = self.env.peek
        self._deadlines: list[tuple[int, int, Deadline]] = []
        self._polls: list[tuple[int, int, Deadline]] = []
        self.order = itertools.count()  # of deadlines that fall together

    def after(self, delay: int, action: Callable[[], None]) -> None:
        simpy.Timeout(self.env, delay, action).callbacks.append(_act)

    def deadline(
        self, delay: int, action: Callable[[], None], order: int | None = None
    ) -> Deadline:
        deadline = Deadline(action)
        order = next(self.order) if order is None else order
        heapq.heappush(self._deadlines, (self.now + delay, order, deadline))
        return deadline

    def after_a_poll(self, delay: int, action: Callable[[], None]) -> None:
        heapq.heappush(self._polls, (self.now + delay, next(self.order), Deadline(action)))

    def next_time(self) -> float:
        time = self.next_time_but_polls()
        return self._polls[0][0] if self._polls and self._polls[0][0] < time else time

    def next_time_but_polls(self) -> float:
        deadlines, event = self._deadlines, self.next_event()
        while deadlines and deadlines[0][2].action is None:
            heapq.heappop(deadlines)
        return deadlines[0][0] if deadlines and deadlines[0][0] < event else event

    def is_final(self, next_time: float) -> bool:
        """Whether nothing is to come before a deadline, or nothing at all."""
        if self._polls and self._polls[0][0] <= next_time:
            return False
        return next_time < self.next_event() or next_time == math.inf

    def clear_away(self) -> None:
        """Deadlines that were called off pile up behind one that stands for long."""
        self._deadlines[:] = [it for it in self._deadlines if it[2].action is not None]
        heapq.heapify(self._deadlines)

    def next_deadline(self) -> float:
        """Good just after `next_time()`, which clears away those that were called off."""
        return self._deadlines[0][0] if self._deadlines else math.inf

    def step(self, time: float) -> None:
        """Run what is due at `next_time()`. What arrives exactly at its deadline is in time."""
        self.now = int(time)
        if time < self.next_event():
            is_a_poll = self._polls and self._polls[0][0] <= time
            action = heapq.heappop(self._polls if is_a_poll else self._deadlines)[2].action
            assert action is not None
            self.after(self.now - int(self.env.now), action)
        self.env.step()

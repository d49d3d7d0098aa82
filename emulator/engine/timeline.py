"""SimPy's clock and queue, with deadlines that can be called off."""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Callable

import simpy


class Deadline:
    __slots__ = ("action",)

    def __init__(self, action: Callable[[], object]) -> None:
        self.action: Callable[[], object] | None = action

    def cancel(self) -> None:
        self.action = None


class Timeline:
    """Deadlines stay out of SimPy's queue until they are due: nearly all are called off."""

    def __init__(self) -> None:
        self.env = simpy.Environment()
        self._deadlines: list[tuple[int, int, Deadline]] = []
        self._order = itertools.count()

    @property
    def now(self) -> int:
        return int(self.env.now)

    def after(self, delay: int, action: Callable[[], object]) -> None:
        self.env.timeout(delay).callbacks.append(lambda _: action())

    def deadline(self, delay: int, action: Callable[[], object]) -> Deadline:
        deadline = Deadline(action)
        heapq.heappush(self._deadlines, (self.now + delay, next(self._order), deadline))
        return deadline

    def next_event(self) -> float:
        return self.env.peek()

    def next_deadline(self) -> float:
        while self._deadlines and self._deadlines[0][2].action is None:
            heapq.heappop(self._deadlines)
        return self._deadlines[0][0] if self._deadlines else math.inf

    def next_time(self) -> float:
        return min(self.next_event(), self.next_deadline())

    def step(self) -> None:
        """Run what comes next. What arrives exactly at its deadline is in time."""
        if self.next_deadline() < self.next_event():
            time, _, deadline = heapq.heappop(self._deadlines)
            self.after(time - self.now, deadline.action or (lambda: None))
        self.env.step()

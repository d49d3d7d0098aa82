"""Virtual time in whole nanoseconds: actions that are due later, and deadlines."""

from __future__ import annotations

import heapq
import itertools
import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

import simpy

Action = Callable[[], None]


@dataclass(eq=False, slots=True)
class Timer:
    """Something that can have a deadline. A timer that has expired stays set until cancelled."""

    order: int = field(default=0, init=False)  # among the timers that expire at the same time
    bucket: dict[int, Timer] | None = field(default=None, init=False)  # those timers, by order

    @property
    def has_deadline(self) -> bool:
        return self.bucket is not None

    def cancel_deadline(self) -> None:
        if self.bucket is not None:
            self.bucket.pop(self.order, None)
            self.bucket = None

    def expire(self) -> None:
        raise NotImplementedError


@dataclass(eq=False, slots=True)
class CallbackTimer(Timer):
    action: Action

    def expire(self) -> None:
        self.action()


class Clock:
    """At each instant the actions run first, in the order of scheduling, and the deadlines last.

    So whatever arrives exactly at its deadline is in time. One SimPy event runs all the actions of
    an instant. Deadlines stay out of SimPy's queue, because nearly all of them are cancelled.
    """

    def __init__(self, start: int = 0) -> None:
        self.now = start
        self.is_settled = True  # nothing more is due at this instant
        self.is_stopped = False
        self._env = simpy.Environment(start)
        self._actions: dict[int, deque[Action]] = {}
        self._polls: list[tuple[int, int, Action]] = []  # a heap
        self._timers: dict[int, dict[int, Timer]] = {}  # by time and order
        self._deadline_times: list[int] = []  # a heap of the keys of `_timers`
        self._expiring: list[int] = []  # a heap of the orders of the timers that are due now
        self._order = itertools.count()

    def after(self, delay: int, action: Action) -> None:
        (self._actions.get(self.now + delay) or self._actions_at(self.now + delay)).append(action)

    def call_next(self, action: Action) -> None:
        """Runs the action before any other that is due at this instant."""
        self._actions_at(self.now).appendleft(action)

    def _actions_at(self, time: int) -> deque[Action]:
        if time not in self._actions:
            self._actions[time] = deque()
            self._env.timeout(time - self._env.now).callbacks.append(self._run_actions)
            self.is_settled &= time > self.now
        return self._actions[time]

    def _run_actions(self, event: simpy.Event) -> None:
        actions = self._actions[self.now]
        while actions and not self.is_stopped:
            actions.popleft()()
        del self._actions[self.now]

    def after_poll(self, delay: int, action: Action) -> None:
        """Like `after`, for the end of a polling loop's sleep, which other pollers can ignore."""
        heapq.heappush(self._polls, (self.now + delay, next(self._order), action))
        self.is_settled &= delay > 0

    def set_deadline(self, timer: Timer, time: int, keeps_order: bool = False) -> None:
        """With `keeps_order`, a timer that is set again keeps its place among the others."""
        if (bucket := self._timers.get(time)) is None:
            bucket = self._timers[time] = {}
            heapq.heappush(self._deadline_times, time)
        if not keeps_order:
            timer.order = next(self._order)
        bucket[timer.order], timer.bucket = timer, bucket
        if time == self.now:
            heapq.heappush(self._expiring, timer.order)
            self.is_settled = False

    def deadline(self, delay: int, action: Action) -> Timer:
        self.set_deadline(timer := CallbackTimer(action), self.now + delay)
        return timer

    def next_deadline(self) -> float:
        times = self._deadline_times
        while times and not self._timers[times[0]]:
            del self._timers[heapq.heappop(times)]
        return times[0] if times else math.inf

    def next_time_ignoring_polls(self) -> float:
        return min(self._env.peek(), self.next_deadline())

    def next_time(self) -> float:
        time = self.next_time_ignoring_polls()
        return min(time, self._polls[0][0]) if self._polls else time

    def is_only_a_deadline(self, next_time: float) -> bool:
        """Whether `next_time` brings nothing but a deadline, or never comes."""
        if self._polls and self._polls[0][0] <= next_time:
            return False
        return next_time < self._env.peek() or next_time == math.inf

    def forget_cancelled_deadlines(self) -> None:
        """Cancelled deadlines otherwise pile up behind an earlier one that stays set."""
        self._timers = {time: bucket for time, bucket in self._timers.items() if bucket}
        self._deadline_times = sorted(self._timers)

    def advance(self, time: int) -> None:
        """Moves on to `next_time()`, and runs all that is due then."""
        self.now, self._expiring = time, sorted(self._timers.get(time, ()))
        self.settle()

    def settle(self) -> None:
        """Runs all that is due at this instant, unless the clock is stopped meanwhile."""
        while not self.is_stopped:
            if self.now in self._actions:
                self._env.step()
            elif self._polls and self._polls[0][0] == self.now:
                heapq.heappop(self._polls)[2]()
            elif not self._expiring:
                break
            elif timer := self._timers.get(self.now, {}).pop(heapq.heappop(self._expiring), None):
                timer.expire()
        self.is_settled = True

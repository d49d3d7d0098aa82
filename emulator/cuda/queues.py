"""The order and the timing of what a GPU does. Nothing here knows of torch.

A queue knows when all its work ends, until it has to wait for an operation that involves other
ranks. What is launched after that goes into its backlog, which runs once the operation has ended.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from emulator.model.source import CallSite
from emulator.model.trace.calls import QueuePlace

VectorClock = dict["Queue", int]  # how many of each queue's launches come before


def join(clock: VectorClock, other: VectorClock) -> None:
    for queue, count in other.items():
        if clock.get(queue, 0) < count:
            clock[queue] = count


class HostClock:
    """The launches that the host has seen end. All that it launches later comes after them."""

    def __init__(self) -> None:
        self.clock: VectorClock = {}
        self.version = 0
        self.queue_ids = itertools.count()

    def learn(self, point: Point) -> None:
        join(self.clock, point.clock)
        self.version += 1

    def place(self) -> QueuePlace:
        return QueuePlace(-1, 1, tuple((queue.id, count) for queue, count in self.clock.items()))


class Point:
    """A place in a queue's order, such as an event marks, or the end of an operation."""

    __slots__ = ("clock", "op", "queue", "time", "waiters")

    def __init__(
        self, clock: VectorClock, time: int | None, queue: Queue | None = None, op: Any = None
    ) -> None:
        self.clock, self.time = clock, time  # the time is None until it is known
        self.queue, self.op = queue, op  # one of these reaches it
        self.waiters: list[Queue] = []

    def reach(self, time: int) -> None:
        """Runs all the backlogs that this sets free."""
        if self.time is None:
            self.time, self.op, freed = time, None, deque(self.waiters)
            while freed:
                freed += freed.popleft().run_backlog()

    def first_obstacle(self) -> Point:
        """Returns the end of the operation that must come first, for a point with no time yet."""
        point = self
        while point.queue is not None:
            point = point.queue.obstacle
        return point


class Launch(NamedTuple):
    time: int  # on the host's clock
    duration: int
    site: CallSite
    run: Callable[[], object] | None = None  # what is left to do when its turn comes
    memory: int = 0  # in use when it was launched


class _Reach(NamedTuple):
    point: Point
    time: int  # at which the host recorded it
    then: Callable[[int], object] | None = None  # takes the point's time


class Queue:
    def __init__(self, host: HostClock, on_work: Callable[[int, int, Launch], None]) -> None:
        """`on_work` is told the start and the end of each kernel."""
        self.id = next(host.queue_ids)
        self.clock: VectorClock = {self: 0}
        self.idle_from = 0  # when the work before the backlog ends
        self.backlog: deque[Launch | Point | _Reach] = deque()
        self.kernels_in_backlog = 0
        self._host, self._host_version, self._on_work = host, -1, on_work

    @property
    def obstacle(self) -> Point:
        """The point that the backlog waits for."""
        point = self.backlog[0]
        assert isinstance(point, Point)
        return point

    def count_a_launch(self) -> int:
        if self._host_version != self._host.version:
            self._host_version = self._host.version
            join(self.clock, self._host.clock)
        count = self.clock[self] = self.clock[self] + 1
        return count

    def latest_place(self, includes_itself: bool) -> QueuePlace:
        count = self.clock[self]
        clock = self.clock if includes_itself else self.clock | {self: count - 1}
        return QueuePlace(self.id, count, tuple([(queue.id, n) for queue, n in clock.items()]))

    def add(self, launch: Launch) -> None:
        if self.backlog:
            self.backlog.append(launch)
            self.kernels_in_backlog += 1
        else:
            self._run(launch)

    def _run(self, launch: Launch) -> None:
        start = max(self.idle_from, launch.time)
        self.idle_from = start + launch.duration
        if launch.duration:
            self._on_work(start, self.idle_from, launch)
        if launch.run is not None:
            launch.run()

    def mark(self, now: int) -> Point:
        """Returns the point after all that has been launched."""
        if not self.backlog:
            return Point(self.clock.copy(), max(self.idle_from, now))
        point = Point(self.clock.copy(), None, self)
        self.backlog.append(_Reach(point, now))
        return point

    def when_reached(self, now: int, then: Callable[[int], object]) -> None:
        """Calls `then` with the time of `mark`, once that is known."""
        if self.backlog:
            self.backlog.append(_Reach(Point({}, None, self), now, then))
        else:
            then(max(self.idle_from, now))

    def wait(self, point: Point) -> None:
        """Makes all later launches come after the point."""
        join(self.clock, point.clock)
        self.delay_until(point)

    def delay_until(self, point: Point) -> None:
        """Like `wait`, for a delay that a program may not rely on."""
        if self.backlog:
            self.backlog.append(point)
        elif point.time is None:
            self.backlog.append(point)
            point.waiters.append(self)
        else:
            self.idle_from = max(self.idle_from, point.time)

    def run_backlog(self) -> list[Queue]:
        """Runs up to the next point with no time. Returns the queues that were waiting for this."""
        freed, backlog = [], self.backlog
        while backlog:
            step = backlog[0]
            if isinstance(step, Launch):
                self.kernels_in_backlog -= 1
                self._run(step)
            elif isinstance(step, _Reach):
                step.point.time = max(self.idle_from, step.time)
                freed += step.point.waiters
                if step.then is not None:
                    step.then(step.point.time)
            elif step.time is None:
                step.waiters.append(self)
                break
            else:
                self.idle_from = max(self.idle_from, step.time)
            backlog.popleft()
        return freed

"""Running tasks side by side, so that one that crashes or hangs costs only itself.

A lane is a process that takes one task after another. It is killed with all that it has started
if a task overruns, and replaced for the next.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import signal
import time
from collections import deque
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, wait
from typing import NamedTuple

from hwmode.launch.process_tree import kill_descendants

# Entered once in each lane. It gives the function that yields a task's answers.
Server = Callable[[], contextlib.AbstractContextManager[Callable[[str], Iterator[object]]]]


class Lost(NamedTuple):
    """The last answer of a task that did not end."""

    why: str


OUT_OF_BUDGET = Lost("the budget ran out")


class Limits(NamedTuple):
    lanes: int
    to_start: float  # seconds for a new lane to become ready
    for_a_task: float
    end: float  # of the budget, on the monotonic clock


def _serve(server: Server, pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the runner ends its lanes
    with server() as answers_to, contextlib.suppress(EOFError, ConnectionError):
        while True:
            pipe.send(None)  # ready
            for answer in answers_to(pipe.recv()):
                pipe.send(answer)


class _Lane:
    def __init__(self, server: Server, task: str, seconds: float) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(server, theirs))
        self._process.start()
        theirs.close()
        self.task, self.is_starting, self.due = task, True, time.monotonic() + seconds

    def take(self, task: str, seconds: float) -> None:
        self.task, self.is_starting, self.due = task, False, time.monotonic() + seconds
        with contextlib.suppress(ConnectionError):  # the next answer tells of its death
            self.pipe.send(task)

    def answer(self) -> object:
        try:
            return self.pipe.recv()
        except (EOFError, ConnectionError):
            return Lost("its process died")

    def kill(self) -> None:
        kill_descendants(self._process.pid, including_root=True)
        self._process.join(1)
        self.pipe.close()


def run_in_lanes(server: Server, tasks: deque[str], limits: Limits) -> Iterator[tuple[str, object]]:
    """Yields each answer with its task. The caller may add tasks. Those not begun are left.

    It gives up early if no lane can start, since time on the machine may be dear.
    """
    lanes: list[_Lane] = []
    starts_to_try = 2 * limits.lanes  # in a row
    try:
        while (now := time.monotonic()) < limits.end:
            while tasks and starts_to_try and len(lanes) < limits.lanes:
                lanes.append(_Lane(server, tasks.popleft(), limits.to_start))
                starts_to_try -= 1
            if not lanes:
                return
            soonest = min(limits.end, *(lane.due for lane in lanes))
            ready = wait([lane.pipe for lane in lanes], soonest - now)
            for lane in list(lanes):
                if lane.pipe not in ready and time.monotonic() < lane.due:
                    continue
                answer = lane.answer() if lane.pipe.poll() else Lost("it did not end in time")
                if answer is None and (lane.is_starting or tasks):
                    starts_to_try = 2 * limits.lanes
                    lane.take(lane.task if lane.is_starting else tasks.popleft(), limits.for_a_task)
                    continue
                if answer is None or isinstance(answer, Lost):
                    lane.kill()
                    lanes.remove(lane)
                if answer is not None:
                    yield lane.task, answer
        for lane in lanes:
            yield lane.task, OUT_OF_BUDGET
    finally:
        for lane in lanes:
            lane.kill()

"""Tasks, and the scheduler that parks them, wakes them and lets one run at a time.

A task is ready, has the turn, or is parked. After its turn it is parked or ready again. A request
that has to wait more than once is served by a generator, which yields each time it has parked the
task.

A rank that has threads is a `Process` with a task for each. The scheduler first chooses a rank, and
then one of its ready tasks.
"""

from __future__ import annotations

import math
from collections.abc import Generator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

from emulator.kernel.choices import Choices, Topic
from emulator.kernel.clock import Action, Clock, Timer
from emulator.kernel.ready_queue import ReadyQueue

Result = TypeVar("Result")
Steps = Generator[None, Any, Result]  # is sent whether the task was woken in time


@dataclass(eq=False, slots=True)
class Task:
    index: int  # by default, the ready task with the lowest index runs first
    alive: bool = True
    wait: Any = None  # what it is parked for, as given to `park`
    result: object = None  # what its latest steps returned
    frozen_until: float = 0  # as by SIGSTOP
    failed_at: int = -1  # it runs a nanosecond later, to tell a failure from that failure's effects
    is_parked: bool = False
    is_interruptible: bool = False
    was_interrupted: bool = False
    steps: Steps[object] | None = None
    timer: Timer | None = None
    process: Process[Any] | None = None  # None until its rank has a second task


T = TypeVar("T", bound=Task)


@dataclass(eq=False, slots=True)
class Process(Generic[T]):
    """The tasks of one rank. While any is ready, the main one stands for them in the queue."""

    tasks: dict[int, T]  # by thread number, which is 0 for the main one
    ready: list[T] = field(default_factory=list)  # by default the first runs first


class ThreadChoice(NamedTuple):
    """What a decision on `Topic.THREAD` is about."""

    rank: int
    ready: tuple[Any, ...]


class Scheduler(Clock, Generic[T]):
    def __init__(self, choices: Choices, start: int = 0) -> None:
        super().__init__(start)
        self.choices = choices
        self.ready: ReadyQueue[T] = ReadyQueue()
        self.changed: set[T] | None = None  # if it is a set, tasks whose wait changes are added
        # If it has a ready task, that runs next and continues the rank's turn.
        self.keeps_turn: Process[T] | None = None

    def _make_ready(self, task: T) -> None:
        if (process := task.process) is None:
            self.ready.add(task)
            return
        if not process.ready:
            self.ready.add(process.tasks[0])
        process.ready.append(task)

    def go_first(self, task: T) -> None:
        """Makes a ready task the default among those of its rank."""
        if task.process is not None and task in (ready := task.process.ready):
            ready.insert(0, ready.pop(ready.index(task)))

    def park(
        self, task: T, wait: object, timeout: int | None = None, is_interruptible: bool = False
    ) -> None:
        """The task gets no turn until it is woken, or the timeout has passed."""
        task.wait, task.is_parked, task.is_interruptible = wait, True, is_interruptible
        if timeout is not None:
            task.timer = self.deadline(max(timeout, 0), partial(self._expire, task))
        if self.changed is not None:
            self.changed.add(task)

    def wake(self, task: T, in_time: bool = True) -> None:
        """The task's steps go on after the actions that are already due at this instant."""
        if task.is_parked:
            task.is_parked = False
            self.after(0, partial(self._resume, task, in_time))

    def interrupt(self, task: T) -> None:
        """Wakes a task whose wait is interruptible. Its steps must not park it again.

        They go on when the task gets the turn, so that waking many tasks schedules no actions.
        """
        if not (task.is_parked and task.is_interruptible):
            return
        if task.failed_at == self.now:
            self.wake(task)
            return
        task.wait, task.is_parked, task.was_interrupted = None, False, True
        self._make_ready(task)
        if self.changed is not None:
            self.changed.add(task)

    def pause(self, task: T, delay: int) -> Steps[None]:
        """Lets time pass within a task's steps. The task waits for nothing, so nothing wakes it."""
        self.after(delay, partial(self._resume, task, True))
        yield

    def defer_while_frozen(self, task: Task, action: Action) -> bool:
        """If the task is frozen, returns True and runs the action when it thaws."""
        if self.now < task.frozen_until < math.inf:
            self.after(int(task.frozen_until) - self.now, action)
        return self.now < task.frozen_until

    def _expire(self, task: T) -> None:
        def retry() -> None:
            if task.timer is timer:
                self._expire(task)

        timer = task.timer
        if not self.defer_while_frozen(task, retry):
            self._time_out(task)

    def _time_out(self, task: T) -> None:
        self.wake(task, in_time=False)

    def proceed(self, task: T, steps: Steps[object] | None = None, sent: object = None) -> None:
        """Runs the steps, if any, until they yield. A task that is not parked then is ready."""
        if steps is not None and not self._run_steps(task, steps, sent):
            return
        if task.is_parked or not task.alive:
            return
        if task.failed_at == self.now:
            self.after(1, lambda: self._make_ready(task) if task.alive else None)
        else:
            self._make_ready(task)

    def _run_steps(self, task: T, steps: Steps[object], sent: object) -> bool:
        """Returns whether they have finished."""
        task.steps = steps
        try:
            steps.send(sent)
        except StopIteration as finished:
            task.steps, task.result = None, finished.value
            return True
        return False

    def _resume(self, task: T, in_time: bool) -> None:
        if task.alive:
            self._end_wait(task)
            self.proceed(task, task.steps, in_time)

    def _end_wait(self, task: T) -> None:
        task.wait = None
        if task.timer is not None:
            task.timer.cancel_deadline()
            task.timer = None
        if self.changed is not None:
            self.changed.add(task)

    def choose(self) -> T | None:
        """Takes the task that is to run next from the ready queue. `dispatch` must follow."""
        if (process := self.keeps_turn) is not None:
            self.keeps_turn = None
            if process.ready:
                self.ready.discard(process.tasks[0])
                return self._choose_thread(process)
        if self.ready.newcomers:
            self.ready.sort()
        ready = self.ready.last_first
        if not ready or (place := self.choices.turn(ready, self)) is None:
            return None
        task = ready.pop(-1 - place)
        return task if task.process is None else self._choose_thread(task.process)

    def _choose_thread(self, process: Process[T]) -> T:
        main, ready = process.tasks[0], process.ready
        about = ThreadChoice(main.index, tuple(ready))
        task = ready.pop(self.choices.pick(len(ready), Topic.THREAD, about))
        if ready:
            self.ready.add(main)
            self.ready.sort()
        return task

    def dispatch(self, task: T) -> bool:
        """Returns whether the chosen task has the turn. If not, it will be ready again shortly."""
        if not task.was_interrupted:
            return True
        task.was_interrupted = False
        if task.steps is not None or task.timer is not None:
            self._end_wait(task)
            if task.steps is not None:
                self._run_steps(task, task.steps, True)
        if task.failed_at == self.now:
            self.proceed(task)
            return False
        return True

    def kill(self, task: T) -> None:
        """The task gets no further turn. Its steps are closed once the running action is over."""
        task.alive = task.is_parked = False
        if (process := task.process) is not None and task in process.ready:
            process.ready.remove(task)
        if process is None or not process.ready:
            self.ready.discard(task if process is None else process.tasks[0])
        self.call_next(partial(self._close, task))

    def _close(self, task: T) -> None:
        self._end_wait(task)
        if task.steps is not None:
            task.steps.close()
            task.steps = None

"""Giving real time to tasks that are outside the engine, before virtual time moves on.

No timeout fires while a rank's main thread is at work or waits for the outside world, whether it
does so itself or through another thread. Any other thread, such as a server's, gets a limited time.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable

from emulator.comm.protocol import Elapsed, Message, Releaser, Sleep, Wake
from emulator.comm.world import RankTask, World
from emulator.engine import threads
from emulator.engine.long_turns import CHECK_INTERVAL, LongTurn, communicates, has_work
from emulator.engine.progress import SilenceMonitor
from emulator.kernel.real_time import monotonic
from emulator.kernel.tasks import Steps
from emulator.model.job import JobOptions
from emulator.model.trace.waits import NoProgress
from emulator.model.units import SECOND

# These are in real seconds.
_TIME_TO_WAKE = 0.02  # for a process whose rank or helper may just have written to its pipe
_LONGEST_WAIT_FOR_A_SLEEP = 1.0
_IDLE_BEFORE_DEADLOCK = 2.0

_SIDE_BY_SIDE = (
    "Ranks or their threads ran side by side while one was blocked or busy outside "
    "torch.distributed (on a pipe, a socket or the like), so this run may not repeat exactly."
)
_ASSUMPTION = (
    "In rank {}, {} was blocked or busy outside dryrank's view. After {:.3g} s of real time, "
    "dryrank assumed that nothing depended on it. To wait longer, use --outside-wait SECONDS."
)
_MOST_ASSUMPTIONS = 3


class TasksOutside:
    def __init__(
        self,
        world: World,
        options: JobOptions,
        silence: SilenceMonitor,
        serve_note: Callable[[RankTask, Message], None],
    ) -> None:
        self.aside: dict[RankTask, LongTurn] = {}
        self.overdue: list[RankTask] = []  # past the wall-clock limit
        self.turns_beside = 0  # taken while any task was aside
        self._world, self._options, self._silence = world, options, silence
        self._serve_note = serve_note
        self._given: defaultdict[RankTask, float] = defaultdict(float)  # real seconds
        self._given_up_on: dict[RankTask, str] = {}  # with the assumption that this was
        self._served_ranks: set[RankTask] = set()  # that a thread which is no task has woken
        self._waited_at, self._waited = -1, 0.0  # a virtual time, and the real seconds spent at it
        self._retried_at = -1
        self.admit_helpers: Callable[[], bool] = bool  # returns whether any has come

    def set_aside(self, turn: LongTurn) -> Steps[list[Message]]:
        world, task = self._world, turn.task
        wait, began, before = turn.as_wait(world), monotonic(), (self.turns_beside, world.now)
        self.aside[task] = turn
        if task.background is not None:
            task.background.was_outside = True
        yield from world.block(task, wait)
        if task.background is None:
            if wait.subject is not NoProgress.LOCKED:
                task.real_seconds += monotonic() - began
            if before != (self.turns_beside, world.now):
                self._note_side_by_side(task)
        self._note_messages(task, turn.messages)
        return turn.messages

    def _note_messages(self, task: RankTask, messages: list[Message]) -> None:
        self.note_effects(task, messages)
        if communicates(messages):
            task.main.real_seconds, self._silence.since = 0, monotonic()
            if task.owner is not None:
                self._given.pop(task, None)

    def note_effects(self, task: RankTask, messages: list[Message]) -> None:
        """A thread that has run in real time only changes the run if it reaches another task."""
        if (thread := task.background) is None:
            return
        has_communicated = communicates(messages)
        thread.has_communicated |= has_communicated
        if thread.was_outside and (has_communicated or Wake in map(type, messages)):
            self._given.pop(task, None)
            self._note_side_by_side(task)

    def _note_side_by_side(self, task: RankTask) -> None:
        if len(self._world.ranks) > 1 or task.process is not None:
            self._world.trace.deterministic = False
            self._world.notice(_SIDE_BY_SIDE)

    def _listeners(self) -> list[RankTask]:
        """Returns the parked tasks that a thread which is no task may wake."""
        waits = self._world.thread_waits.items()
        return [task for task, releaser in waits if releaser is not Releaser.TASK]

    def has_work_beside(self, running: RankTask) -> bool:
        """Whether another rank's thread is back. The running rank's come by its own connection."""
        for task, turn in self.aside.items():
            if task.background is not None and task.main is not running.main:
                turn.receive(0)
                if turn.is_over and has_work(turn.messages[-1]):
                    return True
        return False

    def may_need_real_time(self) -> bool:
        tasks = [*self.aside, *self._listeners()]
        return any(self._given[it] < self._allowance(it) or self._is_awaited(it) for it in tasks)

    def wait(self, next_time: float) -> bool:
        """Returns whether something has happened, so that virtual time must not pass."""
        world = self._world
        if not (self.aside or world.thread_waits):
            return False
        tasks = [*self.aside, *self._listeners()]
        if not tasks:
            return False
        if self._waited_at != world.now:
            self._waited_at, self._waited = world.now, 0
        is_last_chance = world.next_deadline() <= next_time
        patience = {task: self._patience(task, next_time, is_last_chance) for task in tasks}
        began = monotonic()
        try:
            while True:
                waited = monotonic() - began
                # The last task to run may have only just released one that seems deadlocked.
                is_late = is_last_chance and waited > _IDLE_BEFORE_DEADLOCK
                hopeful = [task for task in tasks if not (is_late and self._is_deadlocked(task))]
                left = max([patience[task] - waited for task in hopeful] + [0])
                if self._receive(tasks, min(left, CHECK_INTERVAL)) or self.admit_helpers():
                    return True
                self.overdue += [task for task in tasks if self._becomes_overdue(task, waited)]
                if left == 0 or self.overdue:
                    return False
                self._silence.check()
        finally:
            self._waited += monotonic() - began
            for task in tasks:
                self._given[task] += min(monotonic() - began, patience[task])
                self._note_whether_given_up(task)

    def _receive(self, tasks: list[RankTask], seconds: float) -> bool:
        """Serves what they have sent. Returns whether there was anything.

        Without real time to give, a thread that only polls is left waiting, or it would always be
        back before the clock could move.
        """
        for task in tasks:
            if (turn := self.aside.get(task)) is None:
                notes = threads.receive(task, seconds / len(tasks))
            else:
                turn.receive(seconds / len(tasks))
                if turn.is_over and not has_work(turn.messages[-1]):
                    if not seconds:
                        continue
                    self._waited += CHECK_INTERVAL  # for the turn in which it polls again
                    self._given[task] += CHECK_INTERVAL
                if turn.is_over:
                    del self.aside[task]
                    self._world.wake(task)
                    return True
                notes = [note for note in turn.messages if type(note) is not Elapsed]
                turn.messages = [note for note in turn.messages if type(note) is Elapsed]
            if notes:
                self._note_messages(task, notes)
                if Wake in map(type, notes):
                    self._note_side_by_side(task)
                    if turn is None:
                        self._served_ranks.add(task.main)
                for note in notes:
                    self._serve_note(task, note)
                return True
        return False

    def _patience(self, task: RankTask, next_time: float, is_last_chance: bool) -> float:
        """Returns how many real seconds the task gets before the clock moves to `next_time`."""
        world, turn = self._world, self.aside.get(task)
        gap = (next_time - world.now) / SECOND
        if not self._is_awaited(task):
            return max(min(gap - self._waited, self._allowance(task) - self._given[task]), 0)
        if is_last_chance and not (turn and turn.releaser is Releaser.TASK):
            return math.inf
        if not is_last_chance and self._is_only_a_ranks_sleep(task, next_time):
            gap = min(gap, _LONGEST_WAIT_FOR_A_SLEEP)
        shares_pipes = task.main.owner or task.main.helpers
        if not is_last_chance and shares_pipes and turn and turn.releaser is Releaser.TASK:
            gap = min(gap, _TIME_TO_WAKE)
        return max(gap - self._waited, 0)

    def _is_only_a_ranks_sleep(self, task: RankTask, next_time: float) -> bool:
        """Other threads' sleeps take their full time, or a progress bar would use up timeouts."""
        if not self._world.has_threads:
            return True
        sleeps = (rank.sleep for rank in self._world.ranks if rank.sleep and not rank.sleep.awaited)
        own_timeouts = (it.sleep for it in task.tasks if it.sleep and it.sleep.awaited)
        return _ends_at(sleeps, next_time) and not _ends_at(own_timeouts, next_time)

    def _is_awaited(self, task: RankTask) -> bool:
        """Whether the task is a main thread, or one that a rank may well be waiting for."""
        if task not in self.aside:
            has_a_pool = self._world.thread_waits.get(task) is Releaser.OWN_HELPER
            return (has_a_pool or task.main in self._served_ranks) and _may_hold_up_its_rank(task)
        if task.main.owner is not None:
            return self.aside[task].needs_another_rank
        if task.background is None or task.background.has_communicated:
            return True
        return _may_hold_up_its_rank(task) or (_polls(task.main) and not task.is_daemon)

    def _allowance(self, task: RankTask) -> float:
        """A rank that waits in torch.distributed is not waiting for the thread, which gets less."""
        return self._options.outside_wait / (5 if task.main.is_in_torch_distributed else 1)

    def _note_whether_given_up(self, task: RankTask) -> None:
        is_outside = task in self.aside or task in self._world.thread_waits
        allowance = self._allowance(task)
        if not is_outside or self._given[task] < allowance or self._is_awaited(task):
            return
        whom = "a thread from before the run"
        if task in self.aside and task.background is not None:
            whom = f"the thread {task.background.started.name!r}"
        whom = whom if task.main.owner is None else "a helper process"
        self._given_up_on.setdefault(task, _ASSUMPTION.format(task.index, whom, allowance))

    def _is_deadlocked(self, task: RankTask) -> bool:
        turn = self.aside.get(task)
        return bool(turn and turn.needs_another_rank and turn.idle_for() > _IDLE_BEFORE_DEADLOCK)

    def _becomes_overdue(self, task: RankTask, waited: float) -> bool:
        turn, limit = self.aside.get(task), self._options.wall_limit
        if task in self.overdue or (turn and turn.needs_another_rank):
            return False
        if turn is None or task.background is not None or task.owner is not None:
            return self._given[task] + waited > limit and self._is_awaited(task)
        return not (task.is_caller and turn.blocked is None) and monotonic() - turn.began > limit

    def retry_before_deadlock(self) -> bool:
        """A signal handler or native code may yet release a lock. Returns whether to go on."""
        world, waiting = self._world, list(self._world.thread_waits)
        if not waiting or self._retried_at == world.progressed_at:
            return False
        until = monotonic() + _IDLE_BEFORE_DEADLOCK / 4
        while monotonic() < until:
            if self._receive(waiting, CHECK_INTERVAL):
                return True
        self._retried_at = world.progressed_at
        for task in waiting:
            if task not in world.pollers:
                world.interrupt(task)
        return True

    def assumptions(self) -> list[str]:
        """Returns the assumptions on which an outcome other than `ok` may rest."""
        return list(dict.fromkeys(self._given_up_on.values()))[:_MOST_ASSUMPTIONS]


def _ends_at(sleeps: Iterable[Sleep], time: float) -> bool:
    return any(sleep.until == time for sleep in sleeps)


def _polls(task: RankTask) -> bool:
    return task.sleep is not None and task.sleep.repeats > 0 and task.sleep.awaited is None


def _may_hold_up_its_rank(task: RankTask) -> bool:
    """Whether the main thread waits for this one, or for something that any thread may release."""
    last = task.chain_of_waits()[-1]
    return last is task or bool(last.wait and last.wait.on and last.wait.on.holder is None)

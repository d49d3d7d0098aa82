"""Giving real time to tasks that are outside the engine, before virtual time moves on.

No timeout fires while a rank's main thread is at work or waits for the outside world, whether it
does so itself or through another thread. Any other thread, such as a server's, gets a limited time.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable

from emulator.comm.protocol import Elapsed, Message, Releaser, Wake
from emulator.comm.world import RankTask, World
from emulator.engine import threads
from emulator.engine.long_turns import CHECK_INTERVAL, LongTurn, communicates
from emulator.engine.progress import SilenceMonitor
from emulator.kernel.real_time import monotonic
from emulator.kernel.tasks import Steps
from emulator.model.job import JobOptions
from emulator.model.trace.waits import NoProgress
from emulator.model.units import SECOND

# Both are in real seconds.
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
        self._retried_at = -1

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
        return [task for task, releaser in waits if releaser is not Releaser.OTHER_RANK]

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
                if self._receive(tasks, min(left, CHECK_INTERVAL)):
                    return True
                self.overdue += [task for task in tasks if self._becomes_overdue(task, waited)]
                if left == 0 or self.overdue:
                    return False
                self._silence.check()
        finally:
            for task in tasks:
                self._given[task] += min(monotonic() - began, patience[task])
                self._note_whether_given_up(task)

    def _receive(self, tasks: list[RankTask], seconds: float) -> bool:
        """Serves what they have sent. Returns whether there was anything."""
        for task in tasks:
            if (turn := self.aside.get(task)) is None:
                notes = threads.receive(task, seconds / len(tasks))
            else:
                turn.receive(seconds / len(tasks))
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
                for note in notes:
                    self._serve_note(task, note)
                return True
        return False

    def _patience(self, task: RankTask, next_time: float, is_last_chance: bool) -> float:
        """Returns how many real seconds the task gets before the clock moves to `next_time`."""
        world, turn = self._world, self.aside.get(task)
        gap = (next_time - world.now) / SECOND
        if not self._is_awaited(task):
            return min(gap, max(self._allowance(task) - self._given[task], 0))
        if is_last_chance:
            return gap if turn and turn.releaser is Releaser.OTHER_RANK else math.inf
        # The sleeps of other threads, such as a progress bar's, must not use up the timeouts.
        is_a_ranks_sleep = not world.has_threads or any(
            rank.sleep and rank.sleep.until == next_time and not rank.sleep.awaited
            for rank in world.ranks
        )
        is_a_timeout = any(other.sleep and other.sleep.until == next_time for other in task.tasks)
        is_capped = is_a_ranks_sleep and not (is_a_timeout and task.main.wait and task.main.wait.on)
        return min(gap, _LONGEST_WAIT_FOR_A_SLEEP) if is_capped else gap

    def _is_awaited(self, task: RankTask) -> bool:
        """Whether the task is a main thread, or one that a rank may well be waiting for."""
        main, thread = task.main, task.background
        if task in self.aside:
            if thread is None or thread.has_communicated:
                return True
            if main.sleep and main.sleep.repeats and not (main.sleep.awaited or task.is_daemon):
                return True
        elif self._world.thread_waits[task] is not Releaser.OWN_HELPER:
            return False
        last = main.chain_of_waits()[-1]
        return last is task or bool(last.wait and last.wait.on and last.wait.on.holder is None)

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
        self._given_up_on.setdefault(task, _ASSUMPTION.format(task.index, whom, allowance))

    def _is_deadlocked(self, task: RankTask) -> bool:
        turn = self.aside.get(task)
        return bool(turn and turn.needs_another_rank and turn.idle_for() > _IDLE_BEFORE_DEADLOCK)

    def _becomes_overdue(self, task: RankTask, waited: float) -> bool:
        turn, limit = self.aside.get(task), self._options.wall_limit
        if task in self.overdue or (turn and turn.needs_another_rank):
            return False
        if turn is None or task.background is not None:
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

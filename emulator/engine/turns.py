"""Letting one task run at a time, and setting aside one that does not answer."""

from __future__ import annotations

import math
import typing

from emulator.comm.protocol import Message, Releaser, Reply, Request, ThreadStarted, Unblocked
from emulator.comm.world import RankTask, World
from emulator.engine import threads
from emulator.engine.long_turns import (
    CHECK_INTERVAL,
    COMMUNICATION,
    IDLE_BEFORE_ASIDE,
    LongTurn,
    communicates,
    has_work,
)
from emulator.engine.memory_guard import MemoryGuard
from emulator.engine.outside import TasksOutside
from emulator.engine.overlap import Overlap
from emulator.engine.progress import SilenceMonitor
from emulator.kernel.real_time import monotonic
from emulator.kernel.tasks import Steps
from emulator.model.job import Job
from emulator.model.trace.waits import RankWait
from emulator.model.units import to_seconds

_LONGEST_TURN = 60.0  # real seconds
_NEVER = 1 << 62
_MAY_NEED_A_THREAD = Releaser.OWN_HELPER, Releaser.UNKNOWN
_ENDS_A_TURN = frozenset(typing.get_args(Request)) - {Unblocked}


class StillRunning:
    """Takes the place of the request in the messages of a task that must be set aside."""


class Turns:
    """A task that blocks on something outside the engine is set aside, and the others go on."""

    def __init__(
        self, world: World, job: Job, silence: SilenceMonitor, outside: TasksOutside
    ) -> None:
        self.running: RankTask | None = None
        self._world, self._wall_limit, self._silence = world, job.options.wall_limit, silence
        self._memory = MemoryGuard(job)
        self._outside, self._overlap = outside, Overlap(world, outside.aside)
        self._horizon = 0
        self._began = self._only_daemons_since = monotonic()
        self._stuck_since = self._began  # when a thread that is no daemon last did more than poll
        self._reply = Reply(0, 0)  # with which the running task was resumed
        self._long_turns: dict[RankTask, LongTurn] = {}  # that are not aside yet

    def set_horizon(self, task: RankTask) -> None:
        """Decides until when the task that was chosen may sleep without telling the engine."""
        world, outside = self._world, self._outside
        others = world.ready.last_first  # all of them, since choosing has just sorted the queue
        self._horizon = world.now
        if outside.aside or world.thread_waits:
            outside.turns_beside += 1
            if outside.may_need_real_time():
                return
        if not (others or world.pollers):
            self._horizon = int(min(world.next_time(), _NEVER))
        if task.is_polling and all(map(_only_polls, others)):
            # Tasks that poll would take a turn for each sleep, to no purpose. So each may get ahead
            # of the others, by a hundredth of the time for which nothing has happened.
            ahead = world.now + (world.now - world.progressed_at) // 100
            self._horizon = max(self._horizon, int(min(ahead, world.next_time_ignoring_polls())))

    def begin(self, task: RankTask) -> None:
        """Lets the task run. `finish` must follow."""
        rank, thread = (task, 0) if task.background is None else (task.main, task.thread)
        completions = rank.completions or ()
        self._reply = Reply(self._world.now, self._horizon, completions, task.result, thread)
        rank.completions = task.result = task.sleep = None
        if task.signals:
            self._reply, task.signals = self._reply._replace(signals=task.signals), ()
        self.running, self._began = task, monotonic()
        if not ((thread or rank.owner) and task.is_daemon):
            self._only_daemons_since = self._began
            if not task.is_polling:
                self._stuck_since = self._began
        if task in self._overlap.early_replies:
            self._overlap.give_turn(task, self._reply)
        else:
            task.host.resume(self._reply)

    def is_late(self) -> bool:
        return monotonic() - self._began > CHECK_INTERVAL

    def finish(self, task: RankTask) -> list[typing.Any]:
        """Returns the running task's notes, followed by its request or by `StillRunning`."""
        receive = self._receive_overlapping if self._overlap.cores else threads.receive
        world, messages = self._world, receive(task, CHECK_INTERVAL)
        last, is_over = type(messages[-1]) if messages else None, True
        if last not in _ENDS_A_TURN:
            messages, is_over = self._wait_out(task, messages)
        self._memory.check()
        self.running, rank = None, task
        if world.choices.on_turn:
            world.choices.on_turn(task.index, self._reply, messages)
        if task.background is not None:
            self._outside.note_effects(task, messages)
            rank = task.main
        if task.is_polling and last in COMMUNICATION and not task.is_daemon:
            self._stuck_since = self._began
        if is_over and (last in COMMUNICATION or not world.runs_user_code):
            rank.real_seconds, self._silence.since = 0, self._began
        elif not world.runs_user_code or communicates(messages):
            rank.real_seconds, self._silence.since = 0, monotonic()
        else:
            rank.real_seconds += monotonic() - self._began
            self._silence.check()
        return messages if is_over else [*messages, StillRunning()]

    def _receive_overlapping(self, task: RankTask, seconds: float) -> list[typing.Any]:
        messages = threads.receive(task, self._overlap.delay)
        if messages and isinstance(messages[-1], Request):
            return messages
        self._overlap.start_ranks_after(task)
        return messages + threads.receive(task, seconds)

    def waits_in_mid_turn(self) -> dict[RankTask, RankWait]:
        turns = list(self._outside.aside.values())
        if (task := self.running) is not None:
            turns.append(self._long_turns.get(task) or LongTurn(task))
        return {turn.task: turn.as_wait(self._world) for turn in turns}

    def have_only_daemons_run(self) -> bool:
        return monotonic() - self._only_daemons_since > IDLE_BEFORE_ASIDE

    def is_past_wall_limit(self, task: RankTask) -> bool:
        """Daemon threads may communicate for ever, while all the others are stuck or poll."""
        if not self._world.runs_user_code:  # a scenario's loops always end
            return False
        if task.is_daemon and monotonic() - self._stuck_since > self._wall_limit:
            return True
        return task.main.real_seconds > self._wall_limit and not task.main.is_parent

    def _wait_out(self, task: RankTask, received: list[Message]) -> tuple[list[Message], bool]:
        """Waits until the turn is over (True), or the task should be set aside (False)."""
        turn = self._long_turns[task] = LongTurn(task)
        turn.add(received)
        while True:
            is_unblocked = turn.is_over and isinstance(turn.messages[-1], Unblocked)
            if is_unblocked and not self._is_too_long(turn):
                # The task was never set aside, so the run goes on as if it had not blocked at all.
                is_polling = (
                    not has_work(turn.messages.pop()) and turn.releaser in _MAY_NEED_A_THREAD
                )
                turn.is_over, turn.blocked = False, None
                task.host.resume(Reply(self._world.now, self._world.now, thread=task.thread))
                if is_polling and task.process is not None:
                    break  # or it would keep its rank's other threads from running
            elif turn.is_over or self._should_set_aside(turn):
                break
            turn.receive(CHECK_INTERVAL)
            self._outside.admit_helpers()
            self._silence.check()
            self._memory.check()
        if turn.is_over:
            del self._long_turns[task]
        messages, turn.messages = turn.messages, []
        return messages, turn.is_over

    def _should_set_aside(self, turn: LongTurn) -> bool:
        if self._world.is_stopped:  # by the arrival of a process that the run cannot take
            return True
        if _serves_the_outside(turn.task):
            return monotonic() - turn.began > CHECK_INTERVAL
        if turn.idle_for() > self._longest_idle_time(turn):
            return True
        return self._is_too_long(turn) or (self._is_in_the_way(turn) and turn.may_be_spinning())

    def _longest_idle_time(self, turn: LongTurn) -> float:
        """Returns the real seconds for which a blocked task keeps its turn."""
        task = turn.task
        if turn.releaser is Releaser.DATA_LOADER:
            return math.inf
        if turn.releaser is Releaser.TASK or self._is_another_thread_back(turn):
            return CHECK_INTERVAL
        if turn.releaser is Releaser.UNKNOWN or task.background is not None:
            return IDLE_BEFORE_ASIDE
        if task.has_emulated_children:
            return IDLE_BEFORE_ASIDE
        # It waits for a child, which may in turn wait for one of the rank's threads.
        others = (self._seconds_until_due(other) for other in task.tasks if other is not task)
        return max(min(others, default=math.inf), IDLE_BEFORE_ASIDE)

    def _seconds_until_due(self, task: RankTask) -> float:
        if task.sleep is not None:
            return to_seconds(task.sleep.until - self._world.now)
        return 0 if task.wait is None or task.is_in_torch_distributed else math.inf

    def _is_another_thread_back(self, turn: LongTurn) -> bool:
        """Whether a thread that ran in real time needs a turn, perhaps to answer this one."""
        return (
            any(has_work(other.early_request) for other in turn.task.tasks)
            or ThreadStarted in map(type, turn.messages)
            or self._outside.has_work_beside(turn.task)
        )

    def _is_too_long(self, turn: LongTurn) -> bool:
        longest = min(_LONGEST_TURN, self._wall_limit / 2)
        limit = longest if self._is_in_the_way(turn) else self._wall_limit
        return monotonic() - turn.began > limit

    def _is_in_the_way(self, turn: LongTurn) -> bool:
        """Whether anything but a timeout could happen if the task were set aside."""
        world = self._world
        notes = turn.messages[:-1] if turn.is_over else turn.messages
        if notes or world.ready or self._outside.aside or turn.task.background:
            return True
        return not world.is_only_a_deadline(world.next_time())

    def set_aside(self, task: RankTask) -> Steps[list[Message]]:
        """Parks a task that is still running. Returns the rest of its turn's messages."""
        return self._outside.set_aside(self._long_turns.pop(task))


def _only_polls(rank: RankTask) -> bool:
    return all(task.is_polling for task in (rank.process.ready if rank.process else (rank,)))


def _serves_the_outside(task: RankTask) -> bool:
    thread = task.background
    return thread is not None and thread.was_outside and not thread.has_communicated

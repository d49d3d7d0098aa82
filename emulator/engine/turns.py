"""Letting one rank run at a time, and waiting in real time for those that do not answer."""

from __future__ import annotations

import math
import typing
from dataclasses import dataclass, field

from emulator.comm.protocol import (
    Await,
    AwaitSiblings,
    BlockedOutside,
    BlockingPost,
    Connect,
    JoinGroup,
    Message,
    OpenStore,
    Post,
    Releaser,
    Reply,
    Request,
    StoreCall,
    Unblocked,
)
from emulator.comm.world import RankTask, World
from emulator.engine.progress import SilenceMonitor
from emulator.kernel.real_time import monotonic
from emulator.kernel.tasks import Steps
from emulator.model.source import CallSite
from emulator.model.trace.waits import NoProgress, RankWait
from emulator.model.units import SECOND

# All of these are in real seconds.
CHECK_INTERVAL = 0.02
_IDLE_BEFORE_ASIDE = {Releaser.OTHER_RANK: 0.02, Releaser.UNKNOWN: 1.0}
_BUSY_BEFORE_ASIDE = 5.0  # for a rank that seems to spin until another changes something
_LONGEST_TURN = 60.0
_LONGEST_WAIT_FOR_A_SLEEP = 1.0
_IDLE_BEFORE_DEADLOCK = 2.0

_NEVER = 1 << 62
_COMMUNICATION = frozenset(
    {Post, BlockingPost, Await, Connect, JoinGroup, OpenStore, StoreCall, AwaitSiblings}
)
_ENDS_A_TURN = frozenset(typing.get_args(Request)) - {Unblocked}


class StillRunning:
    """Takes the place of the request in the messages of a rank that must be set aside."""


def _communicates(messages: list[Message]) -> bool:
    return not _COMMUNICATION.isdisjoint(map(type, messages))


@dataclass(eq=False)
class _LongTurn:
    """A turn that has not ended promptly."""

    rank: RankTask
    began: float = field(default_factory=monotonic)
    busy_at: float = field(default_factory=monotonic)
    sampled_at: float = field(default_factory=monotonic)
    parked: BlockedOutside | None = None
    messages: list[Message] = field(default_factory=list)
    is_over: bool = False

    @property
    def releaser(self) -> Releaser:
        return self.parked.releaser if self.parked else Releaser.UNKNOWN

    @property
    def needs_another_rank(self) -> bool:
        has_timeout = self.parked is not None and self.parked.has_timeout
        return self.releaser is Releaser.OTHER_RANK and not has_timeout

    def receive(self, seconds: float) -> None:
        self.add(self.rank.host.receive(seconds))

    def add(self, messages: list[Message]) -> None:
        for message in messages:
            if isinstance(message, BlockedOutside):
                self.parked = message
            else:
                self.messages.append(message)
                self.is_over = isinstance(message, Request)
        if not self.is_over and (messages or not self.rank.host.is_idle()):
            self.busy_at = monotonic()

    def idle_for(self) -> float:
        return monotonic() - self.busy_at

    def is_deadlocked(self) -> bool:
        return self.needs_another_rank and self.idle_for() > _IDLE_BEFORE_DEADLOCK

    def may_be_spinning(self) -> bool:
        if self.parked or monotonic() - self.sampled_at < _BUSY_BEFORE_ASIDE:
            return False
        self.sampled_at = monotonic()
        return self.rank.host.may_be_spinning()

    def as_wait(self, world: World) -> RankWait:
        if self.needs_another_rank:
            stall = NoProgress.LOCKED
        elif self.parked or self.idle_for() > _IDLE_BEFORE_ASIDE[Releaser.UNKNOWN] / 2:
            stall = NoProgress.OUTSIDE
        else:
            stall = NoProgress.SPINNING
        site = self.parked.site if self.parked else CallSite(self.rank.host.stack())
        return world.new_wait(self.rank, stall, site)


class Turns:
    """A rank that blocks on something outside the engine is set aside, and the others go on."""

    def __init__(self, world: World, wall_limit: float, silence: SilenceMonitor) -> None:
        self.running: RankTask | None = None
        self.aside: dict[RankTask, _LongTurn] = {}
        self.overdue: list[RankTask] = []  # past the wall-clock limit
        self._world, self._wall_limit, self._silence = world, wall_limit, silence
        self._horizon = 0
        self._began = 0.0
        self._reply = Reply(0, 0)  # with which the running rank was resumed
        self._long_turns: dict[RankTask, _LongTurn] = {}  # that are not aside yet
        self._turns_beside = 0  # taken while any rank was aside

    def set_horizon(self, rank: RankTask) -> None:
        """Decides until when the rank that was chosen may sleep without telling the engine."""
        world = self._world
        others = world.ready.last_first  # all of them, since choosing has just sorted the queue
        self._horizon = world.now
        if self.aside:
            self._turns_beside += 1
            return
        if not (others or world.pollers):
            self._horizon = int(min(world.next_time(), _NEVER))
        if rank.is_polling and all(other.is_polling for other in others):
            # Ranks that poll would take a turn for each sleep, to no purpose. So each may get ahead
            # of the others, by a hundredth of the time for which nothing has happened.
            ahead = world.now + (world.now - world.progressed_at) // 100
            self._horizon = max(self._horizon, int(min(ahead, world.next_time_ignoring_polls())))

    def begin(self, rank: RankTask) -> None:
        """Lets the rank run. `finish` must follow."""
        self._reply = Reply(self._world.now, self._horizon, rank.completions or (), rank.result)
        rank.completions = rank.result = rank.sleep = None
        self.running, self._began = rank, monotonic()
        rank.host.resume(self._reply)

    def is_late(self) -> bool:
        return monotonic() - self._began > CHECK_INTERVAL

    def finish(self, rank: RankTask) -> list[typing.Any]:
        """Returns the running rank's notes, followed by its request or by `StillRunning`."""
        world, messages = self._world, rank.host.receive(CHECK_INTERVAL)
        last, is_over = type(messages[-1]) if messages else None, True
        if last not in _ENDS_A_TURN:
            messages, is_over = self._wait_out(rank, messages)
        self.running = None
        if world.choices.on_turn:
            world.choices.on_turn(rank.index, self._reply, messages)
        if is_over and (last in _COMMUNICATION or not world.runs_user_code):
            rank.real_seconds, self._silence.since = 0, self._began
        elif not world.runs_user_code or _communicates(messages):
            rank.real_seconds, self._silence.since = 0, monotonic()
        else:
            rank.real_seconds += monotonic() - self._began
            self._silence.check()
        return messages if is_over else [*messages, StillRunning()]

    def waits_in_mid_turn(self) -> list[RankWait]:
        turns = list(self.aside.values())
        if (rank := self.running) is not None:
            turns.append(self._long_turns.get(rank) or _LongTurn(rank))
        return [turn.as_wait(self._world) for turn in turns]

    def is_past_wall_limit(self, rank: RankTask) -> bool:
        return rank.real_seconds > self._wall_limit and not rank.is_parent

    def _wait_out(self, rank: RankTask, received: list[Message]) -> tuple[list[Message], bool]:
        """Waits until the turn is over (True), or the rank should be set aside (False)."""
        turn = self._long_turns[rank] = _LongTurn(rank)
        turn.add(received)
        while True:
            is_unparked = turn.is_over and isinstance(turn.messages[-1], Unblocked)
            if is_unparked and not self._is_too_long(turn):
                # The rank was never set aside, so the run goes on as if it had not blocked at all.
                turn.messages.pop()
                turn.is_over, turn.parked = False, None
                rank.host.resume(Reply(self._world.now, self._world.now))
            elif turn.is_over or self._should_set_aside(turn):
                break
            turn.receive(CHECK_INTERVAL)
            self._silence.check()
        if turn.is_over:
            del self._long_turns[rank]
        messages, turn.messages = turn.messages, []
        return messages, turn.is_over

    def _should_set_aside(self, turn: _LongTurn) -> bool:
        if turn.idle_for() > _IDLE_BEFORE_ASIDE.get(turn.releaser, math.inf):
            return True
        return self._is_too_long(turn) or (self._is_in_the_way(turn) and turn.may_be_spinning())

    def _is_too_long(self, turn: _LongTurn) -> bool:
        longest = min(_LONGEST_TURN, self._wall_limit / 2)
        limit = longest if self._is_in_the_way(turn) else self._wall_limit
        return monotonic() - turn.began > limit

    def _is_in_the_way(self, turn: _LongTurn) -> bool:
        """Whether anything but a timeout could happen if the rank were set aside."""
        world = self._world
        notes = turn.messages[:-1] if turn.is_over else turn.messages
        if notes or world.ready or self.aside:
            return True
        return not world.is_only_a_deadline(world.next_time())

    def set_aside(self, rank: RankTask) -> Steps[list[Message]]:
        """Parks a rank that is still running. Returns the rest of its turn's messages."""
        world = self._world
        turn = self.aside[rank] = self._long_turns.pop(rank)
        wait, began, before = turn.as_wait(world), monotonic(), (self._turns_beside, world.now)
        yield from world.block(rank, wait)
        if wait.subject is not NoProgress.LOCKED:
            rank.real_seconds += monotonic() - began
        if len(world.ranks) > 1 and before != (self._turns_beside, world.now):
            world.trace.deterministic = False
            world.notice(
                "Ranks ran side by side while one was blocked or busy outside torch.distributed "
                "(on a lock, a queue or the like), so this run may not repeat exactly."
            )
        if _communicates(turn.messages):
            rank.real_seconds, self._silence.since = 0, monotonic()
        return turn.messages

    def wait_for_ranks_aside(self, next_time: float) -> bool:
        """Gives them real time before virtual time moves on. Returns whether one has come back.

        No timeout fires while a rank is at work or waits for the outside world.
        """
        if not self.aside:
            return False
        turns, began = self.aside.values(), monotonic()
        limit = (next_time - self._world.now) / SECOND
        if not (is_last_chance := self._world.is_only_a_deadline(next_time)):
            limit = min(limit, _LONGEST_WAIT_FOR_A_SLEEP)
        elif any(turn.releaser is not Releaser.OTHER_RANK for turn in turns):
            limit = math.inf
        while True:
            # The last rank to run may have only just released one of them.
            has_waited = is_last_chance and monotonic() - began > _IDLE_BEFORE_DEADLOCK
            is_deadlock = has_waited and all(turn.is_deadlocked() for turn in turns)
            left = 0 if is_deadlock else max(began + limit - monotonic(), 0)
            for turn in turns:
                turn.receive(min(left, CHECK_INTERVAL / len(turns)))
                if turn.is_over:
                    del self.aside[turn.rank]
                    self._world.wake(turn.rank)
                    return True
            self.overdue += [turn.rank for turn in turns if self._becomes_overdue(turn)]
            if left == 0 or self.overdue:
                return False
            self._silence.check()

    def _becomes_overdue(self, turn: _LongTurn) -> bool:
        is_busy_parent = turn.rank.is_parent and turn.parked is None
        if turn.needs_another_rank or is_busy_parent or turn.rank in self.overdue:
            return False
        return monotonic() - turn.began > self._wall_limit

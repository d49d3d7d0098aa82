"""Letting one rank run at a time, and waiting in real time for those that do not answer."""

from __future__ import annotations

import math
import typing
from dataclasses import dataclass, field

from emulator.comm.protocol import (
    Await,
    AwaitSiblings,
    BlockingPost,
    Connect,
    JoinGroup,
    Message,
    OpenStore,
    Parked,
    Post,
    Releaser,
    Reply,
    Request,
    StoreCall,
    Stride,
    Unparked,
)
from emulator.comm.world import RankState, Steps, World
from emulator.engine.progress import Silence
from emulator.kernel.real_time import monotonic
from emulator.model.source import Site
from emulator.model.trace.records import Stall, Wait
from emulator.model.units import SECOND

# All in real seconds.
_LOOK_EVERY = 0.02
_IDLE_BEFORE_HANDING_ON = {Releaser.OTHER_RANK: 0.02, Releaser.UNKNOWN: 1.0}
_BUSY_BEFORE_HANDING_ON = 5.0  # for a rank that looks as if it spins on another
_LONGEST_TURN = 60.0
_LONGEST_WAIT_FOR_A_SLEEP = 1.0
_IDLE_BEFORE_DEADLOCK = 2.0

_NEVER = 1 << 62
_COMMUNICATION = frozenset(
    {Post, BlockingPost, Await, Connect, JoinGroup, OpenStore, StoreCall, AwaitSiblings}
)
_REQUESTS = frozenset(typing.get_args(Request))


@dataclass(eq=False)
class _Turn:
    rank: RankState
    began: float = field(default_factory=monotonic)
    busy_at: float = field(default_factory=monotonic)
    sampled_at: float = field(default_factory=monotonic)
    parked: Parked | None = None
    messages: list[Message] = field(default_factory=list)
    over: bool = False

    @property
    def releaser(self) -> Releaser:
        return self.parked.releaser if self.parked else Releaser.UNKNOWN

    @property
    def needs_help(self) -> bool:
        has_timeout = self.parked is not None and self.parked.has_timeout
        return self.releaser is Releaser.OTHER_RANK and not has_timeout

    def listen(self, seconds: float) -> None:
        self.hear(self.rank.host.receive(seconds))

    def hear(self, heard: list[Message]) -> None:
        for message in heard:
            if isinstance(message, Parked):
                self.parked = message
            else:
                self.messages.append(message)
                self.over = isinstance(message, Request)
        if not self.over and (heard or not self.rank.host.is_idle()):
            self.busy_at = monotonic()

    def idle_for(self) -> float:
        return monotonic() - self.busy_at

    def may_be_spinning(self) -> bool:
        if self.parked or monotonic() - self.sampled_at < _BUSY_BEFORE_HANDING_ON:
            return False
        self.sampled_at = monotonic()
        return self.rank.host.may_be_spinning()

    def as_a_wait(self, world: World) -> Wait:
        is_blocked = self.parked or self.idle_for() > _IDLE_BEFORE_HANDING_ON[Releaser.UNKNOWN] / 2
        stall = Stall.LOCKED if self.needs_help else Stall.OUTSIDE if is_blocked else Stall.SPINNING
        site = self.parked.site if self.parked else Site(self.rank.host.stack())
        return world.wait_for(self.rank, stall, site)


class Turns:
    """A rank that blocks on something outside the engine is set aside, and the others go on."""

    def __init__(self, world: World, wall_limit: float, silence: Silence) -> None:
        self._world = world
        self._silence = silence
        self._wall_limit = wall_limit
        self._aside: dict[RankState, _Turn] = {}
        self._carried: dict[RankState, _Turn] = {}
        self._horizon = 0
        self._running: RankState | None = None
        self._long_turn: _Turn | None = None  # of the running rank
        self._turns_taken = 0  # while any rank was aside
        self.overdue: list[RankState] = []  # past the wall-clock limit

    def grant(self, next_event: float) -> bool:
        """Give the turn to one of the ready ranks, if there are any."""
        if rank := self.choose(next_event):
            self.give(rank)
        return rank is not None

    def choose(self, next_event: float) -> RankState | None:
        """The rank that is to play next, which leaves the line."""
        world = self._world
        ready = world.ready.last_first()
        if not ready or (place := world.choices.turn(world, next_event)) is None:
            return None
        rank = ready.pop(-1 - place)[1]
        is_alone = not (ready or self._aside or world.pollers)
        self._horizon = int(min(next_event, _NEVER)) if is_alone else world.now
        if self._aside:
            self._turns_taken += 1
        elif rank.is_polling and all(other.is_polling for _, other in ready):
            # Ranks that poll would take a turn for each sleep, to no purpose. So each may get ahead
            # of the others, by a hundredth of the time for which nothing has happened.
            ahead = world.now + (world.now - world.progressed) // 100
            self._horizon = max(self._horizon, int(min(ahead, world.next_time_but_polls())))
        return rank

    def give(self, rank: RankState) -> None:
        assert rank.turn is not None
        rank.turn.succeed()
        rank.turn = None

    def forget(self, rank: RankState) -> None:
        if rank.turn is not None:
            self._world.ready.remove(rank.index)
        self._aside.pop(rank, None)

    def play(self, rank: RankState, answer: object) -> tuple[list[Message], bool]:
        """Run the rank. Unless what it said is its whole turn, `wait_aside` gives the rest."""
        completions, rank.completions = rank.completions, []
        self._running, began = rank, monotonic()
        rank.host.resume(reply := Reply(self._world.now, self._horizon, completions, answer))
        said = rank.host.receive(_LOOK_EVERY)
        if len(said) == 2 and type(said[0]) is Post and type(said[1]) is Await:  # as most are
            self._running, rank.real_seconds, self._silence.since = None, 0, began
            if witness := self._world.choices.witness:
                witness(rank.index, reply, said)
            return said, True
        kinds = set(map(type, said))
        is_whole = not kinds.isdisjoint(_REQUESTS)
        if not is_whole or Parked in kinds or Unparked in kinds:
            said, is_whole = self._sit_out(_Turn(rank), said)
            kinds = set(map(type, said))
        self._running = self._long_turn = None
        if witness := self._world.choices.witness:
            witness(rank.index, reply, said)
        if kinds.isdisjoint(_COMMUNICATION) and self._world.runs_user_code:
            rank.real_seconds += monotonic() - began
            self._silence.check()
        else:
            rank.real_seconds, self._silence.since = 0, monotonic()
        return said, is_whole

    def waits_outside(self) -> list[Wait]:
        """Where the ranks are that are in the middle of a turn."""
        turns = list(self._aside.values())
        if self._running is not None:
            turns.append(self._long_turn or _Turn(self._running))
        return [turn.as_a_wait(self._world) for turn in turns]

    def is_past_the_limit(self, rank: RankState) -> bool:
        return rank.real_seconds > self._wall_limit and not rank.is_parent

    def is_aside(self, rank: RankState) -> bool:
        return rank in self._aside

    def _sit_out(self, turn: _Turn, heard: list[Message]) -> tuple[list[Message], bool]:
        self._long_turn = turn
        turn.hear(heard)
        while True:
            is_unparked = turn.over and isinstance(turn.messages[-1], Unparked)
            if is_unparked and not self._is_too_long(turn):
                # It was never set aside, so the run goes on as if it had not parked at all.
                turn.messages.pop()
                turn.over, turn.parked = False, None
                turn.rank.host.resume(Reply(self._world.now, self._world.now))
            elif turn.over or self._should_hand_on(turn):
                break
            turn.listen(_LOOK_EVERY)
            self._silence.check()
        if not turn.over:
            self._carried[turn.rank] = turn
        said, turn.messages = turn.messages, []
        return said, turn.over

    def _should_hand_on(self, turn: _Turn) -> bool:
        if turn.idle_for() > _IDLE_BEFORE_HANDING_ON.get(turn.releaser, math.inf):
            return True
        return self._is_too_long(turn) or (self._is_in_the_way(turn) and turn.may_be_spinning())

    def _is_too_long(self, turn: _Turn) -> bool:
        longest = min(_LONGEST_TURN, self._wall_limit / 2)
        limit = longest if self._is_in_the_way(turn) else self._wall_limit
        return monotonic() - turn.began > limit

    def _is_in_the_way(self, turn: _Turn) -> bool:
        """Whether anything but a timeout could happen if the rank handed on."""
        world = self._world
        if turn.messages[: len(turn.messages) - turn.over] or world.ready or self._aside:
            return True
        return not world.is_final(world.next_time())

    def wait_aside(self, rank: RankState) -> Steps[list[Message]]:
        world = self._world
        turn = self._aside[rank] = self._carried.pop(rank)
        wait, began, before = turn.as_a_wait(world), monotonic(), (self._turns_taken, world.now)
        yield from world.block(rank, wait)
        if wait.subject is not Stall.LOCKED:
            rank.real_seconds += monotonic() - began
        if len(world.ranks) > 1 and before != (self._turns_taken, world.now):
            world.trace.deterministic = False
            world.notice(
                "Ranks ran side by side while one was blocked or busy outside torch.distributed "
                "(on a lock, a queue or the like), so this run may not repeat exactly."
            )
        if not set(map(type, turn.messages)).isdisjoint(_COMMUNICATION):
            rank.real_seconds, self._silence.since = 0, monotonic()
        return turn.messages

    def wait_for_those_aside(self, next_time: float) -> bool:
        """Give them real time before virtual time moves on. True if one came back.

        No timeout fires while a rank is at work or waits for the outside world.
        """
        if not self._aside:
            return False
        ahead = (next_time - self._world.now) / SECOND
        is_final, began = self._world.is_final(next_time), monotonic()
        if not is_final:
            ahead = min(ahead, _LONGEST_WAIT_FOR_A_SLEEP)
        elif any(turn.releaser is not Releaser.OTHER_RANK for turn in self._aside.values()):
            ahead = math.inf
        while True:
            # The last rank to run may have just released one of them.
            is_deadlock = is_final and monotonic() - began > _IDLE_BEFORE_DEADLOCK
            hopeless = is_deadlock and all(map(_is_lost, self._aside.values()))
            left = 0 if hopeless else max(began + ahead - monotonic(), 0)
            for rank, turn in self._aside.items():
                turn.listen(min(left, _LOOK_EVERY / len(self._aside)))
                if turn.over:
                    del self._aside[rank]
                    rank.wake()
                    return True
            self.overdue += filter(self._is_overdue, self._aside)
            if left == 0 or self.overdue:
                return False
            self._silence.check()

    def _is_overdue(self, rank: RankState) -> bool:
        turn = self._aside[rank]
        has_other_business = rank.is_parent and turn.parked is None
        is_past = monotonic() - turn.began > self._wall_limit
        return is_past and not (turn.needs_help or has_other_business or rank in self.overdue)


def _is_lost(turn: _Turn) -> bool:
    return turn.needs_help and turn.idle_for() > _IDLE_BEFORE_DEADLOCK


class TurnsOfGenerators(Turns):
    """Their turns are always whole, and take no real time to speak of."""

    def play(self, rank: RankState, answer: object) -> tuple[list[Message], bool]:
        completions, rank.completions = rank.completions, []
        rank.host.resume(reply := Reply(self._world.now, 0, completions, answer))
        said = rank.host.receive(0)
        if witness := self._world.choices.witness:
            *notes, last = said
            whole = last.in_full(reply.now) if isinstance(last, Stride) else [last]
            witness(rank.index, reply, notes + whole)
        return said, True

"""Letting one rank run at a time. The only part of the engine that knows real time."""

from __future__ import annotations

import math
import typing
from dataclasses import dataclass, field

from emulator.engine.messages import (
    Await,
    Connect,
    JoinGroup,
    Listen,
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
from emulator.engine.real_time import monotonic
from emulator.engine.world import Rank, Steps, World
from emulator.trace.records import Stall
from emulator.trace.source import Site
from emulator.trace.units import SECOND

# All in real seconds.
_LOOK_EVERY = 0.02
_IDLE_BEFORE_HANDING_ON = {Releaser.OTHER_RANK: 0.02, Releaser.UNKNOWN: 1.0}
_LONGEST_WAIT_FOR_A_SLEEP = 1.0
_IDLE_BEFORE_DEADLOCK = 2.0

_NEVER = 1 << 62
_COMMUNICATION = frozenset({Post, Await, Connect, JoinGroup, OpenStore, StoreCall, Listen})
_REQUESTS = frozenset(typing.get_args(Request))


@dataclass(eq=False)
class _Turn:
    rank: Rank
    began: float = field(default_factory=monotonic)
    busy_at: float = field(default_factory=monotonic)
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


class Turns:
    """A rank that blocks on something outside the engine is set aside, and the others go on."""

    def __init__(self, world: World, wall_limit: float) -> None:
        self._world = world
        self._wall_limit = wall_limit
        self._aside: dict[Rank, _Turn] = {}
        self._carried: dict[Rank, _Turn] = {}
        self._horizon = 0
        self.running: Rank | None = None

    def grant(self, next_event: float) -> bool:
        """Give the turn to one of the ready ranks, if there are any."""
        if rank := self.choose(next_event):
            self.give(rank)
        return rank is not None

    def choose(self, next_event: float) -> Rank | None:
        """The rank that is to play next, which leaves the line."""
        world = self._world
        ready = world.ready.last_first()
        if not ready or (place := world.choices.turn(world, next_event)) is None:
            return None
        rank = ready.pop(-1 - place)[1]
        is_alone = not (ready or self._aside or world.pollers)
        self._horizon = int(min(next_event, _NEVER)) if is_alone else world.now
        return rank

    def give(self, rank: Rank) -> None:
        assert rank.turn is not None
        rank.turn.succeed()
        rank.turn = None

    def forget(self, rank: Rank) -> None:
        if rank.turn is not None:
            self._world.ready.remove(rank.index)
        self._aside.pop(rank, None)

    def play(self, rank: Rank, answer: object) -> tuple[list[Message], bool]:
        """Run the rank. Unless what it said is its whole turn, `wait_aside` gives the rest."""
        completions, rank.completions = rank.completions, []
        self.running, began = rank, monotonic()
        rank.host.resume(reply := Reply(self._world.now, self._horizon, completions, answer))
        said = rank.host.receive(_LOOK_EVERY)
        if len(said) == 2 and type(said[0]) is Post and type(said[1]) is Await:  # as most are
            self.running, rank.real_seconds = None, 0
            if witness := self._world.choices.witness:
                witness(rank.index, reply, said)
            return said, True
        kinds = set(map(type, said))
        is_whole = not kinds.isdisjoint(_REQUESTS)
        if not is_whole or Parked in kinds or Unparked in kinds:
            said, is_whole = self._sit_out(_Turn(rank), said)
            kinds = set(map(type, said))
        self.running = None
        if witness := self._world.choices.witness:
            witness(rank.index, reply, said)
        is_silent = kinds.isdisjoint(_COMMUNICATION)
        rank.real_seconds = rank.real_seconds + monotonic() - began if is_silent else 0
        return said, is_whole

    def is_past_the_limit(self, rank: Rank) -> bool:
        return rank.real_seconds > self._wall_limit and not rank.is_parent

    def is_aside(self, rank: Rank) -> bool:
        return rank in self._aside

    def _sit_out(self, turn: _Turn, heard: list[Message]) -> tuple[list[Message], bool]:
        turn.hear(heard)
        while True:
            is_unparked = turn.over and isinstance(turn.messages[-1], Unparked)
            if is_unparked and monotonic() - turn.began < self._wall_limit / 2:
                # It was never set aside, so the run goes on as if it had not parked at all.
                turn.messages.pop()
                turn.over, turn.parked = False, None
                turn.rank.host.resume(Reply(self._world.now, self._world.now))
            elif turn.over or self._should_hand_on(turn):
                break
            turn.listen(_LOOK_EVERY)
        if not turn.over:
            self._carried[turn.rank] = turn
        said, turn.messages = turn.messages, []
        return said, turn.over

    def _should_hand_on(self, turn: _Turn) -> bool:
        # Even a busy rank may be waiting for another, in a loop that looks for a file.
        overdue = monotonic() - turn.began > self._wall_limit / 2
        return overdue or turn.idle_for() > _IDLE_BEFORE_HANDING_ON.get(turn.releaser, math.inf)

    def wait_aside(self, rank: Rank) -> Steps[list[Message]]:
        world = self._world
        turn = self._aside[rank] = self._carried.pop(rank)
        is_blocked = turn.parked or turn.idle_for() > _IDLE_BEFORE_HANDING_ON[Releaser.UNKNOWN] / 2
        stall = Stall.LOCKED if turn.needs_help else Stall.OUTSIDE if is_blocked else Stall.SPINNING
        site = turn.parked.site if turn.parked else Site(rank.host.stack())
        began = monotonic()
        yield from world.block(rank, world.wait_for(rank, stall, site))
        if stall is not Stall.LOCKED:
            rank.real_seconds += monotonic() - began
        if len(world.ranks) > 1:
            world.trace.deterministic = False
            world.notice(
                "Ranks ran side by side while one was blocked outside torch.distributed (on a "
                "lock, a queue or the like), so this run may not repeat exactly."
            )
        return turn.messages

    def wait_for_those_aside(self, next_time: float) -> bool:
        """Give them real time before virtual time moves on. True if one came back.

        Virtual time would otherwise reach a timeout while a rank is merely busy elsewhere.
        """
        if not self._aside:
            return False
        ahead = (next_time - self._world.now) / SECOND
        is_final = next_time < self._world.next_event() or ahead == math.inf
        began = monotonic()
        until = began + (ahead if is_final else min(ahead, _LONGEST_WAIT_FOR_A_SLEEP))
        while True:
            # The last rank to run may have just released one of them.
            is_deadlock = is_final and monotonic() - began > _IDLE_BEFORE_DEADLOCK
            hopeless = all(self._is_lost(turn, is_deadlock) for turn in self._aside.values())
            left = 0 if hopeless else max(until - monotonic(), 0)
            for rank, turn in self._aside.items():
                turn.listen(min(left, _LOOK_EVERY / len(self._aside)))
                if turn.over:
                    del self._aside[rank]
                    rank.wake()
                    return True
            if left == 0:
                return False

    def _is_lost(self, turn: _Turn, nobody_can_help: bool) -> bool:
        has_other_business = turn.rank.is_parent and turn.parked is None
        if monotonic() - turn.began > self._wall_limit and not has_other_business:
            return True
        return nobody_can_help and turn.needs_help and turn.idle_for() > _IDLE_BEFORE_DEADLOCK


class TurnsOfGenerators(Turns):
    """Their turns are always whole, and take no real time to speak of."""

    def play(self, rank: Rank, answer: object) -> tuple[list[Message], bool]:
        completions, rank.completions = rank.completions, []
        rank.host.resume(reply := Reply(self._world.now, 0, completions, answer))
        said = rank.host.receive(0)
        if witness := self._world.choices.witness:
            *notes, last = said
            whole = last.in_full(reply.now) if isinstance(last, Stride) else [last]
            witness(rank.index, reply, notes + whole)
        return said, True

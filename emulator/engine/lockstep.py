"""The short way through the engine for Gloo, while all ranks go from one collective to the next.

A turn that only makes a blocking collective is held back unheard. If every rank's turn is that
same call, and nothing else is going on, it needs no operation, wait or SimPy event for each member.
Otherwise the turns are heard after all, in their order and at the same instant. Choices, trace and
digest are the same either way.
"""

from __future__ import annotations

import math
from typing import Any

import simpy

from emulator.backends.gloo.delivery import Exchange
from emulator.comm.protocol import Await, Completion, Message, Post
from emulator.comm.transport import Transport
from emulator.comm.world import RankState, World
from emulator.engine.turns import Turns
from emulator.kernel.clock import Deadline
from emulator.model.trace.records import Call, Group, Wait

Turn = tuple[list[Message], bool]  # what a rank said, and whether that was all


class Lockstep:
    _group: Group
    _deadline: Deadline  # stands for the members' own

    def __init__(self, world: World, turns: Turns, transport: Transport) -> None:
        self._world = world
        self._turns = turns
        self._transport = transport
        self.aboard: dict[RankState, simpy.Event] = {}  # with what the rank's process waits for
        self._held: dict[RankState, Any] = {}  # their turns, in order
        self._first: Post | None = None
        self._next_time = math.inf
        self._endings: list[tuple[RankState, Call, Completion]] = []  # of the one under way

    def board(self, rank: RankState, turn: Turn) -> simpy.Event | None:
        """What to wait for first, if anything. It gives the turn to hear, or None for a new one."""
        is_held = self._hold(rank, turn)
        if not (is_held or self.aboard):
            return None
        event = self.aboard[rank] = simpy.Event(self._world.env)
        if not is_held:
            self._break_up((rank, turn))
        return event

    def take_turns(self) -> bool:
        """Until a collective sets off, or a rank needs the engine. False while one is under way."""
        if self._endings:
            return False
        turns = self._turns
        while not self._endings:
            rank = turns.choose(self._next_time)
            if rank is None:  # one that was in line has gone back to waiting
                self._break_up()
                break
            if rank not in self.aboard:
                turns.give(rank)
                break
            if not self._hold(rank, turn := turns.play(rank, None)):
                self._break_up((rank, turn))
                break
        return True

    def waits(self) -> dict[int, Wait]:
        """Of the ranks whose turns are held, for a run that is being interrupted."""
        found = {}
        for rank, ((post, request), _) in self._held.items():
            position = self._transport.position(rank, post.group)
            about = post.seq, post.signature, post.site, self._world.now
            call = Call(rank.index, self._group, position, *about)
            found[rank.index] = Wait(rank.index, call, request.site, request.since)
        return found

    def _hold(self, rank: RankState, turn: Turn) -> bool:
        if len(turn[0]) != 2:
            return False
        post, request = turn[0]
        if type(post) is not Post or type(request) is not Await:
            return False
        if (
            request.op != post.op
            or request.timeout
            or post.rejected
            or type(post.payload) is not tuple
        ):
            return False
        if (first := self._first) is None:
            if not self._begin(rank, post):
                return False
        elif post[1:4] != first[1:4] or post.timeout != first.timeout:  # group, seq and signature
            return False
        self._held[rank] = turn
        if len(self._held) == len(self._world.ranks):
            self._set_off()
        return True

    def _begin(self, rank: RankState, post: Post) -> bool:
        world = self._world
        if post.launch or not post.timeout or len(world.ready) + 1 < len(world.ranks):
            return False
        group = self._transport.group_at_rest(rank, post)
        if group is None or len(group.members) < len(world.ranks):
            return False
        if world.trace.failures or world.next_time() < math.inf:
            return False
        self._first, self._group, self._next_time = post, group, world.now + post.timeout
        self._deadline = world.deadline(post.timeout, lambda: None)
        return True

    def _take_the_held(self) -> dict[RankState, Any]:
        if self._first is not None:
            self._first, self._deadline.action, self._next_time = None, None, math.inf
        held, self._held = self._held, {}
        return held

    def _set_off(self) -> None:
        world, group, posted = self._world, self._group, []
        exchange, position_of = Exchange(len(group.members)), self._transport.position
        for rank, ((post, request), _) in self._take_the_held().items():
            rank.last_site = request.site if request.site.frames else post.site
            call = world.record_call(rank, group, position_of(rank, post.group), post)
            exchange.add(call.position, post.signature, post.parts)
            posted.append((rank, call, post.op))
        self._endings = [
            (rank, it, Completion(op, exchange.result(it.position))) for rank, it, op in posted
        ]
        world.traffic.carry(call, world.jitter(call), self._arrive)

    def _arrive(self) -> None:
        world, endings, self._endings = self._world, self._endings, []
        now, line_up, digest = world.now, world.ready.arrivals.append, world.digest.event
        for rank, call, completion in endings:
            call.ended = now
            digest(now, call.rank, completion.op, None)
            rank.completions.append(completion)
            line_up(rank.in_line)
        world.progress()

    def _break_up(self, *last: tuple[RankState, Turn]) -> None:
        for rank, turn in (*self._take_the_held().items(), *last):
            self.aboard.pop(rank).succeed(turn)
        while self.aboard:  # these are in line
            rank, event = self.aboard.popitem()
            rank.turn, rank.is_lined_up = event, True

"""The short way through the engine, for generators that only compute and make blocking collectives.

A rank that rides here has no kernel, wait or SimPy event of its own, which is most of what an
operation costs. Whatever needs to see those first calls `unload`, which builds them as if the rank
had gone the long way. Choices, trace and digest are the same either way.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field

from emulator.comm.communicators import Communicators, Seat
from emulator.comm.host import Strider
from emulator.comm.protocol import Completion, Post, Stride
from emulator.comm.streams import Started, Streams
from emulator.comm.world import RankState, Steps, World
from emulator.engine.turns import Turns
from emulator.kernel.choices import Topic
from emulator.kernel.clock import Deadline
from emulator.model.trace.records import Call, Stall, Wait

# With its place among deadlines, and the number of its group's last completed operation.
_Rider = tuple[Seat, Post, Call, int, int]


@dataclass(eq=False, slots=True)
class _Meeting:
    """One collective, all of whose members so far have made the very same call."""

    latest: Post
    size: int
    deadline: Deadline
    riders: list[_Rider] = field(default_factory=list)
    arrive: Callable[[], None] | None = None  # what ends it, if it was unloaded under way


def _are_alike(one: Post, other: Post) -> bool:
    return one.signature == other.signature and one.timeout == other.timeout


class Express:
    def __init__(
        self, world: World, turns: Turns, communicators: Communicators, streams: Streams
    ) -> None:
        self._world = world
        self._turns = turns
        self._seats = communicators.seats
        self._streams = streams
        self.aboard: dict[RankState, Stride] = {}  # with the last that each has asked for
        self._meetings: dict[tuple[int, int], _Meeting] = {}  # by group and number
        self._under_way: dict[_Meeting, None] = {}
        self._sleepers: dict[int, list[RankState]] = {}  # by when they wake
        self._is_steered = world.choices.is_steered
        self._has_set_off = False  # a meeting, in this round of turns
        world.unload, streams.before_meeting = self.unload, self._unload_the_meeting

    def board(self, rank: RankState, stride: Stride) -> bool:
        """False if the rank must go the long way."""
        world = self._world
        if world.trace.failures or self._is_steered:
            return False
        if (post := stride.post) is None:
            self._sleep(rank, world.now + stride.length)
        elif not self._join(rank, stride, post):
            return False
        self.aboard[rank] = stride
        return True

    def ride(self, rank: RankState) -> Steps[None]:
        """The rank's process stays here, for however many strides."""
        rank.turn = self._world.env.event()
        try:
            yield rank.turn
        finally:
            rank.leave_off_waiting()

    def take_turns(self) -> bool:
        """Until a rank needs the engine, or an operation sets off. False if none is ready."""
        world, aboard = self._world, self.aboard
        ready, pick, now = world.ready.last_first(), world.choices.pick, world.now
        was_any, self._has_set_off, turn = bool(ready), False, Topic.TURN
        while ready and not self._has_set_off:
            rank = ready.pop(-1 - pick(len(ready), turn))[1]
            if rank in aboard:
                host: Strider = rank.host  # type: ignore[assignment]
                if (stride := host.stride(now)) is not None:
                    if self.board(rank, stride):
                        continue
                    host.keep(stride)
                self._put_down(rank).is_lined_up = True
            self._turns.give(rank)
            break
        return was_any

    def _sleep(self, rank: RankState, until: int) -> None:
        if (sleepers := self._sleepers.get(until)) is None:
            sleepers = self._sleepers[until] = []
            self._world.after(until - self._world.now, functools.partial(self._wake, until))
        sleepers.append(rank)

    def _wake(self, time: int) -> None:
        self._world.ready.arrivals += [rank.in_line for rank in self._sleepers.pop(time, ())]

    def _join(self, rank: RankState, stride: Stride, post: Post) -> bool:
        world, seat, key = self._world, self._seats[rank.index][stride.group], stride.key
        meeting = self._meetings.get(key) or self._open(key, seat, post)
        if meeting is None:
            return False
        riders = meeting.riders
        is_last = len(riders) + 1 == meeting.size
        is_alike = post is meeting.latest or _are_alike(post, meeting.latest)
        if not is_alike or (is_last and not self._may_set_off(riders)):
            self._unload_the_meeting(key)
            return False
        if riders and post is meeting.latest:
            call = world.record_the_like(riders[-1][2], rank.index, seat.position)
        else:
            call, meeting.latest = world.record_call(rank, seat.group, seat.position, post), post
        call.started = world.now
        riders.append((seat, post, call, next(world.order), seat.completed))
        seat.enqueued = seat.completed = stride.number
        if stride.is_linked:
            self._streams.link(call, post)
        if is_last:
            self._set_off(self._meetings.pop(key))
        return True

    def _open(self, key: tuple[int, int], seat: Seat, post: Post) -> _Meeting | None:
        if post.timeout < 2 or self._streams.is_meeting(key):
            return None
        # Just before anyone would time out.
        unload = functools.partial(self._unload_the_meeting, key)
        deadline = self._world.deadline(post.timeout - 1, unload)
        meeting = self._meetings[key] = _Meeting(post, len(seat.group.members), deadline)
        return meeting

    def _may_set_off(self, riders: list[_Rider]) -> bool:
        network = self._world.network
        return not network.troubles or (bool(riders) and network.is_clear(riders[0][2]))

    def _set_off(self, meeting: _Meeting) -> None:
        world, self._has_set_off = self._world, True
        meeting.riders.sort(key=lambda rider: rider[2].position)
        self._under_way[meeting], first = None, meeting.riders[0][2]
        meeting.deadline.action = (
            self.unload if world.traffic.can_outlast_a_timeout(first) else None
        )
        world.traffic.carry(first, world.jitter(first), functools.partial(self._arrive, meeting))

    def _arrive(self, meeting: _Meeting) -> None:
        meeting.deadline.action = None
        if meeting.arrive is not None:
            meeting.arrive()
            return
        del self._under_way[meeting]
        world = self._world
        now, riders = world.now, meeting.riders
        for rider in riders:
            rider[2].ended = now
        world.digest.events([(now, call.rank, post.op, None) for _, post, call, _, _ in riders])
        world.ready.arrivals += [rider[0].rank.in_line for rider in riders]
        world.progress()

    def unload(self) -> None:
        """Every rank goes the long way from here, until its next stride."""
        if not self.aboard:
            return
        for key in list(self._meetings):
            self._unload_the_meeting(key)
        while self._under_way:
            meeting = self._under_way.popitem()[0]
            meeting.deadline.action = None
            meeting.arrive = self._streams.adopt_under_way(self._hand_over(meeting))
        while self._sleepers:
            until, sleepers = self._sleepers.popitem()
            for rank in sleepers:
                stride = self.aboard[rank]
                wait = Wait(rank.index, Stall.SLEEPING, stride.site, until - stride.length)
                self._put_down(rank).wait_on(wait)
                self._world.wake_at(rank, wait, until)
        for rank, stride in list(self.aboard.items()):  # these are in line
            self._put_down(rank).is_lined_up = True
            if stride.post is not None:
                rank.completions.append(Completion(stride.post.op))

    def _unload_the_meeting(self, key: tuple[int, int]) -> None:
        if (meeting := self._meetings.pop(key, None)) is not None:
            meeting.deadline.action = None
            self._streams.adopt_waiting(self._hand_over(meeting))

    def _hand_over(self, meeting: _Meeting) -> list[Started]:
        for seat, _, call, _, completed in meeting.riders:
            seat.completed = completed
            self._put_down(seat.rank).wait_on(Wait(call.rank, call, call.site, call.posted))
        return [rider[:4] for rider in meeting.riders]

    def _put_down(self, rank: RankState) -> RankState:
        rank.last_site = self.aboard.pop(rank).site
        return rank

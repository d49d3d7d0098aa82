"""The state that all parts of the engine share, and the ways in which a rank blocks."""

from __future__ import annotations

import math
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import simpy

from emulator.comm.host import Host
from emulator.comm.links.faults import Network
from emulator.comm.links.routes import Hops
from emulator.comm.links.traffic import Traffic
from emulator.comm.protocol import Completion, Post, Sleep
from emulator.comm.workloads import Workloads
from emulator.kernel.choices import Choices, Topic
from emulator.kernel.clock import Timeline
from emulator.kernel.ready_queue import Line
from emulator.model.borrowed_buffers import BorrowedBuffer
from emulator.model.faults.fault import FaultKind
from emulator.model.source import Site
from emulator.model.trace.digest import Digest
from emulator.model.trace.records import (
    PARENT,
    Call,
    Failure,
    Group,
    Subject,
    Trace,
    Wait,
    WaitSnapshot,
)
from emulator.model.trace.trimming import Trimmer
from emulator.model.units import MICROSECOND

T = TypeVar("T")
Steps = Generator[simpy.Event, Any, T]

_DELAYS = 4
DELAY_STEP = 50 * MICROSECOND


@dataclass(eq=False, slots=True)
class RankState:
    index: int
    host: Host
    is_parent: bool = False  # of the others
    alive: bool = True
    wait: Wait | None = None
    completions: list[Completion] = field(default_factory=list)
    wakes_on_completion: bool = False
    is_lined_up: bool = False
    last_site: Site | None = None
    failed_at: int = -1  # when one of its waits last failed
    frozen_until: float = 0
    polls: int = 0  # sleeps since anything last happened in the world
    sleep: Sleep | None = None  # that it is in
    is_polling: bool = False  # it has long done nothing but look and sleep
    polling_since: int = -1
    real_seconds: float = 0  # spent in its turns since it last communicated
    turn: simpy.Event | None = None  # that it waits for while it is in line
    in_line: tuple[int, RankState] = field(init=False, repr=False)
    _wakeup: simpy.Event | None = None

    def __post_init__(self) -> None:
        self.renumber(self.index)

    def renumber(self, index: int) -> None:
        self.index, self.in_line = index, (-index, self)

    def wait_on(self, wait: Wait) -> None:
        """What it awaited for its turn is now what wakes it."""
        self.wait, self._wakeup, self.turn, self.wakes_on_completion = wait, self.turn, None, True

    def leave_off_waiting(self) -> None:
        self.wait = self._wakeup = None

    def wake(self, in_time: bool = True) -> None:
        if self._wakeup is not None and not self._wakeup.triggered:
            self._wakeup.succeed(in_time)


class World(Timeline):
    def __init__(self, hosts: Sequence[Host], choices: Choices, start: int = 0) -> None:
        super().__init__(start)
        self.ranks = [RankState(index, host) for index, host in enumerate(hosts)]
        self.choices = choices
        self.trace = Trace(world=len(hosts), choices=choices.made, start=start)
        self.digest = Digest()
        self.network = Network()
        self.traffic: Traffic = Traffic(self)
        self.ready: Line[RankState] = Line()
        self.progressed = start  # when an operation last ended, a key was set or a rank left
        self.pollers: list[RankState] = []  # left asleep until then
        self.abort: Callable[[RankState, str], None] = lambda rank, last_words: None
        self.unload: Callable[[], None] = lambda: None  # see express.py
        self.moves_data = True
        self.trims = self.runs_user_code = True
        self.after_trimming: Callable[[], None] = lambda: None
        self.workloads = Workloads(self.trace)
        self._trimmer = Trimmer(self.trace)
        self._impasse: WaitSnapshot | None = None

    def start_over(self) -> None:
        """For another set of ranks. Time, the stores and the digest go on."""
        old = self.trace
        self.ranks, self.network, self._impasse = [], Network(), None
        self.trace = Trace(0, faults=old.faults, choices=old.choices, notices=old.notices)
        self.trace.deterministic, self.trace.cluster = old.deterministic, old.cluster
        self.trace.start_time = old.start_time
        self._trimmer, self.workloads = Trimmer(self.trace), Workloads(self.trace)

    def record_call(self, rank: RankState, group: Group, position: int, post: Post) -> Call:
        call = Call(rank.index, group, position, post.seq, post.signature, post.site, self.now)
        call.continues, call.marks, group.timeout = post.continues, post.marks, post.timeout
        self.trace.calls.append(call)
        lent = post.payload.fingerprint if isinstance(post.payload, BorrowedBuffer) else None
        self.digest.call(call, post.parts, lent)
        if self.runs_user_code:
            self.workloads.post(call, post.timeout)
        if len(self.trace.calls) > self.trace.room:
            self.trim()
        return call

    def record_the_like(self, model: Call, rank: int, position: int) -> Call:
        """For a member that posts just what another has, with no data and no marks."""
        call = Call(rank, model.group, position, model.seq, model.signature, model.site, self.now)
        self.trace.calls.append(call)
        self.digest.call(call, ())
        if len(self.trace.calls) > self.trace.room:
            self.trim()
        return call

    def trim(self) -> None:
        if not self.trims:
            self.trace.room = math.inf
        elif self._trimmer.trim():
            self.clear_away()
            self.after_trimming()

    def jitter(self, call: Call) -> int:
        """What a transfer takes beyond its least."""
        return self.choices.pick(_DELAYS, Topic.DELAY, call) * DELAY_STEP

    def pause(self, delay: int) -> simpy.Event:
        return self.env.timeout(delay)

    def block(
        self,
        rank: RankState,
        wait: Wait,
        patience: int | None = None,
        wakes_on_completion: bool = False,
    ) -> Steps[bool]:
        """Until the rank is woken (True), or its patience runs out (False)."""
        rank.wait, rank.wakes_on_completion = wait, wakes_on_completion
        rank.last_site = wait.site
        rank._wakeup = wakeup = simpy.Event(self.env)
        deadline = None
        if patience is not None:
            deadline = self.deadline(patience, lambda: self._expire(rank))
        try:
            return (yield wakeup) is not False
        finally:
            rank.wait = rank._wakeup = None
            if deadline is not None:
                deadline.action = None

    def _expire(self, rank: RankState) -> None:
        wakeup = rank._wakeup
        if not self.put_off(rank, lambda: self._expire(rank) if rank._wakeup is wakeup else None):
            self.impasse()  # while the rank still counts as waiting
            rank.wake(in_time=False)

    def put_off(self, rank: RankState, action: Callable[[], None]) -> bool:
        """A frozen rank notices nothing, not even its timeouts, until it thaws."""
        if self.now < rank.frozen_until < math.inf:
            self.after(int(rank.frozen_until) - self.now, action)
        return self.now < rank.frozen_until

    def get_across(
        self, rank: RankState, hops: Hops, wait: Wait, patience: int | None
    ) -> Steps[bool]:
        """Block while these links are down or slow. False if the rank's patience runs out."""
        delays = True
        while obstacle := self.network.obstacle(hops, self.now, delays):
            delays &= obstacle.injection.fault.kind is not FaultKind.DELAY
            self.trace.holdups[wait.subject] = obstacle.injection
            while self.now < obstacle.until:
                if obstacle.until < math.inf:
                    self.wake_at(rank, wait, int(obstacle.until))
                left = None if patience is None else max(wait.since + patience - self.now, 0)
                if not (yield from self.block(rank, wait, left)):
                    return False
        self.release(wait.subject)
        return True

    def release(self, subject: Subject) -> None:
        if subject in self.trace.holdups:
            self.trace.releases[subject] = self.now

    def wake_at(self, rank: RankState, wait: Wait, time: int, is_a_poll: bool = False) -> None:
        after = self.after_a_poll if is_a_poll else self.after
        after(max(time - self.now, 0), lambda: rank.wake() if rank.wait is wait else None)

    def wait_for(self, rank: RankState, subject: Subject, site: Site) -> Wait:
        return Wait(rank.index, subject, site, self.now)

    def progress(self) -> None:
        self.progressed = self.now
        if self.pollers:
            self.wake_pollers()

    def wake_pollers(self) -> None:
        while self.pollers:
            self.pollers.pop().wake()

    def complete(self, rank: RankState, completion: Completion) -> None:
        self.progress()
        rank.completions.append(completion)
        wakeup = rank._wakeup
        if not rank.wakes_on_completion or wakeup is None or wakeup.triggered:
            return
        if rank.failed_at == self.now:
            rank.wake()
        else:
            # The usual case, worth a short cut: one event both wakes it and gives it the turn.
            rank.wait = rank._wakeup = None
            rank.is_lined_up, rank.turn = True, wakeup
            self.ready.arrivals.append(rank.in_line)

    def line_up(self, rank: RankState) -> simpy.Event:
        """Triggers when the rank is given the turn."""
        rank.turn = simpy.Event(self.env)
        self.ready.arrivals.append(rank.in_line)
        return rank.turn

    def impasse(self) -> WaitSnapshot:
        """Who waits for what. Failures of the same instant share the picture before the first."""
        if self._impasse is None or self._impasse.time != self.now:
            self.unload()
            waits = {rank.index: rank.wait for rank in self.ranks if rank.wait is not None}
            self._impasse = WaitSnapshot(self.now, waits)
        return self._impasse

    def fail(
        self,
        wait: Wait,
        message: str | None,
        closed_by: int | None = None,
        follows: Failure | None = None,
    ) -> Failure:
        failure = Failure(wait, self.impasse(), message, closed_by, follows)
        self.trace.failures.append(failure)
        if wait.rank != PARENT:
            self.ranks[wait.rank].failed_at = self.now
        self.digest.event(self.now, wait.rank, "failure")
        return failure

    def notice(self, text: str) -> None:
        if text not in self.trace.notices:
            self.trace.notices.append(text)

"""The engine for a program that starts its own ranks.

The parent takes turns like a rank, but has no number unless it joins a group itself. Its children
are numbered as they are started, and from 0 again once all have ended.
"""

from __future__ import annotations

import os
import re
import signal
from collections.abc import Callable
from dataclasses import dataclass, field

from emulator.comm import protocol
from emulator.comm.host import Host
from emulator.comm.protocol import SIGNALS, Completion, Reaped
from emulator.comm.world import RankState, Steps
from emulator.engine.engine import Engine
from emulator.engine.generation import Generation
from emulator.engine.process_waits import Listeners
from emulator.kernel.choices import Choices
from emulator.model.job import Job
from emulator.model.source import Error
from emulator.model.trace.records import PARENT, End, Status, Trace, WaitSnapshot
from emulator.model.units import MILLISECOND

_TIME_TO_EXIT = MILLISECOND  # in which ranks that fail alike can all do so


@dataclass(eq=False)
class _Child:
    spawn: protocol.Spawn
    rank: RankState
    traps: set[int] = field(default_factory=set)  # the signals that it handles
    code: int | None = None


class SpawningEngine(Engine):
    def __init__(
        self, job: Job, parent: Host, adopt: Callable[[protocol.Spawn], Host], choices: Choices
    ) -> None:
        super().__init__(job, [], choices)
        self._adopt = adopt
        self._parent = RankState(PARENT, parent, is_parent=True)
        self._start(self._parent)
        self._children: dict[RankState, _Child] = {}  # the living
        self._newcomers: list[_Child] = []
        self._listeners = Listeners(self._world, job.wall_limit)
        self._holds_time_back = self._wait_for_the_outside
        self.generations = [Generation(self._world.trace)]

    def run(self) -> Trace:
        try:
            self._go_on()
        finally:
            self._take_stock()
        return self._world.trace

    def is_of_use_to_the_parent(self) -> bool:
        """Whether it holds a store. Safe to ask from its thread while it has the turn."""
        return any(handle.rank is self._parent for handle in self._servers.handles.values())

    def _hear(self, rank: RankState, said: list[protocol.Message]) -> Steps[object]:
        signals: list[protocol.Signal] = []
        request = said.pop() if said and isinstance(said[-1], protocol.Request) else None
        for note in said:
            match note:
                case protocol.Spawn():
                    self._newcomers.append(_Child(note, RankState(PARENT, self._adopt(note))))
                case protocol.Signal():
                    signals.append(note)
                case protocol.SignalHandlerSet(number, is_trapped):
                    traps = self._children[rank].traps
                    traps.add(number) if is_trapped else traps.discard(number)
                case protocol.ExitCodeRead():
                    self._world.trace.was_heeded = True
                case protocol.SiblingsNotified():
                    self._listeners.stir(is_news=not rank.is_polling)
                case protocol.CloseGroup() | protocol.Drop() if rank.index == PARENT:
                    pass  # left from when it was a rank, of an earlier generation
                case _:
                    yield from super()._hear(rank, [note])
        if rank is self._parent:
            self._number_the_newcomers(request)
            self._send(signals)
        return (yield from super()._hear(rank, [] if request is None else [request]))

    def _answer(self, rank: RankState, request: protocol.Message) -> Steps[object]:
        match request:
            case protocol.AwaitSiblings():
                return (yield from self._listeners.listen(rank, request))
            case protocol.RegisterRank():
                self._children[rank].traps.add(signal.SIGINT)
                return rank.index, len(self._world.ranks)
            case protocol.CollectGenerations():
                self._take_stock()
                taken, self.generations = self.generations, self.generations[-1:]
                return taken
            case protocol.Exit(error, code):
                if (child := self._children.get(rank)) and child.code is None:
                    child.code = _exit_code(error) if code is None else code
                self._end(rank, End(Status.FAILED if error else Status.FINISHED, self._now, error))
                return None
            case protocol.JoinGroup(enrolment) | protocol.RegisterGroup(enrolment):
                if enrolment.is_default and enrolment.position != rank.index:
                    self._world.notice(
                        "Processes are numbered in the order in which they were started, which "
                        "in this run is not the order of their ranks."
                    )
        return (yield from super()._answer(rank, request))

    @property
    def _now(self) -> int:
        return self._world.now

    def _number_the_newcomers(self, request: protocol.Message | None) -> None:
        world, parent = self._world, self._parent
        members = [child.rank for child in self._newcomers]
        is_alone = parent.index != PARENT and not self._children
        if is_alone and members and not self._newcomers[0].spawn.is_from_a_rank:
            self._record_end(parent, End(Status.FINISHED, self._now))
            parent.renumber(PARENT)
        if parent.index == PARENT and _is_joining(request, len(members)):
            members.insert(0, parent)
        if members and world.ranks and not any(r.alive and r.index != PARENT for r in world.ranks):
            self._begin_a_generation()
        for rank in members:
            rank.renumber(len(world.ranks))
            world.ranks.append(rank)
            if rank is not parent:
                self._start(rank)
        world.trace.world = len(world.ranks)
        self._children |= {child.rank: child for child in self._newcomers}
        self._newcomers.clear()
        self.generations[-1].hosts = [rank.host for rank in world.ranks]

    def _begin_a_generation(self) -> None:
        self._take_stock()
        self._world.start_over()
        self._connect_the_parts()
        self.generations.append(Generation(self._world.trace))

    def _take_stock(self) -> None:
        generation = self.generations[-1]
        self._close_the_books()
        if not generation.dismissed:
            generation.last_seen = self._whereabouts_of_the_children()

    def _whereabouts_of_the_children(self) -> WaitSnapshot | None:
        waits = {rank.index: rank.wait for rank in self._children if rank.wait}
        return WaitSnapshot(self._now, waits) if waits else None

    def _wait_for_the_outside(self, next_time: float) -> bool:
        if self._listeners.wait_for_helpers(next_time):
            return True
        return self._turns.wait_for_those_aside(next_time)

    def _send(self, signals: list[protocol.Signal]) -> None:
        by_op = {child.spawn.op: child for child in self._children.values()}
        fatal: dict[_Child, int] = {}
        for op, number in signals:
            if (child := by_op.get(op)) is None:
                continue
            if number not in child.traps:
                fatal.setdefault(child, number)
            elif self._turns.is_aside(child.rank):
                os.kill(child.spawn.pid, number)
            else:
                self._world.complete(child.rank, Completion(SIGNALS, news=number, is_interim=True))
        for child, number in fatal.items():
            child.code = -number
            self._dismiss(child.rank, number)

    def _dismiss(self, rank: RankState, number: int) -> None:
        generation, wait = self.generations[-1], rank.wait
        if not self._has_a_wait_been_fatal():  # or else the parent only acts as a launcher
            if not generation.dismissed:
                generation.last_seen = self._whereabouts_of_the_children()
            name, frames = signal.Signals(number).name, wait.site.frames if wait else ()
            generation.dismissed[rank.index] = Error(name, signal.strsignal(number) or "", frames)
        self._cut_off(rank, End(Status.KILLED, self._now, wait=wait))

    def _has_a_wait_been_fatal(self) -> bool:
        trace = self._world.trace
        return bool(trace.failures) and any(e.status is Status.FAILED for e in trace.ends.values())

    def _end(self, rank: RankState, end: End, abruptly: bool = False) -> None:
        if rank is self._parent:
            for orphan in list(self._children):
                self._dismiss(orphan, signal.SIGKILL)
        super()._end(rank, end, abruptly)
        self._listeners.stir()  # its pipes have closed
        if (child := self._children.pop(rank, None)) is not None:
            rank.host.stop()
            code = _exit_code(end.error) if child.code is None else child.code
            reaped = Completion(child.spawn.op, news=Reaped(code))
            self._world.after(_TIME_TO_EXIT, lambda: self._world.complete(self._parent, reaped))

    def _record_end(self, rank: RankState, end: End) -> None:
        if rank.index == PARENT:
            self._world.trace.parent = end
        else:
            super()._record_end(rank, end)

    def _give_up(self) -> bool:
        if self._listeners.take_a_last_look():
            return False
        super()._give_up()
        self._leave_the_parent_stuck()
        return True

    def _run_out_of_time(self) -> None:
        super()._run_out_of_time()
        self._leave_the_parent_stuck()

    def _leave_the_parent_stuck(self) -> None:
        if self._parent.index == PARENT and self._parent.alive:
            self._record_end(self._parent, End(Status.STUCK, self._now, wait=self._parent.wait))


def _is_joining(request: protocol.Message | None, newcomers: int) -> bool:
    """Whether the parent is about to be a rank itself."""
    if isinstance(request, protocol.OpenStore):
        counts_itself = request.is_server and newcomers > 0 and request.world_size == newcomers + 1
        return request.site.api == "init_process_group" or counts_itself
    return isinstance(request, protocol.JoinGroup | protocol.RegisterGroup)


def _exit_code(error: Error | None) -> int:
    """Of a process that ended without giving one."""
    if error is None:
        return 0
    if error.type in signal.Signals.__members__:
        return -signal.Signals[error.type]
    status = re.search(r"-?\d+", error.message) if error.type == "Exit" else None
    return int(status[0]) % 256 if status else 1

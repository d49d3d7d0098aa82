"""The engine for a program that starts its own ranks.

The parent takes turns like a rank, but has no number unless it joins a group itself. Its children
are numbered as they are started, and from 0 again once all have ended.
"""

from __future__ import annotations

import signal
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from emulator.comm import protocol
from emulator.comm.host import Host
from emulator.comm.protocol import Completion, Reaped
from emulator.comm.world import RankTask
from emulator.engine.engine import Engine
from emulator.engine.generation import Generation
from emulator.engine.process_waits import SiblingWaits
from emulator.kernel.choices import Choices
from emulator.kernel.tasks import Steps
from emulator.model.job import Job
from emulator.model.source import ErrorInfo, exit_code_of
from emulator.model.trace.trace import Trace
from emulator.model.trace.waits import PARENT, RankEnd, Status, WaitSnapshot
from emulator.model.units import MILLISECOND

_TIME_TO_EXIT = MILLISECOND  # so that ranks that fail alike can all do so before the parent knows


@dataclass(eq=False)
class _SpawnedRank:
    spawn: protocol.Spawn
    rank: RankTask
    exit_code: int | None = None


class SpawningEngine(Engine):
    def __init__(
        self, job: Job, parent: Host, adopt: Callable[[protocol.Spawn], Host], choices: Choices
    ) -> None:
        """`adopt` returns the host of a process that the parent has started."""
        super().__init__(job, [], choices)
        self.generations = [Generation(self._world.trace)]
        self._adopt = adopt
        self._parent = RankTask(PARENT, host=parent, is_parent=True, is_caller=not job.is_script)
        self._children: dict[RankTask, _SpawnedRank] = {}  # the living
        self._sibling_waits = SiblingWaits(self._world, job.options.wall_limit)
        # What the parent has done in its turn. Both take effect with its request.
        self._unnumbered: list[_SpawnedRank] = []
        self._sent: list[protocol.Signal] = []
        self._start(self._parent)

    def run(self) -> Trace:
        try:
            self._run_turns()
        finally:
            self._update_generation()
        return self._world.trace

    def parent_holds_store(self) -> bool:
        """Whether the parent holds a store. Its thread may ask this while it has the turn."""
        return any(handle.rank is self._parent for handle in self._servers.handles.values())

    def _note(self, rank: RankTask, note: object) -> None:
        match note:
            case protocol.Spawn():
                child = RankTask(PARENT, host=self._adopt(note))
                self._unnumbered.append(_SpawnedRank(note, child))
            case protocol.Signal():
                self._sent.append(note)
            case protocol.ExitCodeRead():
                self._world.trace.parent_saw_failure = True
            case protocol.SiblingsNotified():
                self._sibling_waits.notify(is_progress=not rank.is_polling)
            case protocol.CloseGroup() | protocol.Drop() if rank.index == PARENT:
                pass  # left over from when it was a rank of an earlier generation
            case _:
                super()._note(rank, note)

    def _answer(self, rank: RankTask, request: object) -> Steps[object] | None:
        world = self._world
        if rank.main is self._parent:
            self._number_new_ranks(request)
            self._send_signals()
        match request:
            case protocol.AwaitSiblings():
                return self._sibling_waits.wait(rank, request)
            case protocol.RegisterRank():
                self._signals.on_handler_set(rank, protocol.SignalHandlerSet(signal.SIGINT, True))
                rank.result = rank.index, len(world.ranks)
            case protocol.CollectGenerations():
                self._update_generation()
                rank.result, self.generations = self.generations, self.generations[-1:]
            case protocol.Exit(error, code):
                if (child := self._children.get(rank)) and child.exit_code is None:
                    child.exit_code = exit_code_of(error) if code is None else code
                self._end(rank, self._own_end(rank, error))
            case protocol.JoinGroup(spec) | protocol.RegisterGroup(spec):
                if spec.is_default and spec.position != rank.index:
                    world.notice(
                        "Processes are numbered in the order in which they were started, which "
                        "in this run is not the order of their ranks."
                    )
                return super()._answer(rank, request)
            case _:
                return super()._answer(rank, request)
        return None

    def _number_new_ranks(self, request: object) -> None:
        world, parent, children = self._world, self._parent, self._unnumbered
        ranks, self._unnumbered = [child.rank for child in children], []
        was_only_rank = parent.index != PARENT and not self._children
        if was_only_rank and children and not children[0].spawn.is_from_a_rank:
            self._record_end(parent, RankEnd(Status.FINISHED, world.now))
            parent.renumber(PARENT)
        if parent.index == PARENT and _becomes_a_rank(request, len(ranks)):
            ranks.insert(0, parent)
        if ranks and world.ranks and not any(r.alive and r.index != PARENT for r in world.ranks):
            self._begin_generation()
        for rank in ranks:
            rank.renumber(len(world.ranks))
            world.ranks.append(rank)
            if rank is not parent:
                self._start(rank)
        world.trace.world = len(world.ranks)
        self._children |= {child.rank: child for child in children}
        self.generations[-1].hosts = [rank.host for rank in world.ranks]

    def _begin_generation(self) -> None:
        self._update_generation()
        self._world.start_over()
        self._reset_groups()
        self.generations.append(Generation(self._world.trace))

    def _update_generation(self) -> None:
        self._finish_trace()
        self._snapshot_child_waits()

    def _snapshot_child_waits(self) -> None:
        if not (generation := self.generations[-1]).ended_by_parent:
            waits = {rank.index: wait for rank in self._children if (wait := rank.wait_of_rank())}
            generation.last_seen = WaitSnapshot(self._world.now, waits) if waits else None

    def _wait_in_real_time(self, next_time: float) -> bool:
        if self._sibling_waits.wait_for_helpers(next_time):
            return True
        return super()._wait_in_real_time(next_time)

    def _send_signals(self) -> None:
        signals, self._sent = self._sent, []
        by_op = {child.spawn.op: child for child in self._children.values()}
        fatal: dict[_SpawnedRank, int] = {}
        for op, number in signals:
            if (child := by_op.get(op)) is None:
                continue
            if self._signals.is_handled(child.rank, number):
                self._signals.deliver(child.rank, number)
            else:
                fatal.setdefault(child, number)
        for child, number in fatal.items():
            child.exit_code = -number
            self._end_by_signal(child.rank, number)

    def _end_by_signal(self, rank: RankTask, number: int) -> None:
        """The parent ends a rank with this signal."""
        trace, wait = self._world.trace, rank.wait_of_rank()
        # After a rank has died of a failed wait, the parent only does what a launcher would.
        if not (trace.failures and any(end.status is Status.FAILED for end in trace.ends.values())):
            self._snapshot_child_waits()
            error = ErrorInfo.of_signal(number, wait.site.frames if wait else ())
            self.generations[-1].ended_by_parent[rank.index] = error
        self._terminate(rank, RankEnd(Status.KILLED, self._world.now, wait=wait))

    def _end(self, rank: RankTask, end: RankEnd, was_killed: bool = False) -> None:
        if rank is self._parent:
            for orphan in list(self._children):
                self._end_by_signal(orphan, signal.SIGKILL)
        super()._end(rank, end, was_killed)
        self._sibling_waits.notify()  # its pipes have closed
        if (child := self._children.pop(rank, None)) is not None:
            rank.host.stop()
            code = exit_code_of(end.error) if child.exit_code is None else child.exit_code
            reaped = Completion(child.spawn.op, process_event=Reaped(code))
            self._world.after(_TIME_TO_EXIT, partial(self._world.complete, self._parent, reaped))

    def _record_end(self, rank: RankTask, end: RankEnd) -> None:
        if rank.index == PARENT:
            self._world.trace.parent = end
        else:
            super()._record_end(rank, end)

    def _stop_in_deadlock(self) -> None:
        if not self._sibling_waits.check_one_last_time():
            super()._stop_in_deadlock()

    def _stop(self, status: Status, failing: frozenset[RankTask] = frozenset()) -> None:
        super()._stop(status, failing)
        parent = self._parent
        if status is Status.STUCK and parent.index == PARENT and parent.alive:
            self._record_end(parent, RankEnd(status, self._world.now, wait=parent.wait))


def _becomes_a_rank(request: object, new_ranks: int) -> bool:
    """Whether the parent's request shows that it is about to be a rank itself."""
    if isinstance(request, protocol.OpenStore):
        counts_itself = request.is_server and new_ranks > 0 and request.world_size == new_ranks + 1
        return request.site.api == "init_process_group" or counts_itself
    return isinstance(request, protocol.JoinGroup | protocol.RegisterGroup)

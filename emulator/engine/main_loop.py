"""The engine's main loop: giving ranks their turns, moving time on, and ending the run."""

from __future__ import annotations

import abc
import math
from functools import partial
from typing import Any

from emulator.comm.host import Host, SharesEngineProcess
from emulator.comm.world import RankTask, World
from emulator.engine import gpu_turns
from emulator.engine.external_waits import RealTimePacer
from emulator.engine.long_turns import CHECK_INTERVAL
from emulator.engine.outside import TasksOutside
from emulator.engine.progress import SilenceMonitor
from emulator.engine.turns import Turns
from emulator.kernel.hand_over import HandOver
from emulator.kernel.tasks import Steps
from emulator.model import segments
from emulator.model.job import Job
from emulator.model.source import CallSite
from emulator.model.trace.waits import PARENT, NoProgress, RankEnd, RankLocations, Status


class MainLoop(abc.ABC):
    def __init__(self, world: World, job: Job) -> None:
        self._world = world
        silence = SilenceMonitor(self.rank_locations)
        self._outside = TasksOutside(world, job.options, silence, self._serve_out_of_turn)
        self._turns = Turns(world, job, silence, self._outside)
        self._externals = RealTimePacer(world, job.options.outside_wait, silence)
        self._hosts_to_stop: list[Host] = []  # by the main thread
        self._hand_over = HandOver(self._pass_turn)
        self._has_thread_ranks, self._living = False, 0
        self._goes_first = False  # the task whose turn has just ended, among its rank's
        # A new thread inherits its creator's signal mask, cores and floating-point mode, so only
        # the main thread gives a rank its first turn.
        self._unstarted: set[RankTask] = set()
        for rank in world.ranks:
            self._start(rank)
            if isinstance(rank.host, SharesEngineProcess):
                rank.host.hand_over, self._has_thread_ranks = self._hand_over, True
                self._unstarted.add(rank)

    @abc.abstractmethod
    def _serve(self, rank: RankTask, messages: list[Any]) -> Steps[object] | None:
        """Takes a turn's notes and then its request. Returns the steps that remain, if any."""

    @abc.abstractmethod
    def _serve_out_of_turn(self, rank: RankTask, message: Any) -> None:
        """Takes a note, or the rank's exit, that has come while the task did not have the turn."""

    @abc.abstractmethod
    def _tasks_with_gpu_work(self) -> list[RankTask]:
        """Returns a parked task of each rank whose GPUs could go on, were the rank only told."""

    def rank_locations(self) -> RankLocations:
        """Returns where each rank is, for a run that has gone silent or is being interrupted."""
        ends = self._world.trace.ends
        found: RankLocations = {
            rank.index: ends.get(rank.index) or rank.wait_of_rank() or rank.last_site
            for rank in self._world.ranks
        }
        for task, wait in self._turns.waits_in_mid_turn().items():
            if task is self._turns.running or task in task.chain_of_waits():
                found[task.index] = wait
        return found

    def _start(self, rank: RankTask) -> None:
        self._living += 1
        self._world.proceed(rank)

    def _remove(self, rank: RankTask) -> None:
        rank.alive = False
        for task in rank.tasks if rank.process else ():
            self._outside.aside.pop(task, None)
            self._world.kill(task)
        self._living -= 1
        self._world.is_stopped = not self._living

    def _kill_task(self, rank: RankTask) -> None:
        if self._hand_over.is_open:  # this may be the very thread that is to be stopped
            rank.host.mute()
            self._hosts_to_stop.append(rank.host)
        else:
            rank.host.stop()
        self._outside.aside.pop(rank, None)
        self._unstarted.discard(rank)
        self._world.kill(rank)

    def _run_turns(self) -> None:
        try:
            while (rank := self._next_rank()) is not None:
                if self._has_thread_ranks and not self._needs_main_thread():
                    # The ranks' threads call `_pass_turn` for as long as they can.
                    begin = partial(self._turns.begin, rank)
                    self._hand_over.supervise(begin, self._turns.is_late, CHECK_INTERVAL)
                else:
                    self._unstarted.discard(rank)
                    self._turns.begin(rank)
                self._finish_turn()
        finally:
            segments.forget_all()

    def _pass_turn(self) -> bool:
        """On the running rank's own thread, which has just made a request."""
        self._finish_turn()
        if (rank := self._next_rank()) is not None:
            self._turns.begin(rank)
        return rank is not None

    def _finish_turn(self) -> None:
        if (rank := self._turns.running) is not None:
            self._world.proceed(rank, self._serve(rank, self._turns.finish(rank)))
            if self._goes_first:
                self._goes_first = False
                self._world.go_first(rank)

    def _needs_main_thread(self) -> bool:
        needs_real_time = (
            self._outside.aside or self._externals.sleepers or self._world.thread_waits
        )
        return bool(needs_real_time or self._hosts_to_stop or self._unstarted)

    def _next_rank(self) -> RankTask | None:
        """Moves time on until a rank has the turn. Ranks run once all else of an instant is done.

        Returns None at the end of the run, and on a rank's thread if the main thread is needed.
        """
        world, turns = self._world, self._turns
        while True:
            if not world.is_settled:
                world.settle()
            if self._hand_over.is_open and self._needs_main_thread():
                return None
            while self._hosts_to_stop:
                self._hosts_to_stop.pop(0).stop()
            if world.is_stopped:
                return None
            if (rank := world.choose()) is None:
                if not (tasks := self._tasks_with_gpu_work()):
                    self._pass_time(world.next_time())
                elif self._hand_over.is_open:
                    return None
                else:
                    self._let_gpus_go_on(tasks)
                continue
            turns.set_horizon(rank)
            if not world.dispatch(rank):
                continue
            if world.now >= rank.frozen_until:
                return rank
            rank.sleep, rank.last_site = None, rank.last_site or CallSite()
            world.defer_while_frozen(rank, partial(world.wake, rank))
            world.park(rank, world.new_wait(rank, NoProgress.FROZEN, rank.last_site))

    def _let_gpus_go_on(self, tasks: list[RankTask]) -> None:
        for task in tasks:
            for message in gpu_turns.take_turn(self._world, task):
                self._serve_out_of_turn(task, message)

    def _pass_time(self, next_time: float) -> None:
        if self._wait_in_real_time(next_time):
            return
        if self._outside.overdue:
            self._stop_at_wall_limit()
        elif next_time == math.inf:
            if not self._outside.retry_before_deadlock():
                self._stop_in_deadlock()
        elif self._world.has_threads and self._are_all_in_cycles():
            self._stop_in_deadlock()
        else:
            if self._externals.sleepers:
                self._externals.pace(int(next_time))
            self._world.advance(int(next_time))

    def _are_all_in_cycles(self) -> bool:
        """Whether each rank's threads hold each other's locks, while only daemons keep running."""
        living = [rank for rank in self._world.ranks if rank.alive]
        return (
            self._turns.have_only_daemons_run()
            and bool(living)
            and all(rank.is_in_a_cycle for rank in living)
        )

    def _wait_in_real_time(self, next_time: float) -> bool:
        """Returns whether something has happened meanwhile, so that virtual time must not pass."""
        return self._outside.wait(next_time)

    def _record_end(self, rank: RankTask, end: RankEnd) -> None:
        self._world.trace.ends[rank.index] = end
        self._world.digest.event(end.time, rank.index, end.status.value)

    def _stop(self, status: Status, failing: frozenset[RankTask] = frozenset()) -> None:
        """Ends the run, and gives the living ranks this status. Some of their waits may fail."""
        world = self._world
        world.is_stopped = True
        for rank in world.ranks:
            if rank.alive:
                if (wait := rank.wait_of_rank()) is not None and rank in failing:
                    world.fail(wait, None)
                self._record_end(rank, RankEnd(status, world.now, wait=wait))

    def _stop_at_wall_limit(self) -> None:
        """No timeout fires, since the overdue ranks might yet have come."""
        world = self._world
        current = self._turns.waits_in_mid_turn()
        waits = (current.get(task) or task.wait for task in self._outside.overdue)
        world.trace.overdue = [
            wait if wait.rank == PARENT else world.ranks[wait.rank].with_other_threads(wait)
            for wait in filter(None, waits)
        ]
        # A rank that waits for a peer may be part of a deadlock all the same.
        blocked = (
            rank for rank in world.ranks if rank.chain_of_waits()[-1].is_in_torch_distributed
        )
        self._stop(Status.STUCK, frozenset(blocked))

    def _stop_in_deadlock(self) -> None:
        """Nothing is left that could wake any rank."""
        self._stop(Status.STUCK, frozenset(self._world.ranks))

"""Collecting the ranks of a job as they come, so that they all begin at one virtual instant."""

from __future__ import annotations

import contextlib
import queue
from dataclasses import dataclass
from time import monotonic

import psutil

from emulator.engine.progress import SilenceMonitor
from emulator.hosts.attached.listener import Caller, Listener
from emulator.hosts.attached.messages import Arrival, EarlyExit, TorchImported
from emulator.launch.command.guard import Guard
from emulator.model.job import JobOptions
from emulator.model.source import CallSite
from emulator.model.trace.waits import RankLocations
from emulator.runtime.children.descendants import is_running

# All but the last are in real seconds.
_CHECK_INTERVAL = 0.05
_SAMPLE = 0.5
_LEAST_WAIT = 1.0
_BUSY = 0.05  # of a core; a launcher that polls its workers uses less


def arrival_of(caller: Caller) -> Arrival:
    message = caller.message
    assert not isinstance(message, TorchImported)
    return message.arrival if isinstance(message, EarlyExit) else message


@dataclass
class Roster:
    """The processes of one job. A rank is missing if none has come for it."""

    world: int
    ranks: dict[int, Caller]
    is_overdue: bool = False  # the wall-clock limit has passed
    may_be_steps: bool = False  # none of them has joined a group, and their failure was tolerated

    @property
    def arrivals(self) -> list[Arrival]:
        return [arrival_of(self.ranks[rank]) for rank in sorted(self.ranks)]

    @property
    def missing(self) -> list[int]:
        return [rank for rank in range(self.world) if rank not in self.ranks]


class Gathering:
    def __init__(self, listener: Listener, guard: Guard, options: JobOptions) -> None:
        self._listener, self._guard, self._options = listener, guard, options
        self._waiting: list[Caller] = []
        # These may have been mere steps of a script, so each counts only if no other process comes.
        self._exited: list[Caller] = []
        self._lost: list[Caller] = []  # killed while they waited
        self._with_torch: set[psutil.Process] = set()
        self._launchers: set[psutil.Process] = set()  # above a process that has been a rank
        self._has_had_a_job = False
        self._times: dict[psutil.Process, float] = {}
        self._sampled_at = self._busy_at = monotonic()

    def next_job(self) -> Roster | None:
        """Returns None once the command has ended, and nothing is left that could be a rank."""
        began = self._busy_at = monotonic()
        silence = SilenceMonitor(self.rank_locations)
        while True:
            has_ended = self._guard.status() is not None
            processes = self._guard.processes() if has_ended or self._waiting else None
            self._take_callers(_CHECK_INTERVAL if processes or not has_ended else 0)
            if roster := next(filter(None, map(self._complete_roster, self._waiting)), None):
                return self._begin(roster)
            if monotonic() - began > self._options.wall_limit:
                is_over = has_ended and self._has_had_a_job and not self._waiting
                return None if is_over else self._begin(self._last_roster(is_overdue=True))
            if processes is not None and self._is_no_more_coming(processes, has_ended):
                if self._waiting or self._lost:
                    return self._begin(self._last_roster())
                if has_ended:
                    return self._failed_to_start()
            silence.since = silence.since if self._waiting else monotonic()
            silence.check()

    def has_ranks_waiting(self) -> bool:
        self._take_callers(0)
        return any(isinstance(caller.message, Arrival) for caller in self._waiting)

    def rank_locations(self) -> RankLocations:
        roster = self._last_roster()
        site = CallSite(api="init_process_group")
        return {rank: site if rank in roster.ranks else None for rank in range(roster.world)}

    def close(self) -> None:
        for caller in self._waiting:
            caller.close()

    def _take_callers(self, seconds: float) -> None:
        with contextlib.suppress(queue.Empty):
            while True:
                self._add(self._listener.callers.get(timeout=seconds))
                self._busy_at, seconds = monotonic(), 0
        for caller in [caller for caller in self._waiting if not is_running(caller.process)]:
            self._waiting.remove(caller)
            self._lost.append(caller)
            caller.close()

    def _add(self, caller: Caller) -> None:
        match caller.message:
            case TorchImported():
                self._with_torch.add(caller.process)
            case EarlyExit() if caller.process in self._launchers:
                caller.close()
            case EarlyExit(is_held=False):
                self._exited.append(caller)
            case _:
                self._waiting.append(caller)
                self._launchers.update(caller.ancestors)

    def _of_same_job(self, first: Caller, callers: list[Caller]) -> list[Caller]:
        address = arrival_of(first).placement.address
        return [caller for caller in callers if arrival_of(caller).placement.address == address]

    def _complete_roster(self, first: Caller) -> Roster | None:
        roster, _ = _place(self._of_same_job(first, self._waiting))
        return roster if len(roster.ranks) == roster.world else None

    def _last_roster(self, is_overdue: bool = False) -> Roster:
        """Fills the gaps with processes that have exited, and then with those that share a rank."""
        if (first := next(iter(self._waiting or self._lost), None)) is None:
            return Roster(0, {}, is_overdue)
        roster, spare = _place(self._of_same_job(first, self._waiting))
        roster.world = max(roster.world, arrival_of(first).placement.world)
        lost = {arrival_of(caller).placement.rank for caller in self._lost}
        for caller in reversed(self._of_same_job(first, self._exited)):
            if (rank := arrival_of(caller).placement.rank) < roster.world and rank not in lost:
                roster.ranks.setdefault(rank, caller)
        if spare:
            roster.ranks.update(zip(roster.missing, spare, strict=False))
        roster.is_overdue = is_overdue
        return roster

    def _failed_to_start(self) -> Roster | None:
        """Returns a job of which every rank has failed before it joined a group."""
        failed = [caller for caller in self._exited if getattr(caller.message, "error", None)]
        roster, _ = _place(failed)
        roster.may_be_steps = self._has_had_a_job and not self._guard.status()
        return self._begin(roster) if failed and not roster.missing else None

    def _begin(self, roster: Roster) -> Roster:
        taken = set(roster.ranks.values())
        self._waiting = [caller for caller in self._waiting if caller not in taken]
        self._exited, self._lost, self._has_had_a_job = [], [], True
        return roster

    def _is_no_more_coming(self, processes: list[psutil.Process], has_ended: bool) -> bool:
        others = set(processes) - {caller.process for caller in self._waiting}
        if has_ended and not others:
            return True
        if monotonic() - self._sampled_at < _SAMPLE:
            return False
        if self._are_busy(others) or any(map(self._may_be_a_rank, others - self._launchers)):
            self._busy_at = monotonic()
        return monotonic() - self._busy_at > max(self._options.outside_wait, _LEAST_WAIT)

    def _are_busy(self, processes: set[psutil.Process]) -> bool:
        before, self._times = self._times, {}
        seconds, self._sampled_at = monotonic() - self._sampled_at, monotonic()
        for process in processes:
            with contextlib.suppress(psutil.Error):
                self._times[process] = sum(process.cpu_times()[:2])
        used = (time - before.get(process, 0) for process, time in self._times.items())
        return max(used, default=0) > _BUSY * seconds

    def _may_be_a_rank(self, process: psutil.Process) -> bool:
        """Such a process may be idle for long, as in a download, and is waited for."""
        if process in self._with_torch:  # after the last job, it is more likely some server
            return bool(self._waiting) or not self._has_had_a_job
        present = {str(arrival_of(caller).placement.rank) for caller in self._waiting}
        with contextlib.suppress(psutil.Error, OSError):
            rank = process.environ().get("RANK", "")
            return bool(present) and rank.isdecimal() and rank not in present
        return False


def _place(callers: list[Caller]) -> tuple[Roster, list[Caller]]:
    """Gives each process the rank that it names. Also returns those whose rank was taken."""
    roster = Roster(max((arrival_of(caller).placement.world for caller in callers), default=0), {})
    spare = []
    for caller in sorted(callers, key=lambda each: (arrival_of(each).argv, each.process.pid)):
        if roster.ranks.setdefault(arrival_of(caller).placement.rank, caller) is not caller:
            spare.append(caller)
    return roster, spare

"""A parent and its ranks, waiting for each other's pipes, queues, locks and exits."""

from __future__ import annotations

from emulator.comm.protocol import AwaitSiblings
from emulator.comm.world import RankTask, World
from emulator.engine.sleeps import polls_endlessly
from emulator.kernel.real_time import monotonic
from emulator.kernel.tasks import Steps
from emulator.model.trace.waits import NoProgress
from emulator.model.units import SECOND

# All of these are in real seconds.
_CHECK, _LAST_CHECK = 0.05, 0.5
_BETWEEN_ROUNDS = 1.0


class SiblingWaits:
    """A process that would block on a pipe or a lock is parked, and woken to check it again.

    That happens when another process has written or released something, and from time to time if
    any of them has threads or real children that might.
    """

    def __init__(self, world: World, wall_limit: float) -> None:
        self._world, self._wall_limit = world, wall_limit
        self._waiting: dict[RankTask, AwaitSiblings] = {}
        self._seconds_to_check: dict[RankTask, float] = {}
        self._had_last_check: set[RankTask] = set()  # since anything happened
        self._round: list[RankTask] = []  # those that have yet to check in this round
        self._round_began = monotonic()
        # The real seconds given since anything happened, and those at this virtual instant.
        self._given = self._given_at_instant = 0.0
        self._instant = world.now

    def wait(self, rank: RankTask, request: AwaitSiblings) -> Steps[float]:
        """Returns the real seconds for which the rank should then block on the real object."""
        if rank.main.completions or rank.signals:
            return 0
        world, stall, timeout = self._world, NoProgress.LOCKED, None
        if request.until is None:
            rank.is_polling = False
        elif polls_endlessly(world, rank, request, depends_on_ranks=True):
            stall = NoProgress.POLLING
        else:
            stall, timeout = NoProgress.SLEEPING, max(request.until - world.now, 0)
        if stall is NoProgress.POLLING:
            world.pollers.append(rank)
        elif request.polls:
            world.wake_pollers()
        self._waiting[rank] = request
        try:
            wait = world.new_wait(rank, stall, request.site)
            yield from world.block(rank, wait, timeout, is_interruptible=True)
        finally:
            del self._waiting[rank]
            if rank in world.pollers:
                world.pollers.remove(rank)
        return self._seconds_to_check.pop(rank, 0)

    def notify(self, is_progress: bool = True) -> None:
        """Wakes those that wait for data. A polling loop frees locks too, which is no progress."""
        if is_progress:
            self._world.note_progress()
            self._had_last_check.clear()
            self._given = 0
        for rank in self._waiting_for_data():
            if rank not in self._world.pollers:
                self._world.wake(rank)

    def _waiting_for_data(self) -> list[RankTask]:
        return [rank for rank, request in self._waiting.items() if not request.is_for_an_exit]

    def wait_for_helpers(self, next_time: float) -> bool:
        """Gives helpers real time before a wait runs out. Returns whether a rank is to check."""
        has_helpers = any(request.has_helpers for request in self._waiting.values())
        if not (has_helpers and self._waiting_for_data()) or self._world.ready:
            return False
        is_owed = self._is_owed_time(next_time)
        if not self._round and (is_owed or monotonic() - self._round_began > _BETWEEN_ROUNDS):
            self._round, self._round_began = list(self._waiting), monotonic()
        while self._round:
            if (rank := self._round.pop()) in self._waiting:
                seconds = _CHECK if is_owed and rank in self._waiting_for_data() else 0
                self._given += seconds
                self._given_at_instant += seconds
                self._let_check(rank, seconds)
                return True
        return False

    def _is_owed_time(self, next_time: float) -> bool:
        """Before a timeout, helpers get as much real time as the wait has had of virtual time."""
        world = self._world
        if self._instant != world.now:
            self._instant, self._given_at_instant = world.now, 0
        since = min(self._waiting[rank].since for rank in self._waiting_for_data())
        is_short = self._given_at_instant < (next_time - since) / SECOND
        return world.is_only_a_deadline(next_time) and is_short and self._given < self._wall_limit

    def check_one_last_time(self) -> bool:
        """An unknown thread or process may yet feed a queue. Returns whether a rank is to check."""
        for rank in self._waiting_for_data():
            if rank not in self._had_last_check:
                self._had_last_check.add(rank)
                self._let_check(rank, _LAST_CHECK)
                return True
        return False

    def _let_check(self, rank: RankTask, seconds: float) -> None:
        self._seconds_to_check[rank] = seconds
        self._world.wake(rank)

"""A parent and its ranks, waiting for each other's pipes, queues, locks and exits."""

from __future__ import annotations

from emulator.comm.protocol import AwaitSiblings
from emulator.comm.world import RankState, Steps, World
from emulator.engine.sleeping import polls_for_ever
from emulator.kernel.real_time import monotonic
from emulator.model.trace.records import Stall
from emulator.model.units import SECOND

# All in real seconds.
_LOOK, _LAST_LOOK = 0.05, 0.5
_BETWEEN_ROUNDS = 1.0


class Listeners:
    """They look again when another has stirred, or when a helper of any of them may have."""

    def __init__(self, world: World, wall_limit: float) -> None:
        self._world = world
        self._wall_limit = wall_limit
        self._waiting: dict[RankState, AwaitSiblings] = {}
        self._patience: dict[RankState, float] = {}
        self._have_looked: set[RankState] = set()  # for the last time, since anything happened
        self._round: list[RankState] = []
        self._round_began = monotonic()
        self._given = self._given_at_this_time = 0.0
        self._time = world.now

    def listen(self, rank: RankState, request: AwaitSiblings) -> Steps[float]:
        """Gives the real seconds for which the rank should look."""
        if rank.completions:
            return 0
        world, stall, patience = self._world, Stall.LOCKED, None
        if request.until is None:
            rank.is_polling = False
        elif polls_for_ever(world, rank, request, is_in_vain=True):
            stall = Stall.POLLING
        else:
            stall, patience = Stall.SLEEPING, max(request.until - world.now, 0)
        if stall is Stall.POLLING:
            world.pollers.append(rank)
        elif request.polls:
            world.wake_pollers()
        self._waiting[rank] = request
        try:
            wait = world.wait_for(rank, stall, request.site)
            yield from world.block(rank, wait, patience, wakes_on_completion=True)
        finally:
            del self._waiting[rank]
            if rank in world.pollers:
                world.pollers.remove(rank)
        return self._patience.pop(rank, 0)

    def stir(self, is_news: bool = True) -> None:
        """A loop that only looks takes and frees locks too, which is no news."""
        if is_news:
            self._world.progress()
            self._have_looked.clear()
            self._given = 0
        for rank in self._for_data():
            if rank not in self._world.pollers:
                rank.wake()

    def _for_data(self) -> list[RankState]:
        return [rank for rank, request in self._waiting.items() if not request.is_for_an_exit]

    def wait_for_helpers(self, next_time: float) -> bool:
        """Gives them real time before a wait runs out. True if a listener is to look meanwhile."""
        has_helpers = any(request.has_helpers for request in self._waiting.values())
        if not (has_helpers and self._for_data()) or self._world.ready:
            return False
        is_owed = self._is_owed_time(next_time)
        if not self._round and (is_owed or monotonic() - self._round_began > _BETWEEN_ROUNDS):
            self._round, self._round_began = list(self._waiting), monotonic()
        while self._round:
            if (rank := self._round.pop()) in self._waiting:
                seconds = _LOOK if is_owed and rank in self._for_data() else 0
                self._given += seconds
                self._given_at_this_time += seconds
                return self._let_look(rank, seconds)
        return False

    def _is_owed_time(self, next_time: float) -> bool:
        world = self._world
        if self._time != world.now:
            self._time, self._given_at_this_time = world.now, 0
        is_final = world.is_final(next_time)
        waited = (next_time - min(self._waiting[rank].since for rank in self._for_data())) / SECOND
        return is_final and self._given_at_this_time < waited and self._given < self._wall_limit

    def take_a_last_look(self) -> bool:
        """A thread or a process that nobody knows of may yet feed a queue."""
        for rank in self._for_data():
            if rank not in self._have_looked:
                self._have_looked.add(rank)
                return self._let_look(rank, _LAST_LOOK)
        return False

    def _let_look(self, rank: RankState, seconds: float) -> bool:
        self._patience[rank] = seconds
        rank.wake()
        return True

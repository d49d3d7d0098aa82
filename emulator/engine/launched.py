"""The engine for ranks that a real launcher has started, whose stores they may use."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from time import monotonic, sleep

from emulator.comm import protocol
from emulator.comm.host import Host
from emulator.comm.stores.handles import StoreHandle, StoreServer
from emulator.comm.stores.outside import OutsideStores
from emulator.comm.world import RankTask
from emulator.engine.engine import Engine
from emulator.kernel.choices import Choices
from emulator.kernel.tasks import Steps
from emulator.model.job import Job
from emulator.model.source import CallSite, ErrorInfo
from emulator.model.trace.rank_events import Hazard, TimedEvent
from emulator.model.trace.rendezvous import StoreConnect
from emulator.model.trace.trace import Trace
from emulator.model.trace.waits import PARENT, RankEnd, Status
from emulator.model.units import SECOND

_CHECK_INTERVAL = 0.01  # real seconds
_ENDED_OUTSIDE = "being ended from outside the run, as by a time limit in real time"
_ASSUMPTION = (
    "A rank waited for a store or a key that its launcher could have provided. After {:.3g} s of "
    "real time, dryrank assumed that it would not. To wait longer, use --outside-wait SECONDS."
)


class LaunchedEngine(Engine):
    def __init__(
        self,
        job: Job,
        hosts: Sequence[Host],
        choices: Choices,
        stores: OutsideStores,
        ranks_by_pid: Mapping[int, int],
    ) -> None:
        super().__init__(job, hosts, choices)
        self._stores = stores
        self._ranks_by_pid = {pid: self._world.ranks[rank] for pid, rank in ranks_by_pid.items()}
        self._adopted: set[int] = set()
        self._shared: dict[StoreServer, None] = {}  # with a process that is no rank
        self._time_left = job.options.outside_wait

    def note_parent(self, rank: int) -> None:
        """This rank has started others, and must give up its turn if it waits for them."""
        self._world.ranks[rank].has_emulated_children = True

    def run(self) -> Trace:
        for path, server in self._stores.files().items():
            self._servers.adopt(server, path)
        self._adopt_stores()
        self._stores.ranks_ports = self._servers.ports
        try:
            return super().run()
        finally:
            self._stores.ranks_ports = {}
            self._servers.disown()

    def _adopt_stores(self) -> bool:
        """Takes in the stores that real processes have opened. Returns whether any is new."""
        new = {n: each for n, each in self._stores.handles().items() if n not in self._adopted}
        for number, handle in new.items():
            rank = self._ranks_by_pid.get(handle.process.pid)
            own = StoreHandle(handle.server, rank, handle.opened_as, handle.is_tenant)
            self._servers.adopt_handle(number, own)
            if rank is None:
                self._shared[handle.server] = None
        self._adopted.update(new)
        return bool(new)

    def _answer(self, rank: RankTask, request: object) -> Steps[object] | None:
        match request:
            case protocol.OpenStore():
                self._adopt_stores()
            case protocol.StoreCall(handle) if handle not in self._servers.handles:
                self._adopt_stores()
            case protocol.Exit(ErrorInfo("SIGKILL", _, ())) if rank.owner is None:
                self._end_from_outside(rank)
                return None
        return super()._answer(rank, request)

    def _end_from_outside(self, rank: RankTask) -> None:
        """A rank that crashes in native code cannot be held, so its launcher may end the others."""
        world = self._world
        is_teardown = any(end.status is Status.FAILED for end in world.trace.ends.values())
        self._end(rank, RankEnd(Status.KILLED, world.now), was_killed=True)
        if not is_teardown:
            hazard = Hazard("unsupported", _ENDED_OUTSIDE, rank.last_site or CallSite())
            world.trace.events.append(TimedEvent(rank.index, world.now, hazard))
            self._stop(Status.KILLED)

    def _wait_in_real_time(self, next_time: float) -> bool:
        return super()._wait_in_real_time(next_time) or self._wait_for_launcher(next_time)

    def _wait_for_launcher(self, next_time: float) -> bool:
        """Gives the launcher real time to do what a rank waits for. Returns whether it has."""
        world = self._world
        if self._time_left <= 0:
            return False
        tasks = [task for rank in world.ranks for task in rank.tasks if not task.is_daemon]
        is_blocked = world.next_deadline() <= next_time and any(map(self._waits, tasks))
        if not (is_blocked or any(map(self._polls, tasks))):
            return False
        began = monotonic()
        until = began + min(self._time_left, (next_time - world.now) / SECOND)
        while not (has_happened := is_blocked and self._look()) and monotonic() < until:
            sleep(max(min(until - monotonic(), _CHECK_INTERVAL), 0))
        self._time_left -= monotonic() - began
        if has_happened:
            self._time_left = self._job.options.outside_wait
        elif self._time_left <= 0:
            self._assumptions[_ASSUMPTION.format(self._job.options.outside_wait)] = None
        return has_happened

    def _waits(self, rank: RankTask) -> bool:
        subject = rank.wait and rank.wait.subject
        is_connecting = isinstance(subject, StoreConnect) and not subject.is_server
        is_reading = any(rank in server.key_waiters for server in self._shared)
        return rank.alive and (is_connecting or is_reading)

    def _polls(self, rank: RankTask) -> bool:
        polled = rank.alive and rank.sleep and rank.sleep.polled
        return bool(polled and self._servers.server_of(polled[0]) in self._shared)

    def _look(self) -> bool:
        """Wakes the ranks whose stores or keys have come."""
        self._adopt_stores()
        for server in self._shared:
            data = server.data
            for key in [key for key in data.watchers if data.has(key)]:
                for watcher in data.watchers.pop(key):
                    watcher(PARENT)
        return not self._world.is_settled

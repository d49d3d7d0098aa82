"""A rank's helper processes that have opened a store, each of which becomes a task.

A helper has its rank's number, but its own host, groups and end. It comes when real time decides.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Hashable, Iterator
from time import sleep
from typing import Any, Protocol

from emulator.comm.host import Host
from emulator.comm.protocol import HelperArrival
from emulator.comm.stores.servers import StoreServers
from emulator.comm.world import RankTask, World
from emulator.engine import threads
from emulator.engine.long_turns import CHECK_INTERVAL
from emulator.kernel.real_time import monotonic
from emulator.model.source import CallSite
from emulator.model.trace.calls import Call
from emulator.model.trace.rank_events import Hazard, ThreadFailed, TimedEvent
from emulator.model.trace.rendezvous import GroupSpec
from emulator.model.units import SECOND

TIME_TO_FINISH = SECOND  # for helpers that outlast all ranks

_IN_REAL_TIME = (
    "A rank's helper process started in real time before it was emulated, so this run may not "
    "repeat exactly."
)
_ENDED = "A helper process outlasted all ranks, and dryrank ended it with the run."
_ASSUMPTION = (
    "A rank had a child process while a wait on a store ran out. After {:.3g} s of real time, "
    "dryrank assumed that the child would not use the store. To wait longer, use --outside-wait "
    "SECONDS."
)


class HelperSource(Protocol):
    started: int  # how many processes the ranks have started

    def arrivals(self) -> list[tuple[HelperArrival, Callable[[bool], Host | None]]]:
        """Returns the processes that wait for an answer, each with a way to admit or decline it."""

    def children(self) -> set[int]:
        """Returns the pids of the ranks' children that are running."""


class HelperProcesses:
    def __init__(
        self,
        world: World,
        servers: StoreServers,
        outside_wait: float,
        start: Callable[[RankTask], None],
        give_up: Callable[[], None],
    ) -> None:
        self.source: HelperSource | None = None
        self.tasks: list[RankTask] = []  # of their main threads, ended ones too
        self.assumptions: list[str] = []
        self._world, self._servers, self._outside_wait = world, servers, outside_wait
        self._start, self._give_up = start, give_up
        self._ending_with_rank: set[RankTask] = set()
        self._members: dict[Hashable, tuple[RankTask, int]] = {}
        self._given, self._given_for = 0.0, 0  # real seconds, since this many processes started

    @property
    def are_possible(self) -> bool:
        return bool(self.tasks or (self.source and self.source.started))

    def admit(self) -> bool:
        """Returns whether any has come."""
        if self.source is None:
            return False
        arrivals = sorted(self.source.arrivals(), key=lambda pair: pair[0].rank)
        for arrival, answer in arrivals:
            rank = self._world.ranks[arrival.rank]
            needs_the_engine = arrival.workers_port in self._servers.ports
            if needs_the_engine and not arrival.is_lone_worker:
                self._refuse(rank, "real processes that need its store", arrival.site)
                break
            if (host := answer(needs_the_engine or arrival.workers_port is None)) is not None:
                self._add(rank, host, arrival)
        return bool(arrivals)

    def _add(self, rank: RankTask, host: Host, arrival: HelperArrival) -> None:
        self.tasks.append(task := RankTask(rank.index, host=host, owner=rank, pids=arrival.pids))
        rank.helpers, rank.has_emulated_children = (*rank.helpers, task), True
        if arrival.is_in_ranks_session:
            self._ending_with_rank.add(task)
        self._given, self._world.trace.deterministic = 0, False
        self._world.notice(_IN_REAL_TIME)
        self._start(task)

    def _refuse(self, rank: RankTask, what: str, site: CallSite) -> None:
        """The rank is really a launcher, and its job cannot go on."""
        hazard = Hazard("unseen-ranks", what, site)
        self._world.trace.events.append(TimedEvent(rank.index, self._world.now, hazard))
        self._give_up()

    def check_member(self, task: RankTask, spec: GroupSpec, site: CallSite) -> None:
        """Two processes of one rank cannot be members of one group."""
        key = self._servers.server_of(spec.store), spec._replace(store=0, position=0), task.index
        other, position = self._members.get(key, (task.main, spec.position))
        self._members[key] = task.main, spec.position
        if other is not task.main and other.alive and position != spec.position:
            self._refuse(task, f"a group of {spec.size} that its own children form", site)

    def dying_with(self, rank: RankTask) -> list[RankTask]:
        return [helper for helper in rank.helpers if helper in self._ending_with_rank]

    def late_messages(self, aside: Container[RankTask]) -> Iterator[tuple[RankTask, Any]]:
        """Yields what parked helpers have sent, such as the exit of one that its rank has ended."""
        for helper in self.tasks:
            if helper.alive and not any(task in aside for task in helper.tasks):
                yield from ((helper, message) for message in threads.receive(helper, 0))

    def wait(self, next_time: float) -> bool:
        """Gives children real time to come, before a wait that one could end runs out."""
        source, world = self.source, self._world
        if source is None or world.next_deadline() > next_time:
            return False
        if self._given_for != source.started:
            self._given, self._given_for = 0, source.started
        processes = (process for rank in world.ranks for process in (rank, *rank.helpers))
        if not any(_waits_on_a_store(task) for process in processes for task in process.tasks):
            return False
        emulated, began = {pid for task in self.tasks for pid in task.pids}, monotonic()
        while source.children() - emulated:
            if self._given + monotonic() - began >= self._outside_wait:
                self.assumptions = [_ASSUMPTION.format(self._outside_wait)]
                break
            sleep(CHECK_INTERVAL)
            if self.admit():
                return True
        self._given += monotonic() - began
        return False

    def finish(self) -> None:
        """What a helper meets once its rank has ended, such as a lost store, is no fault."""
        trace = self._world.trace
        if any(task.alive and task.owner and not task.owner.alive for task in self.tasks):
            self._world.notice(_ENDED)
        if self.tasks:
            ends = {rank: end.time for rank, end in trace.ends.items()}
            trace.failures[:] = [
                failure
                for failure in trace.failures
                if failure.snapshot.time <= ends.get(failure.wait.rank, trace.duration)
            ]
            trace.events[:] = [
                each
                for each in trace.events
                if not isinstance(each.event, ThreadFailed)
                or each.time <= ends.get(each.rank, trace.duration)
            ]


def _waits_on_a_store(task: RankTask) -> bool:
    return task.is_in_torch_distributed and not isinstance(task.wait and task.wait.subject, Call)

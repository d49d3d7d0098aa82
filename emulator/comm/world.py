"""The state that all parts of the engine share: the scheduler, the ranks and the trace."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from emulator.comm.host import Host
from emulator.comm.links.faults import Network
from emulator.comm.links.routes import Hops
from emulator.comm.links.traffic import Traffic
from emulator.comm.protocol import Completion, Sleep
from emulator.comm.workloads import Workloads
from emulator.kernel.choices import Choices
from emulator.kernel.tasks import Scheduler, Steps, Task
from emulator.kernel.wait_history import WaitHistory
from emulator.model.faults.fault import FaultKind
from emulator.model.source import CallSite
from emulator.model.trace.digest import Digest
from emulator.model.trace.trace import Trace
from emulator.model.trace.waits import PARENT, Failure, RankWait, WaitSnapshot, WaitSubject


@dataclass(eq=False, slots=True, kw_only=True)
class RankTask(Task):
    """A rank as the engine sees it. It is also the rank's only task."""

    wait: RankWait | None = None
    host: Host
    is_parent: bool = False  # it has started the other ranks
    completions: list[Completion] | None = None  # that it has yet to be told of
    last_site: CallSite | None = None
    sleep: Sleep | None = None  # the request that ended its last turn, if that was a sleep
    is_polling: bool = False  # it has long done nothing but check something and sleep
    polls: int = 0  # its sleeps since `polls_since`
    polls_since: int = -1
    real_seconds: float = 0  # spent in its turns since it last communicated


class World(Scheduler[RankTask]):
    def __init__(
        self,
        hosts: Sequence[Host],
        choices: Choices,
        trace: Trace,
        *,
        runs_user_code: bool = True,
        keeps_every_call: bool = False,
    ) -> None:
        """`trace` has the run's settings, and nothing else yet."""
        super().__init__(choices, trace.start)
        self.runs_user_code, self.keeps_every_call = runs_user_code, keeps_every_call
        self.digest = Digest()
        self.progressed_at = trace.start  # when an operation ended, a key was set or a rank left
        self.pollers: list[RankTask] = []  # endless ones, left asleep until the next progress
        self._begin(trace, [RankTask(index, host=host) for index, host in enumerate(hosts)])
        self.traffic = Traffic(self)
        if trace.cluster is not None:
            from emulator.comm.links.cluster_traffic import ClusterTraffic  # slow to import

            self.traffic = ClusterTraffic(self, trace.cluster, lambda: self.trace)

    def _begin(self, trace: Trace, ranks: list[RankTask]) -> None:
        self.trace, self.ranks = trace, ranks
        self.network, self.workloads = Network(), Workloads(trace)
        self.changed = None
        self._history: WaitHistory | None = None
        self._snapshot: WaitSnapshot | None = None

    def start_over(self) -> None:
        """Begins a new trace for another set of ranks. Time, the stores and the digest go on."""
        old = self.trace
        trace = Trace(0, faults=old.faults, choices=old.choices, notices=old.notices)
        trace.deterministic, trace.cluster = old.deterministic, old.cluster
        trace.start_time = old.start_time
        self._begin(trace, [])

    def new_wait(self, rank: RankTask, subject: WaitSubject, site: CallSite) -> RankWait:
        return RankWait(rank.index, subject, site, self.now)

    def block(
        self,
        rank: RankTask,
        wait: RankWait,
        timeout: int | None = None,
        is_interruptible: bool = False,
    ) -> Steps[bool]:
        """Parks the rank until it is woken (True), or until the timeout has passed (False).

        The end of any of its operations wakes it from an interruptible wait.
        """
        rank.last_site = wait.site
        self.park(rank, wait, timeout, is_interruptible)
        return bool((yield))

    def _time_out(self, task: RankTask) -> None:
        self.snapshot_waits()  # while the rank still counts as waiting
        super()._time_out(task)

    def wake_at(self, rank: RankTask, wait: RankWait, time: int, is_poll: bool = False) -> None:
        """Wakes the rank at that time, if it is still in this wait."""
        after = self.after_poll if is_poll else self.after
        after(max(time - self.now, 0), partial(self._wake_from, rank, wait))

    def _wake_from(self, rank: RankTask, wait: RankWait) -> None:
        if rank.wait is wait:
            self.wake(rank)

    def wait_for_links(
        self, rank: RankTask, hops: Hops, wait: RankWait, timeout: int | None
    ) -> Steps[bool]:
        """Blocks while these links are down or slow. Returns False if the timeout passes first."""
        delays = True
        while obstacle := self.network.obstacle(hops, self.now, delays):
            delays &= obstacle.injection.fault.kind is not FaultKind.DELAY
            self.trace.blocked_by[wait.subject] = obstacle.injection
            while self.now < obstacle.until:
                if obstacle.until < math.inf:
                    self.wake_at(rank, wait, int(obstacle.until))
                left = None if timeout is None else max(wait.since + timeout - self.now, 0)
                if not (yield from self.block(rank, wait, left)):
                    return False
        self.record_release(wait.subject)
        return True

    def record_release(self, subject: WaitSubject) -> None:
        if subject in self.trace.blocked_by:
            self.trace.unblocked_at[subject] = self.now

    def note_progress(self) -> None:
        self.progressed_at = self.now
        self.wake_pollers()

    def wake_pollers(self) -> None:
        while self.pollers:
            self.wake(self.pollers.pop())

    def complete(self, rank: RankTask, completion: Completion) -> None:
        """Keeps the completion for the rank's next turn, and wakes the rank if it can be woken."""
        self.progressed_at = self.now
        if self.pollers:
            self.wake_pollers()
        if rank.completions is None:
            rank.completions = [completion]
        else:
            rank.completions.append(completion)
        self.interrupt(rank)

    def snapshot_waits(self) -> WaitSnapshot:
        """Returns who waits for what. Failures of one instant share the view before the first."""
        if self._snapshot is not None and self._snapshot.time == self.now:
            return self._snapshot
        if self._history is None:
            self._history = WaitHistory(self.ranks)
            self._snapshot = WaitSnapshot(self.now, self._history.first)
        else:
            changed = (rank for rank in self.changed or () if rank.index != PARENT)
            self._snapshot = WaitSnapshot(self.now, self._history.snapshot(changed))
        self.changed = set()
        return self._snapshot

    def fail(
        self,
        wait: RankWait,
        message: str | None,
        closed_by: int | None = None,
        follows: Failure | None = None,
    ) -> Failure:
        """Records that a wait has ended in an error or, with no message, can never end."""
        failure = Failure(wait, self.snapshot_waits(), message, closed_by, follows)
        self.trace.failures.append(failure)
        if wait.rank != PARENT:
            self.ranks[wait.rank].failed_at = self.now
        self.digest.event(self.now, wait.rank, "failure")
        return failure

    def notice(self, text: str) -> None:
        if text not in self.trace.notices:
            self.trace.notices.append(text)

"""The state that all parts of the engine share: the scheduler, the ranks and the trace."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

from emulator.comm.host import Host
from emulator.comm.links.faults import Network
from emulator.comm.links.routes import Hops
from emulator.comm.links.traffic import Traffic
from emulator.comm.protocol import Completion, Releaser
from emulator.comm.rank_tasks import RankTask as RankTask
from emulator.comm.workloads import Workloads
from emulator.kernel.choices import Choices
from emulator.kernel.tasks import Scheduler, Steps
from emulator.kernel.wait_history import WaitHistory
from emulator.model.faults.fault import FaultKind
from emulator.model.source import CallSite
from emulator.model.trace.calls import Call
from emulator.model.trace.digest import Digest
from emulator.model.trace.trace import Trace
from emulator.model.trace.waits import PARENT, Failure, RankWait, WaitSnapshot, WaitSubject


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
        self.has_threads = False  # whether any rank has started one
        self.thread_waits: dict[RankTask, Releaser] = {}  # of those parked on a lock or the like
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
        trace.start_time, trace.has_made_up_values = old.start_time, old.has_made_up_values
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
        self, rank: RankTask, hops: Hops, wait: RankWait, timeout: int | None, stalls: bool = True
    ) -> Steps[bool]:
        """Blocks while these links are down or slow. Returns False if the timeout passes first."""
        delays = True
        while obstacle := self.network.obstacle(hops, self.now, delays, stalls):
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

    def complete(
        self, rank: RankTask, completion: Completion, poster: RankTask | None = None
    ) -> None:
        """Keeps the completion for the rank's next turn, and wakes the rank if it can be woken.

        Of a rank's threads, it wakes those that wait in an operation, and the one that posted this.
        An event with no poster, such as a child's exit, wakes them all.
        """
        self.progressed_at = self.now
        if self.pollers:
            self.wake_pollers()
        if rank.completions is None:
            rank.completions = [completion]
        else:
            rank.completions.append(completion)
        self.interrupt(poster if poster is not None and poster.alive else rank)
        if rank.process is not None:
            for task in rank.tasks:
                if poster is None or (task.wait is not None and type(task.wait.subject) is Call):
                    self.interrupt(task)

    def snapshot_waits(self) -> WaitSnapshot:
        """Returns who waits for what. Failures of one instant share the view before the first."""
        if self._snapshot is not None and self._snapshot.time == self.now:
            return self._snapshot
        if self._history is None:
            self._history = WaitHistory((r.index, r.wait_of_rank()) for r in self.ranks)
            self._snapshot = WaitSnapshot(self.now, self._history.first)
        else:
            processes = {task.main for task in self.changed or () if task.index != PARENT}
            ranks = {process.owner or process for process in processes}
            changed = ((rank.index, rank.wait_of_rank()) for rank in ranks)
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
        snapshot = self.snapshot_waits()
        if wait.rank != PARENT:
            for task in (*(rank := self.ranks[wait.rank]).tasks, *rank.helpers):
                task.failed_at = self.now
            wait = rank.with_other_threads(wait)
        failure = Failure(wait, snapshot, message, closed_by, follows)
        self.trace.failures.append(failure)
        self.digest.event(self.now, wait.rank, "failure")
        return failure

    def notice(self, text: str) -> None:
        if text not in self.trace.notices:
            self.trace.notices.append(text)

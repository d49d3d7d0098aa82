"""The launcher ends an attempt: after a rank has failed, or to let a node join."""

from __future__ import annotations

import signal
from collections.abc import Callable, Sequence

from emulator.comm.world import RankTask, World
from emulator.engine.signals import Signals
from emulator.model.job import MONITOR_INTERVAL, TEARDOWN_GRACE, Job
from emulator.model.source import CallSite, ErrorInfo
from emulator.model.trace.rewinding import TraceState
from emulator.model.trace.waits import RankEnd, Status


class Teardown:
    """The trace ends at the launcher's SIGTERM, whatever the ranks' handlers go on to do.

    A handler makes calls that no peer expects, and exits as it pleases. None of that is a cause.
    """

    def __init__(
        self,
        world: World,
        job: Job,
        signals: Signals,
        stop: Callable[[Status], None],
        terminate: Callable[[RankTask, RankEnd], None],
    ) -> None:
        self._world, self._job, self._signals = world, job, signals
        self._stop, self._terminate = stop, terminate
        self._is_due = False
        self._at_sigterm: TraceState | None = None
        if job.next_join is not None:
            world.after(job.next_join - world.now, self._on_join)

    @property
    def has_begun(self) -> bool:
        return self._at_sigterm is not None

    def on_failure(self) -> None:
        if self._job.tears_down and not self._is_due:
            self._is_due = True
            self._world.after(MONITOR_INTERVAL, self._begin)

    def _on_join(self) -> None:
        """If another node has gone meanwhile, the failure that follows ends the attempt."""
        trace = self._world.trace
        if not (self._is_due or any(each.fault.takes_nodes for each in trace.injections)):
            self._is_due = True
            living = [rank for rank in self._world.ranks if rank.alive]
            if self._are_stuck(living):
                for wait in filter(None, [rank.wait_of_rank() for rank in living]):
                    self._world.fail(wait, None)
            trace.ended_on_purpose = frozenset(rank.index for rank in living)
            self._begin()

    def _are_stuck(self, ranks: Sequence[RankTask]) -> bool:
        """Whether only a timeout could follow. The restart would hide that from the report."""
        world = self._world
        return (
            not (world.ready or world.trace.injections)
            and all(task.is_in_torch_distributed for rank in ranks for task in rank.tasks)
            and world.is_only_a_deadline(world.next_time())
        )

    def _begin(self) -> None:
        world = self._world
        self._stop(Status.KILLED)
        living = [rank for rank in world.ranks if rank.alive]
        if any(self._signals.is_handled(rank, signal.SIGTERM) for rank in living):
            self._at_sigterm, world.is_stopped = TraceState(world.trace), False
            self._signals.terminate(living, TEARDOWN_GRACE, self._kill)

    def _kill(self, ranks: Sequence[RankTask], number: int) -> None:
        waits = [rank.wait_of_rank() for rank in ranks]
        for rank, wait in zip(ranks, waits, strict=True):
            site = wait.site if wait else rank.last_site or CallSite()
            error = ErrorInfo.of_signal(number, site.frames)
            self._terminate(rank, RankEnd(Status.KILLED, self._world.now, error))

    def finish(self) -> None:
        """Call it once the ranks have ended."""
        if self._at_sigterm is None:
            return
        trace = self._world.trace
        last_ends = dict(trace.ends)
        self._at_sigterm.restore()
        trace.ends_after_sigterm = {
            rank: end for rank, end in last_ends.items() if end is not trace.ends[rank]
        }

"""The ranks that a parent runs at one time, and what it means when the parent ends them."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field

from emulator.comm.host import Host
from emulator.model.source import ErrorInfo
from emulator.model.trace.rank_events import is_emulator_limit
from emulator.model.trace.rendezvous import KeyWait
from emulator.model.trace.trace import Trace
from emulator.model.trace.waits import PARENT, Failure, NoProgress, RankEnd, Status, WaitSnapshot
from emulator.model.units import MILLISECOND

_LONG_WAIT = 100 * MILLISECOND
_NO_RANKS = (
    "The script ran once, as one that spawns, but started no ranks. The workers of a Pool or an "
    "executor are not emulated. If it expects torchrun's ranks, run it with --no-spawns."
)


@dataclass
class Generation:
    trace: Trace
    hosts: list[Host] = field(default_factory=list)
    # Where the ranks were when the parent first ended one, or when it was last asked.
    last_seen: WaitSnapshot | None = None
    ended_by_parent: dict[int, ErrorInfo] = field(default_factory=dict)  # with its signal

    def count_parent_as_rank(self, parent: Host) -> None:
        """Makes the parent rank 0, for a program that started no ranks after all."""
        trace, self.hosts = self.trace, [parent]
        trace.world = 1
        trace.notices.append(_NO_RANKS)
        if trace.parent is not None and trace.parent.status is not Status.STUCK:
            trace.ends[0], trace.parent = trace.parent, None

    def trace_to_diagnose(self, parent_failed: bool) -> Trace:
        """Returns the trace without the parent. Ranks that are still alive count as finished.

        A parent that ends its ranks and then succeeds has ended them on purpose. One that then
        fails has given up on them, as a launcher does.
        """
        raw = self.trace
        finished = dict.fromkeys(range(raw.world), RankEnd(Status.FINISHED, raw.duration))
        trace = dataclasses.replace(
            raw,
            ends=finished | raw.ends,
            failures=[failure for failure in raw.failures if failure.wait.rank != PARENT],
            store_connects=[connect for connect in raw.store_connects if connect.rank != PARENT],
            events=[it for it in raw.events if it.rank != PARENT or is_emulator_limit(it.event)],
        )
        if not (self.last_seen and parent_failed and _end_at(trace, self.last_seen)):
            self._record_ends_by_parent(trace)
        for failure in trace.failures:
            for wait in (failure.wait, *failure.snapshot.waits.values()):
                if isinstance(wait.subject, KeyWait) and wait.subject.set_by == PARENT:
                    wait.subject.set_by = None
        return trace

    def _record_ends_by_parent(self, trace: Trace) -> None:
        trace.ended_on_purpose = frozenset(self.ended_by_parent)
        for rank, signal in self.ended_by_parent.items():
            end = trace.ends[rank]
            # The end counts as a failure if other ranks then failed without this one.
            if any(failure.snapshot.time >= end.time for failure in trace.failures):
                trace.ends[rank] = RankEnd(Status.FAILED, end.time, signal)


def _end_at(trace: Trace, snapshot: WaitSnapshot) -> bool:
    """If a rank had failed or was stuck by the snapshot, ends the trace there and returns True."""
    ends = [end for rank, end in trace.ends.items() if rank not in snapshot.waits]
    has_failed = any(end.status is Status.FAILED and end.time <= snapshot.time for end in ends)
    busy = NoProgress.SLEEPING, NoProgress.COMPUTING
    waiting = [wait for wait in snapshot.waits.values() if wait.subject not in busy]
    is_stuck = any(
        snapshot.time - wait.since >= _LONG_WAIT and not isinstance(wait.subject, NoProgress)
        for wait in waiting
    )
    if not (has_failed or is_stuck):
        return False
    trace.duration = snapshot.time
    trace.failures = [
        failure for failure in trace.failures if failure.snapshot.time <= snapshot.time
    ]
    for rank, wait in snapshot.waits.items():
        trace.ends[rank] = RankEnd(Status.KILLED, snapshot.time, wait=wait)
    for wait in () if has_failed else waiting:
        trace.failures.append(Failure(wait, snapshot, None))
        trace.ends[wait.rank] = RankEnd(Status.STUCK, snapshot.time, wait=wait)
    return True

"""The ranks that a parent has going at one time, and what its ending them says about them."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field

from emulator.comm.host import Host
from emulator.model.source import Error
from emulator.model.trace.records import (
    PARENT,
    End,
    Failure,
    KeyWait,
    Stall,
    Status,
    Trace,
    WaitSnapshot,
)
from emulator.model.trace.unseen import is_unseen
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
    dismissed: dict[int, Error] = field(default_factory=dict)

    def count_the_parent_as_a_rank(self, parent: Host) -> None:
        """For a program that started none after all."""
        trace, self.hosts = self.trace, [parent]
        trace.world = 1
        trace.notices.append(_NO_RANKS)
        if trace.parent is not None and trace.parent.status is not Status.STUCK:
            trace.ends[0], trace.parent = trace.parent, None

    def review(self, parent_failed: bool) -> Trace:
        """A trace to diagnose. Ranks that are still alive count as finished.

        A parent that ends its ranks and is content has dismissed them. One that then fails has
        given up on them, as a launcher does.
        """
        trace = dataclasses.replace(
            self.trace,
            ends={r: End(Status.FINISHED, self.trace.duration) for r in range(self.trace.world)}
            | self.trace.ends,
            failures=[it for it in self.trace.failures if it.wait.rank != PARENT],
            connectings=[it for it in self.trace.connectings if it.rank != PARENT],
            remarks=[it for it in self.trace.remarks if it.rank != PARENT or is_unseen(it.remark)],
        )
        if not (self.last_seen and parent_failed and _cut_short(trace, self.last_seen)):
            self._account_for_the_dismissed(trace)
        for failure in trace.failures:
            for wait in (failure.wait, *failure.impasse.waits.values()):
                if isinstance(wait.subject, KeyWait) and wait.subject.met_by == PARENT:
                    wait.subject.met_by = None
        return trace

    def _account_for_the_dismissed(self, trace: Trace) -> None:
        trace.dismissed = frozenset(self.dismissed)
        for rank, signal in self.dismissed.items():
            end = trace.ends[rank]
            if any(failure.impasse.time >= end.time for failure in trace.failures):
                trace.ends[rank] = End(Status.FAILED, end.time, signal)  # others missed it


def _cut_short(trace: Trace, moment: WaitSnapshot) -> bool:
    """Ends the trace at that moment, if a rank had failed by then or some were stuck."""
    over = {r: end for r, end in trace.ends.items() if r not in moment.waits}
    has_failed = any(e.status is Status.FAILED and e.time <= moment.time for e in over.values())
    waiting = [wait for wait in moment.waits.values() if wait.subject is not Stall.SLEEPING]
    is_stuck = any(
        moment.time - wait.since >= _LONG_WAIT and not isinstance(wait.subject, Stall)
        for wait in waiting
    )
    if not (has_failed or is_stuck):
        return False
    trace.duration = moment.time
    trace.failures = [it for it in trace.failures if it.impasse.time <= moment.time]
    for rank, wait in moment.waits.items():
        trace.ends[rank] = End(Status.KILLED, moment.time, wait=wait)
    for wait in () if has_failed else waiting:
        trace.failures.append(Failure(wait, moment, None))
        trace.ends[wait.rank] = End(Status.STUCK, moment.time, wait=wait)
    return True

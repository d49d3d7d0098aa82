"""Which nodes take part in the next attempt, and when it starts, as in torchrun's rendezvous."""

from __future__ import annotations

import math
from typing import NamedTuple

from emulator.diagnosis import wording
from emulator.model.active_nodes import ActiveNodes
from emulator.model.job import RESTART_TIME, Job
from emulator.model.trace.trace import Trace
from emulator.model.units import SECOND

# The defaults of torchrun's c10d rendezvous.
_UNTIL_COUNTED_AS_DEAD = 15 * SECOND  # three missed heartbeats
_LAST_CALL = 30 * SECOND  # for further nodes, once there are enough
_JOIN_TIMEOUT = 600 * SECOND


class _Absence(NamedTuple):
    since: int
    until: float


class NodePool:
    """A job's nodes over all its attempts, by their first numbers."""

    def __init__(self, job: Job) -> None:
        self._min_nodes = job.min_nodes or job.nodes
        self._is_elastic = self._min_nodes < job.nodes
        self._absences: dict[int, _Absence] = {}
        self.active_nodes = ActiveNodes.at_first(job.world, job.nodes)

    def next_attempt(self, trace: Trace, has_failed: bool) -> int | None:
        """Takes the attempt that has ended, and returns when the next starts, if it can."""
        before = self.active_nodes
        self._note_losses(trace)
        counts = {
            node: count + has_failed
            for node, count in zip(before.nodes, before.restart_counts, strict=True)
            if node not in self._absences
        }
        if (time := self._end_of_rendezvous(trace)) is None:
            return None
        start = time + RESTART_TIME
        self._absences = {node: away for node, away in self._absences.items() if away.until > start}
        nodes = tuple(node for node in range(before.max_nodes) if node not in self._absences)
        next_join = min((away.until for away in self._absences.values()), default=math.inf)
        self.active_nodes = ActiveNodes(
            nodes,
            before.max_nodes,
            before.ranks_per_node,
            tuple(counts.get(node, 0) for node in nodes),  # a node that is back has a new agent
            before.restarts_used + has_failed,
            None if next_join == math.inf else int(next_join),
        )
        return start

    def _note_losses(self, trace: Trace) -> None:
        active = self.active_nodes
        for injection in trace.injections:
            fault = injection.fault
            # In a job of fixed size, a node that is not said to be away is replaced at once.
            if not fault.takes_nodes or (fault.away_for is None and not self._is_elastic):
                continue
            away_for = math.inf if fault.away_for is None else fault.away_for
            absence = _Absence(injection.time, injection.time + fault.grace + away_for)
            for rank in fault.side[:: active.ranks_per_node]:
                if rank < trace.world:
                    node = active.first_number(rank) // active.ranks_per_node
                    self._absences[node] = absence

    def _end_of_rendezvous(self, trace: Trace) -> int | None:
        absences, now = self._absences.values(), trace.duration
        opens = max([now, *(away.since + _UNTIL_COUNTED_AS_DEAD for away in absences)])
        here = self.active_nodes.max_nodes - len(absences)
        arrivals = [opens] * here + sorted(max(away.until, opens) for away in absences)
        if (enough_at := arrivals[self._min_nodes - 1]) <= now + _JOIN_TIMEOUT:
            return int(min(arrivals[-1], enough_at + _LAST_CALL))
        there = sum(time <= now + _JOIN_TIMEOUT for time in arrivals)
        trace.notices.append(
            f"The ranks were not restarted: the job needs {wording.count(self._min_nodes, 'node')}"
            f", and had {there} when the rendezvous timed out after "
            f"{wording.duration(_JOIN_TIMEOUT)}."
        )
        return None


def note_active_nodes(trace: Trace, active: ActiveNodes) -> None:
    """Records how an attempt's nodes differ from the first attempt's."""
    missing = set(range(active.max_nodes)).difference(active.nodes)
    trace.missing_nodes = tuple(sorted(missing))
    if len(set(active.restart_counts)) > 1:
        trace.assumptions.append(
            f"In attempt {trace.attempt}, TORCHELASTIC_RESTART_COUNT differed between the nodes. "
            "As under torchrun, a node that is back counts from 0 again, so the count cannot "
            "serve as a prefix for the store's keys. With TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1, "
            "an elastic job needs no prefix."
        )

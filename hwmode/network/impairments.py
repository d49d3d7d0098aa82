"""What a fault does to packets: between which ranks, and when each packet gets through."""

from __future__ import annotations

import itertools
from collections.abc import Hashable
from typing import NamedTuple

from emulator.comm.links.cluster_routes import Routes
from emulator.comm.links.faults import LinkFault
from emulator.model.faults.fault import Fault, FaultKind
from emulator.model.job import Job
from emulator.model.trace.injections import Injection
from hwmode.network.addresses import Lane


class Way(NamedTuple):
    source: int
    target: int
    lane: Lane


def bytes_per_nanosecond(throttle: Fault) -> float:
    assert throttle.part is not None
    return throttle.part.rate * throttle.share


class Impairment:
    """Its times are the job's."""

    def __init__(self, injection: Injection, job: Job) -> None:
        self._link_fault = LinkFault(injection)
        self._links = self._find_links(job)  # ways that share bandwidth have the same one
        self._busy_until: dict[Hashable, float] = {}

    def _find_links(self, job: Job) -> dict[Way, Hashable]:
        injection, cluster = self._link_fault.injection, job.effective_cluster
        hops = list(itertools.permutations(range(job.world), 2))
        if (part := injection.fault.part) is None:
            crossing = (hop for hop in hops if self._link_fault.crosses([hop]))
            return {Way(*hop, lane): hop for hop in crossing for lane in Lane}
        assert cluster is not None
        routes, links = Routes(cluster), dict[Way, Hashable]()
        for (source, target), lane in itertools.product(hops, (Lane.SOCKETS, Lane.RAILS)):
            path = routes.between(source, target, lane is Lane.SOCKETS).path
            if crossed := path.links() & part.links:
                links[Way(source, target, lane)] = min(crossed), source in part.ranks
        return links

    def reopens_at(self, way: Way, now: int) -> float:
        """Returns `now` unless the way is cut."""
        fault = self._link_fault
        return fault.clears_at(now) if way in self._links and not fault.is_delay else now

    def transit_time(self, way: Way, size: int, now: int) -> float:
        injection = self._link_fault.injection
        fault, left = injection.fault, injection.until - now
        if way not in self._links or left <= 0:
            return 0
        if fault.kind is FaultKind.DELAY:
            return fault.by
        if fault.kind is not FaultKind.THROTTLE:
            return 0
        link = self._links[way]
        start = max(self._busy_until.get(link, now), now)
        self._busy_until[link] = start + size / bytes_per_nanosecond(fault)
        return min(self._busy_until[link] - now, left)

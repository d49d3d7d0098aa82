"""Traffic on a cluster: timed by the cost model, sharing links, and meeting faults on parts."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator

from emulator.comm.links.cluster_routes import Route, Routes
from emulator.comm.links.faults import LinkFault
from emulator.comm.links.routes import Hop, Hops, Mesh, Socket
from emulator.comm.links.traffic import Traffic
from emulator.kernel.clock import Clock
from emulator.model.faults.fault import FaultKind
from emulator.model.trace.calls import Call
from emulator.model.trace.injections import Injection, TransferTime
from emulator.model.trace.trace import Trace
from emulator.network.cluster import Cluster
from emulator.network.paths import LinkGroup
from emulator.network.sharing import BandwidthSharing, Demand, Flow, SharedPath

_NEGLIGIBLE = 0.05  # an operation that needs less of a link's time shares it with no other
_NOTICEABLE = 1.1  # the least slowdown that is blamed on a fault


def _moved(call: Call) -> int:
    """In an all-to-all, what a rank keeps for itself is not moved."""
    sends, receives = call.signature.sends, call.signature.receives
    return max(sum(sends), sum(receives)) - sends[call.position]


class PartFault(LinkFault):
    """A fault on a part of the cluster. The stores use a separate network."""

    def __init__(self, injection: Injection, cluster_routes: Routes, notices: list[str]) -> None:
        super().__init__(injection)
        assert injection.fault.part is not None
        self.part = injection.fault.part
        self._routes, self._notices = cluster_routes, notices
        self._links: dict[Route, list[LinkGroup]] = {}
        self._unused_notice = (
            f"No operation crossed {self.part.name} while `{self._fault.text}` lasted."
        )
        if self._unused_notice not in notices:
            notices.append(self._unused_notice)

    def links_on(self, route: Route) -> list[LinkGroup]:
        """Returns the route's groups of links that cross the part."""
        if route not in self._links:
            self._links[route] = route.path.through(self.part.links)
            if self._links[route] and self._unused_notice in self._notices:
                self._notices.remove(self._unused_notice)
        return self._links[route]

    def crosses(self, hops: Iterable[Hop] | Hops) -> bool:
        if isinstance(hops, Mesh):
            return bool(self.links_on(self._routes.of_sockets(hops.group)))
        if isinstance(hops, Socket):
            return bool(self.links_on(self._routes.between(hops.source, hops.target, True)))
        return False

    def _is_near(self, call: Call) -> bool:
        return bool(self.links_on(self._routes.of(call)))

    def _is_on_stream_route(self, call: Call) -> bool:
        return not call.was_buffered and self._is_near(call)


class ClusterTraffic(Traffic):
    def __init__(self, clock: Clock, cluster: Cluster, trace: Callable[[], Trace]) -> None:
        """`trace` returns the current one: each set of ranks that a parent starts has its own."""
        super().__init__(clock)
        self._trace, self._assumptions = trace, cluster.assumptions
        self._routes, self._sharing = Routes(cluster), BandwidthSharing(cluster)
        self._unshared = SharedPath()  # it has no links, so flows on sockets never meet
        self._faults: list[PartFault] = []  # those that have not ended
        self._flows: dict[Flow, tuple[Call, Route]] = {}
        self._transfer_times: dict[tuple[Route, Injection | None], TransferTime] = {}

    def can_outlast_timeout(self, call: Call) -> bool:
        return not call.group.traits.times_each_chunk

    def slowest(self, calls: Iterator[Call]) -> Call:
        first = next(calls)
        return max([first, *calls], key=_moved) if first.signature.sends else first

    def duration(self, call: Call) -> int:
        return round(self._routes.cost(self._routes.of(call), call).time)

    def carry(self, call: Call, jitter: int, done: Callable[[], None]) -> None:
        route, uses_sockets = self._routes.of(call), call.group.traits.uses_sockets
        cost = self._routes.cost(route, call)
        time = round(cost.time) + jitter
        demand = Demand(cost.local / (time or 1), cost.network / (time or 1))
        if self._assumptions and not uses_sockets:
            notices = self._trace().notices
            notices += [text for text in self._assumptions if text not in notices]
            self._assumptions = ()
        # A send that is buffered crosses the links when its receive comes.
        if call.was_buffered or (max(demand) < _NEGLIGIBLE and not self._faults):
            self._clock.after(time, done)
            return
        if route.shared is None:
            route.shared = self._unshared if uses_sockets else self._sharing.register(route.path)
        flow = Flow(self._clock, route.shared, time, demand, functools.partial(self._finish, done))
        self._flows[flow] = call, route
        if self._faults:
            self._apply_faults(flow)

    def _finish(self, done: Callable[[], None], flow: Flow) -> None:
        del self._flows[flow]
        done()

    def add_fault(self, injection: Injection) -> LinkFault:
        if injection.fault.part is None:
            return super().add_fault(injection)
        clock, is_inherited = self._clock, injection.time < self._trace().start
        fault = PartFault(injection, self._routes, [] if is_inherited else self._trace().notices)
        self._faults.append(fault)
        if injection.until < math.inf:
            clock.after(int(injection.until) - clock.now, lambda: self._remove_fault(fault))
        self._throttle(fault)
        return fault

    def _remove_fault(self, fault: PartFault) -> None:
        self._faults.remove(fault)
        self._throttle(fault)

    def _throttle(self, changed: PartFault) -> None:
        if changed.injection.fault.kind is not FaultKind.THROTTLE:
            return
        shares = dict.fromkeys(sorted(changed.part.links), 1.0)
        for fault in self._faults:
            for link in fault.part.links & changed.part.links:
                shares[link] = min(shares[link], fault.injection.fault.share)
        for share in sorted(set(shares.values())):
            self._sharing.limit([link for link, left in shares.items() if left == share], share)
        for flow in self._flows:
            self._apply_faults(flow)

    def _apply_faults(self, flow: Flow) -> None:
        """However many links a part has, no connection gets more than one of them has left."""
        call, route = self._flows[flow]
        slowdown, cause = 1.0, None
        for fault in self._faults:
            busiest = max(map(flow.demand.on, fault.links_on(route)), default=0)
            if (own := busiest / fault.injection.fault.share) > slowdown:
                slowdown, cause = own, fault.injection if own > _NOTICEABLE else None
        flow.set_throttling(slowdown)
        if not self._faults:
            return
        if (record := self._transfer_times.get((route, cause))) is None:
            record = TransferTime(call, route.path, self._clock.now, cause, flow.demand)
            self._transfer_times[route, cause] = record
            self._trace().transfer_times.append(record)
        if slowdown > record.slowdown:
            record.call, record.slowdown = call, slowdown
        record.demand = max(record.demand, flow.demand, key=sum)

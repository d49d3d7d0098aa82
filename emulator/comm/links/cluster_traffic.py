"""Traffic on a cluster: timed by the cost model, sharing links, and meeting faults on parts."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator

from emulator.comm.links import routes
from emulator.comm.links.cluster_routes import Route, Routes
from emulator.comm.links.faults import LinkFault
from emulator.comm.links.routes import Hop, Spokes
from emulator.comm.links.traffic import Traffic
from emulator.comm.world import World
from emulator.model.faults.fault import FaultKind
from emulator.model.trace.records import Call, Injection
from emulator.model.trace.transfer_times import TransferTime
from emulator.network.cluster import Cluster
from emulator.network.paths import Stretch
from emulator.network.sharing import Demand, Flow, Sharing

_NEGLIGIBLE = 0.05  # of a link's time. Such an operation slips through between the others
_NOTICEABLE = 1.1


def _moved(call: Call) -> int:
    """In an all-to-all, what a rank keeps for itself is not moved."""
    sends, receives = call.signature.sends, call.signature.receives
    return max(sum(sends), sum(receives)) - sends[call.position]


class PartFault(LinkFault):
    """It hits operations alone. Connecting and the stores have a network of their own."""

    def __init__(self, injection: Injection, ways: Routes, notices: list[str]) -> None:
        super().__init__(injection)
        assert injection.fault.part is not None
        self.part = injection.fault.part
        self._ways, self._notices = ways, notices
        self._on_the_way: dict[Route, list[Stretch]] = {}
        self._unmet = f"No operation crossed {self.part.name} while `{self._fault.text}` lasted."
        if self._unmet not in notices:
            notices.append(self._unmet)

    def stretches_of(self, way: Route) -> list[Stretch]:
        if way not in self._on_the_way:
            self._on_the_way[way] = way.path.through(self.part.links)
            if self._on_the_way[way] and self._unmet in self._notices:
                self._notices.remove(self._unmet)
        return self._on_the_way[way]

    def crosses(self, hops: Iterable[Hop] | Spokes) -> bool:
        return False

    def _is_near(self, call: Call) -> bool:
        return bool(self.stretches_of(self._ways.of(call)))

    def _lies_on_the_way(self, call: Call) -> bool:
        if call.group.backend != "gloo":
            return not call.was_buffered and self._is_near(call)
        if routes.common_route(call) is not None:
            return self._is_near(call)
        return any(self.stretches_of(self._ways.between(*hop, True)) for hop in routes.hops(call))


class ClusterTraffic(Traffic):
    def __init__(self, world: World, cluster: Cluster) -> None:
        super().__init__(world)
        self._world, self._guesses = world, cluster.guesses
        self._ways, self._sharing = Routes(cluster), Sharing(cluster)
        self._troubles: list[PartFault] = []  # that last
        self._flows: dict[Flow, tuple[Call, Route]] = {}
        self._passages: dict[tuple[Route, Injection | None], TransferTime] = {}

    def can_outlast_a_timeout(self, call: Call) -> bool:
        return call.group.backend != "gloo"  # whose timeout starts anew with each chunk

    def representative(self, calls: Iterator[Call]) -> Call:
        first = next(calls)
        return max([first, *calls], key=_moved) if first.signature.sends else first

    def duration(self, call: Call) -> int:
        return round(self._ways.cost(self._ways.of(call), call).time)

    def carry(self, call: Call, extra: int, done: Callable[[], None]) -> None:
        way, is_gloo = self._ways.of(call), call.group.backend == "gloo"
        cost = self._ways.cost(way, call)
        time = round(cost.time) + extra
        demand = Demand(cost.local / (time or 1), cost.network / (time or 1))
        if self._guesses and not is_gloo:
            for guess in self._guesses:
                self._world.notice(guess)
            self._guesses = ()
        # A send that is buffered crosses the links when its receive comes.
        if call.was_buffered or (max(demand) < _NEGLIGIBLE and not self._troubles):
            self._world.after(time, done)
            return
        if way.lane is None and not is_gloo:
            way.lane = self._sharing.lane(way.path)
        flow = Flow(self._world, time, demand, functools.partial(self._finish, done))
        self._flows[flow] = call, way
        if way.lane is not None:
            self._sharing.enter(way.lane, flow)
        if self._troubles:
            self._expose(flow)

    def _finish(self, done: Callable[[], None], flow: Flow) -> None:
        _, way = self._flows.pop(flow)
        if way.lane is not None:
            self._sharing.leave(way.lane, flow)
        done()

    def strike(self, injection: Injection) -> LinkFault:
        if injection.fault.part is None:
            return super().strike(injection)
        world, is_inherited = self._world, injection.time < self._world.trace.start
        trouble = PartFault(injection, self._ways, [] if is_inherited else world.trace.notices)
        self._troubles.append(trouble)
        if injection.until < math.inf:
            world.after(int(injection.until) - world.now, lambda: self._mend(trouble))
        self._throttle(trouble)
        return trouble

    def _mend(self, trouble: PartFault) -> None:
        self._troubles.remove(trouble)
        self._throttle(trouble)

    def _throttle(self, changed: PartFault) -> None:
        if changed.injection.fault.kind is not FaultKind.THROTTLE:
            return
        shares = dict.fromkeys(sorted(changed.part.links), 1.0)
        for trouble in self._troubles:
            for link in trouble.part.links & changed.part.links:
                shares[link] = min(shares[link], trouble.injection.fault.share)
        for share in sorted(set(shares.values())):
            self._sharing.limit([link for link, left in shares.items() if left == share], share)
        for flow in self._flows:
            self._expose(flow)

    def _expose(self, flow: Flow) -> None:
        """However many links a part has, no connection gets more than one of them has left."""
        call, way = self._flows[flow]
        drag, cause = 1.0, None
        for trouble in self._troubles:
            busiest = max(map(flow.demand.on, trouble.stretches_of(way)), default=0)
            if (own := busiest / trouble.injection.fault.share) > drag:
                drag, cause = own, trouble.injection
        if drag != flow.drag:
            self._sharing.hold_back(way.lane, flow, drag)
        if self._troubles:
            self._note(call, way, flow.demand, cause if drag > _NOTICEABLE else None, drag)

    def _note(
        self, call: Call, way: Route, demand: Demand, cause: Injection | None, slowdown: float
    ) -> None:
        passage = self._passages.get((way, cause))
        if passage is None:
            passage = TransferTime(call, way.path, self._world.now, cause, demand)
            self._world.trace.passages.append(self._passages.setdefault((way, cause), passage))
        if slowdown > passage.slowdown:
            passage.call, passage.slowdown = call, slowdown
        passage.demand = max(passage.demand, demand, key=sum)

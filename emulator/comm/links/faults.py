"""Which links between ranks are cut or slow, and until when."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple

from emulator.comm.links import routes
from emulator.comm.links.routes import Hop, Hops, Spokes
from emulator.model.faults.fault import FaultKind
from emulator.model.operations import POINT_TO_POINT
from emulator.model.trace.records import Call, Group, Injection


class Obstacle(NamedTuple):
    injection: Injection
    until: float  # infinite if it never clears


class LinkFault:
    """What a fault does to the links of its victims. A frozen rank passes nothing on either."""

    def __init__(self, injection: Injection) -> None:
        self.injection = injection
        self._fault = fault = injection.fault
        self._side = frozenset(injection.victims)
        self._peers = None if fault.peers is None else frozenset(fault.peers)
        self.is_delay = fault.kind is FaultKind.DELAY
        self.stops_things = fault.kind not in (FaultKind.DELAY, FaultKind.THROTTLE)
        self._verdicts: dict[Hashable, bool] = {}  # by route
        self._samples: dict[Group, list[int]] = {}

    def _leads_out(self, source: int, target: int) -> bool:
        if self._fault.kind is FaultKind.STALL:
            return source in self._side
        is_peer = target not in self._side if self._peers is None else target in self._peers
        return source in self._side and is_peer

    def _sample(self, group: Group) -> list[int]:
        """Two members of each sort, which stand for the rest."""
        if group not in self._samples:
            sorts: dict[tuple[bool, bool], list[int]] = {}
            for rank in group.members:
                sorts.setdefault((rank in self._side, rank in (self._peers or ())), []).append(rank)
            self._samples[group] = [rank for alike in sorts.values() for rank in alike[:2]]
        return self._samples[group]

    def crosses(self, hops: Iterable[Hop] | Spokes) -> bool:
        if isinstance(hops, Spokes):
            own = hops.rank
            others = (rank for rank in self._sample(hops.group) if rank != own)
            hops = [hop for rank in others for hop in ((own, rank), (rank, own))]
        both_ways = not self._fault.one_way
        return any(self._leads_out(a, b) or (both_ways and self._leads_out(b, a)) for a, b in hops)

    def hits(self, call: Call) -> bool:
        """Whether this member cannot finish without crossing it."""
        route = routes.common_route(call)
        if route is None:
            return self._lies_on_the_way(call)
        if route not in self._verdicts:
            self._verdicts[route] = self._is_near(call) and self._lies_on_the_way(call)
        return self._verdicts[route]

    def touches(self, call: Call) -> bool:
        """Whether it may hit any member of this call's operation."""
        if call.signature.kind in POINT_TO_POINT:
            return self.hits(call) or (call.partner is not None and self.hits(call.partner))
        return self._is_near(call) if routes.common_route(call) is None else self.hits(call)

    def _is_near(self, call: Call) -> bool:
        group = call.group
        if group not in self._verdicts:
            self._verdicts[group] = not self._side.isdisjoint(group.members)
        return self._verdicts[group]

    def _lies_on_the_way(self, call: Call) -> bool:
        return self.crosses(routes.hops(call))

    def clears_at(self, now: int) -> float:
        """When what is sent now gets through."""
        fault, end = self._fault, self.injection.until
        if now >= end or fault.kind is FaultKind.THROTTLE:
            return now
        if self.is_delay:
            return now + fault.by
        if fault.kind is FaultKind.FLAP:
            into_cycle = (now - self.injection.time) % (fault.down + fault.up)
            return min(now + max(fault.down - into_cycle, 0), end)
        return end


class Network:
    def __init__(self) -> None:
        self.troubles: list[LinkFault] = []

    def is_clear(self, call: Call) -> bool:
        """Whether no trouble so far can touch any member of this call's operation."""
        return not any(
            call.posted < trouble.injection.until and trouble.touches(call)
            for trouble in self.troubles
        )

    def obstacle(self, hops: Hops, now: int, delays: bool = True) -> Obstacle | None:
        return self._worst(lambda trouble: trouble.crosses(hops), now, delays)

    def obstacle_to(self, call: Call, now: int, delays: bool) -> Obstacle | None:
        return self._worst(lambda trouble: trouble.hits(call), now, delays)

    def _worst(
        self, is_in_the_way: Callable[[LinkFault], bool], now: int, delays: bool
    ) -> Obstacle | None:
        """What holds things up longest. Delays add up, and count once the links are all up."""
        found = [
            (trouble.is_delay, Obstacle(trouble.injection, until))
            for trouble in self.troubles
            if (until := trouble.clears_at(now)) > now and is_in_the_way(trouble)
        ]
        cuts = [obstacle for is_delay, obstacle in found if not is_delay]
        if cuts or not (found and delays):
            return max(cuts, key=lambda obstacle: obstacle.until, default=None)
        longest = max((obstacle for _, obstacle in found), key=lambda obstacle: obstacle.until)
        return longest._replace(until=now + sum(obstacle.until - now for _, obstacle in found))

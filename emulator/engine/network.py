"""Which links between ranks are cut or slow, and until when."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import NamedTuple

from emulator.faults.model import FaultKind
from emulator.trace.records import Injection

Hop = tuple[int, int]  # from one rank to another


class Obstacle(NamedTuple):
    injection: Injection
    until: float  # infinite if it never clears


class Trouble:
    """What a fault does to the links of its victims. A frozen rank passes nothing on either."""

    def __init__(self, injection: Injection) -> None:
        self.injection = injection
        self._fault = fault = injection.fault
        self._side = frozenset(injection.victims)
        self._peers = None if fault.peers is None else frozenset(fault.peers)
        self.is_delay = fault.kind is FaultKind.DELAY

    def _leads_out(self, source: int, target: int) -> bool:
        if self._fault.kind is FaultKind.STALL:
            return source in self._side
        is_peer = target not in self._side if self._peers is None else target in self._peers
        return source in self._side and is_peer

    def crosses(self, hops: Iterable[Hop]) -> bool:
        both_ways = not self._fault.one_way
        return any(self._leads_out(a, b) or (both_ways and self._leads_out(b, a)) for a, b in hops)

    def clears_at(self, now: int) -> float:
        """When what is sent now gets through."""
        fault, end = self._fault, self.injection.until
        if now >= end:
            return now
        if self.is_delay:
            return now + fault.by
        if fault.kind is FaultKind.FLAP:
            into_cycle = (now - self.injection.time) % (fault.down + fault.up)
            return min(now + max(fault.down - into_cycle, 0), end)
        return end


class Network:
    def __init__(self) -> None:
        self.troubles: list[Trouble] = []

    def obstacle(self, hops: Collection[Hop], now: int, delays: bool = True) -> Obstacle | None:
        """What holds these up longest. Delays add up, and count once the links are all up."""
        found = [
            (trouble.is_delay, Obstacle(trouble.injection, until))
            for trouble in self.troubles
            if (until := trouble.clears_at(now)) > now and trouble.crosses(hops)
        ]
        cuts = [obstacle for is_delay, obstacle in found if not is_delay]
        if cuts or not (found and delays):
            return max(cuts, key=lambda obstacle: obstacle.until, default=None)
        longest = max((obstacle for _, obstacle in found), key=lambda obstacle: obstacle.until)
        return longest._replace(until=now + sum(obstacle.until - now for _, obstacle in found))

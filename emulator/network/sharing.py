"""Operations that are under way at once, and slow each other where they share a link.

Alone, an operation keeps each of its links busy for some share of its time. Where the shares on a
link add up to more than it has, all that cross it slow down in proportion. A change on a link
touches only the operations on that link, and links that the same groups use count as one.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple, Protocol

from emulator.network.cluster import Cluster, Tier, tier_of
from emulator.network.paths import BOTH, Path, Stretch

_FULL = 1 << 40  # loads are whole numbers, so that they come back to exactly nothing


class Clock(Protocol):
    now: int

    def after(self, delay: int, action: Callable[[], None]) -> None: ...


class Demand(NamedTuple):
    """The share of its time for which an operation keeps its busiest links busy."""

    local: float
    network: float

    def on(self, stretch: Stretch) -> float:
        return stretch.weight * (self.local if stretch.is_local else self.network)


class Flow:
    """An operation under way. It goes at the pace of the link that is most overloaded."""

    __slots__ = (
        *("_alarm", "_clock", "_done", "_due", "_left", "_pace", "_pressures", "_since"),
        *("demand", "drag", "loads"),
    )

    def __init__(
        self, clock: Clock, time: int, demand: Demand, done: Callable[[Flow], None]
    ) -> None:
        self._clock, self._done, self.demand = clock, done, demand
        self._left, self._since, self._pace = float(time), clock.now, 1.0
        self._pressures: dict[float, int] = {}  # those above 1, and on how many links each is
        self.loads: dict[_Port, int] = {}
        self.drag = 1.0  # how much slower it is even alone, and so how much less it asks
        self._due = clock.now + time
        self._set_the_alarm()

    def feel(self, before: float, after: float) -> None:
        """The pressure on one of its links has changed. `retime` must follow."""
        pressures = self._pressures
        if before > 1 and (others := pressures.pop(before) - 1):
            pressures[before] = others
        if after > 1:
            pressures[after] = pressures.get(after, 0) + 1

    def start_over(self, drag: float) -> None:
        """It is on no link. `retime` must follow."""
        self.drag, self._pressures, self.loads = drag, {}, {}

    def retime(self) -> None:
        pace, now = self.drag * max(self._pressures, default=1.0), self._clock.now
        if pace != self._pace:
            self._left = max(self._left - (now - self._since) / self._pace, 0)
            self._since, self._pace, self._due = now, pace, now + round(self._left * pace)
            if self._due < self._alarm:
                self._set_the_alarm()

    def _set_the_alarm(self) -> None:
        self._alarm: float = self._due
        self._clock.after(self._due - self._clock.now, self._ring)

    def _ring(self) -> None:
        if self._clock.now != self._alarm:
            return  # it has been set anew since
        if self._clock.now < self._due:
            self._set_the_alarm()
        else:
            self._alarm = -math.inf
            self._done(self)


class _Port:
    """Links, each in one direction, that the same lanes use and that are therefore loaded alike."""

    __slots__ = ("_lanes", "capacity", "flows", "load", "size")

    def __init__(self, size: int, capacity: float = _FULL) -> None:
        self.size, self.capacity, self.load = size, capacity, 0
        self._lanes: list[tuple[Lane, Stretch]] = []
        self.flows: dict[Flow, None] = {}

    def serve(self, lane: Lane, stretch: Stretch) -> None:
        self._lanes.append((lane, stretch))
        lane.ports.append((self, stretch))

    def split_off(self, size: int) -> _Port:
        twin, self.size = _Port(size, self.capacity), self.size - size
        for lane, stretch in self._lanes:
            twin.serve(lane, stretch)
            for flow in lane.flows:
                twin.add(flow, stretch, {})  # it is loaded as this one is, so no pace changes
        return twin

    def change(self, load: int, capacity: float, touched: dict[Flow, None]) -> None:
        before, after = self.load / self.capacity, load / capacity
        self.load, self.capacity = load, capacity
        if before > 1 or after > 1:
            touched |= self.flows
            for flow in self.flows:
                flow.feel(before, after)

    def add(self, flow: Flow, stretch: Stretch, touched: dict[Flow, None]) -> None:
        if flow not in self.flows:
            self.flows[flow], flow.loads[self] = None, 0
            flow.feel(0, self.load / self.capacity)
        amount = int(flow.demand.on(stretch) / flow.drag * _FULL)
        flow.loads[self] += amount
        self.change(self.load + amount, self.capacity, touched)


class Lane:
    """A path, with the ports on it where operations can meet."""

    __slots__ = ("flows", "ports")

    def __init__(self) -> None:
        self.ports: list[tuple[_Port, Stretch]] = []
        self.flows: dict[Flow, None] = {}


class Sharing:
    def __init__(self, cluster: Cluster) -> None:
        self._uplink_capacity = cluster.uplink_capacity
        # The others can carry all that these let through.
        self._tiers = {Tier.LOCAL, Tier.NIC, *[Tier.UPLINK] * (cluster.oversubscription > 1)}
        self._ports: dict[int, _Port] = {}  # by link and direction

    def lane(self, path: Path) -> Lane:
        lane = Lane()
        for stretch in path.stretches:
            if stretch.tier is Tier.UPLINK:
                stretch = stretch._replace(weight=stretch.connections / self._uplink_capacity)
            if stretch.tier in self._tiers:
                for port in self._ports_for(stretch.links, stretch.directions):
                    port.serve(lane, stretch)
        return lane

    def _ports_for(self, links: Iterable[int], directions: tuple[int, ...]) -> list[_Port]:
        """Those that stand for just these. One that stood for others too is split."""
        alike: defaultdict[_Port | None, list[int]] = defaultdict(list)
        for way in (link + direction for link in links for direction in directions):
            alike[self._ports.get(way)].append(way)
        ports = []
        for port, ways in alike.items():
            if port is None or port.size > len(ways):
                port = _Port(len(ways)) if port is None else port.split_off(len(ways))
                self._ports.update(dict.fromkeys(ways, port))
            ports.append(port)
        return ports

    def enter(self, lane: Lane, flow: Flow) -> None:
        lane.flows[flow] = None
        touched = {flow: None}
        for port, stretch in lane.ports:
            port.add(flow, stretch, touched)
        _retime(touched)

    def leave(self, lane: Lane, flow: Flow) -> None:
        del lane.flows[flow]
        touched: dict[Flow, None] = {}
        for port, amount in flow.loads.items():
            del port.flows[flow]
            port.change(port.load - amount, port.capacity, touched)
        _retime(touched)

    def hold_back(self, lane: Lane | None, flow: Flow, drag: float) -> None:
        """Without a lane, it shares nothing."""
        if lane is not None:
            self.leave(lane, flow)
        flow.start_over(drag)
        if lane is not None:
            self.enter(lane, flow)
        flow.retime()

    def limit(self, links: Iterable[int], share: float) -> None:
        """Leaves each of these links with this share of its bandwidth."""
        touched: dict[Flow, None] = {}
        for port in self._ports_for((it for it in links if tier_of(it)[0] in self._tiers), BOTH):
            port.change(port.load, share * _FULL, touched)
        _retime(touched)


def _retime(flows: Iterable[Flow]) -> None:
    for flow in flows:
        flow.retime()

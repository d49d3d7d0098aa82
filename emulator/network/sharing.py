"""Operations that are under way at the same time slow each other down where they share a link.

Alone, an operation keeps each of its links busy for some fraction of its time. Where the fractions
on a link add up to more than one, all operations that cross it slow down in proportion. A change
on a link touches only the operations on that link.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple, Protocol

from emulator.network.cluster import Cluster, Tier, tier_of
from emulator.network.paths import BOTH, LinkGroup, TrafficPath

_FULL = 1 << 40  # the load of a full link. Loads are integers, so that they return to exactly zero


class FlowClock(Protocol):
    @property
    def now(self) -> int: ...

    def after(self, delay: int, action: Callable[[], None], /) -> object: ...


class Demand(NamedTuple):
    """The fraction of its time for which an operation keeps its busiest links busy."""

    local: float
    network: float

    def on(self, group: LinkGroup) -> float:
        return group.weight * (self.local if group.is_local else self.network)


class Flow:
    """An operation that is under way on a path. It goes at the pace of its most overloaded link."""

    __slots__ = (
        *("_clock", "_done", "_due", "_overloads", "_since", "_slowdown", "_timer", "_work_left"),
        *("_path", "demand", "loads", "throttling"),
    )

    def __init__(
        self, clock: FlowClock, path: SharedPath, time: int, demand: Demand, done: FlowCallback
    ) -> None:
        self._clock, self._path, self._done, self.demand = clock, path, done, demand
        self._work_left, self._since, self._slowdown = float(time), clock.now, 1.0
        self.throttling = 1.0  # a throttled link makes it this much slower, and so lighter
        self._due = clock.now + time
        self._set_timer()
        self._enter()

    def _enter(self) -> None:
        self._overloads: dict[float, int] = {}  # how many ports have each utilization above 1
        self.loads: dict[_Port, int] = {}
        self._path.flows[self] = None
        affected = {self: None}
        for port, group in self._path.ports:
            port.add(self, group, affected)
        _retime(affected)

    def _leave(self) -> None:
        del self._path.flows[self]
        affected: _Flows = {}
        for port, amount in self.loads.items():
            del port.flows[self]
            port.update(port.load - amount, port.capacity, affected)
        _retime(affected)

    def set_throttling(self, throttling: float) -> None:
        if throttling != self.throttling:
            self._leave()
            self.throttling = throttling
            self._enter()

    def utilization_changed(self, before: float, after: float) -> None:
        """Records a change on one of the flow's ports. The caller must then call `retime`."""
        overloads = self._overloads
        if before > 1 and (others := overloads.pop(before) - 1):
            overloads[before] = others
        if after > 1:
            overloads[after] = overloads.get(after, 0) + 1

    def retime(self) -> None:
        slowdown, now = self.throttling * max(self._overloads, default=1.0), self._clock.now
        if slowdown != self._slowdown:
            self._work_left = max(self._work_left - (now - self._since) / self._slowdown, 0)
            self._since, self._slowdown = now, slowdown
            self._due = now + round(self._work_left * slowdown)
            if self._due < self._timer:
                self._set_timer()

    def _set_timer(self) -> None:
        self._timer: float = self._due
        self._clock.after(self._due - self._clock.now, self._on_timer)

    def _on_timer(self) -> None:
        if self._clock.now != self._timer:
            return  # an earlier timer has replaced this one
        if self._clock.now < self._due:
            self._set_timer()
        else:
            self._timer = -math.inf
            self._leave()
            self._done(self)


FlowCallback = Callable[[Flow], None]
_Flows = dict[Flow, None]  # a set that keeps its order


class _Port:
    """Directed links that the same paths use. Their loads are equal, so they count as one."""

    __slots__ = ("_paths", "capacity", "flows", "link_count", "load")

    def __init__(self, link_count: int, capacity: float = _FULL) -> None:
        self.link_count, self.capacity, self.load = link_count, capacity, 0
        self._paths: list[tuple[SharedPath, LinkGroup]] = []
        self.flows: _Flows = {}

    def attach(self, path: SharedPath, group: LinkGroup) -> None:
        self._paths.append((path, group))
        path.ports.append((self, group))

    def split_off(self, link_count: int) -> _Port:
        twin = _Port(link_count, self.capacity)
        self.link_count -= link_count
        for path, group in self._paths:
            twin.attach(path, group)
            for flow in path.flows:
                twin.add(flow, group, {})  # the twin has this port's load, so no flow is affected
        return twin

    def update(self, load: int, capacity: float, affected: _Flows) -> None:
        before, after = self.load / self.capacity, load / capacity
        self.load, self.capacity = load, capacity
        if before > 1 or after > 1:
            affected |= self.flows
            for flow in self.flows:
                flow.utilization_changed(before, after)

    def add(self, flow: Flow, group: LinkGroup, affected: _Flows) -> None:
        if flow not in self.flows:
            self.flows[flow], flow.loads[self] = None, 0
            flow.utilization_changed(0, self.load / self.capacity)
        amount = int(flow.demand.on(group) / flow.throttling * _FULL)
        flow.loads[self] += amount
        self.update(self.load + amount, self.capacity, affected)


class SharedPath:
    """A path's ports, where its flows can meet those of other paths."""

    __slots__ = ("flows", "ports")

    def __init__(self) -> None:
        self.ports: list[tuple[_Port, LinkGroup]] = []
        self.flows: _Flows = {}


class BandwidthSharing:
    def __init__(self, cluster: Cluster) -> None:
        self._uplink_capacity = cluster.uplink_capacity
        # Only these tiers can be bottlenecks. The others carry all that these let through.
        self._tiers = {Tier.LOCAL, Tier.NIC}
        if cluster.oversubscription > 1:
            self._tiers.add(Tier.UPLINK)
        self._ports: dict[int, _Port] = {}  # by directed link

    def register(self, path: TrafficPath) -> SharedPath:
        """Returns the path in the form that its flows take."""
        shared = SharedPath()
        for group in path.link_groups:
            if group.tier is Tier.UPLINK:
                group = group._replace(weight=group.connections / self._uplink_capacity)
            if group.tier in self._tiers:
                for port in self._ports_for(group.links, group.directions):
                    port.attach(shared, group)
        return shared

    def _ports_for(self, links: Iterable[int], directions: tuple[int, ...]) -> list[_Port]:
        """Returns ports that hold exactly these links, splitting any that holds others too."""
        by_port: defaultdict[_Port | None, list[int]] = defaultdict(list)
        for directed in (link + direction for link in links for direction in directions):
            by_port[self._ports.get(directed)].append(directed)
        ports = []
        for port, wanted in by_port.items():
            if port is None or port.link_count > len(wanted):
                port = _Port(len(wanted)) if port is None else port.split_off(len(wanted))
                self._ports.update(dict.fromkeys(wanted, port))
            ports.append(port)
        return ports

    def limit(self, links: Iterable[int], share: float) -> None:
        """Leaves each of these links with this fraction of its bandwidth."""
        affected: _Flows = {}
        shared_links = (link for link in links if tier_of(link)[0] in self._tiers)
        for port in self._ports_for(shared_links, BOTH):
            port.update(port.load, share * _FULL, affected)
        _retime(affected)


def _retime(flows: Iterable[Flow]) -> None:
    for flow in flows:
        flow.retime()

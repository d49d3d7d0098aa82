"""Which links between ranks are cut or slow, and until when."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from emulator.backends.gloo.routes import is_held_up
from emulator.backends.outages import Cut, Outage
from emulator.comm.links import routes
from emulator.comm.links.routes import Hop, Hops, Mesh, Socket, Spokes
from emulator.model.faults.fault import EVERY_ATTEMPT, ON_THE_NETWORK, FaultKind
from emulator.model.job import Job
from emulator.model.trace.calls import Call, Group
from emulator.model.trace.injections import Injection


class Obstacle(NamedTuple):
    injection: Injection
    until: float  # infinite if it never clears


class LinkFault:
    """What a fault does to the links of its victims. A frozen rank passes nothing on either."""

    def __init__(self, injection: Injection) -> None:
        self.injection = injection
        self._fault = fault = injection.fault
        self._victims = frozenset(injection.victims)
        self._peers = None if fault.peers is None else frozenset(fault.peers)
        self.is_delay = fault.kind is FaultKind.DELAY
        self.stops_transfers = fault.kind not in (FaultKind.DELAY, FaultKind.THROTTLE)
        self._hits: dict[Hashable, bool] = {}  # by common route, or by group
        self._cuts: dict[Group, Cut] = {}
        self._samples: dict[Group, list[int]] = {}

    def _blocks(self, source: int, target: int) -> bool:
        if self._fault.kind is FaultKind.STALL:
            return source in self._victims
        is_peer = target not in self._victims if self._peers is None else target in self._peers
        return source in self._victims and is_peer

    def _sample(self, group: Group) -> list[int]:
        """Returns the first and the last member of each class that the fault tells apart."""
        if group not in self._samples:
            classes: defaultdict[tuple[bool, bool], list[int]] = defaultdict(list)
            for rank in group.members:
                classes[rank in self._victims, rank in (self._peers or ())].append(rank)
            self._samples[group] = [alike[at] for alike in classes.values() for at in (0, -1)]
        return self._samples[group]

    def _sampled_hops(self, hops: Spokes | Mesh) -> list[Hop]:
        own, sample = hops.rank, self._sample(hops.group)
        pairs = [(own, rank) for rank in sample]
        if isinstance(hops, Mesh) and self._peers is not None:
            position_of = hops.group.members.index
            before = [rank for rank in sample if position_of(rank) < position_of(own)]
            pairs += [(a, b) for a in before for b in sample if b not in before]
        return [hop for a, b in pairs if a != b for hop in ((a, b), (b, a))]

    def crosses(self, hops: Iterable[Hop] | Hops) -> bool:
        if isinstance(hops, Spokes | Mesh):
            hops = self._sampled_hops(hops)
        elif isinstance(hops, Socket):
            hops = [(hops.source, hops.target)]
        both_ways = not self._fault.one_way
        return any(self._blocks(a, b) or (both_ways and self._blocks(b, a)) for a, b in hops)

    def hits(self, call: Call, now: int, start_times: Mapping[int, int]) -> bool:
        """Whether this member of an operation still needs a link that the fault affects."""
        route = routes.common_route(call)
        if route is None:
            return self._is_on_route(call, now, start_times)
        if route not in self._hits:
            self._hits[route] = self._is_near(call) and self._is_on_route(call, now, start_times)
        return self._hits[route]

    def _is_near(self, call: Call) -> bool:
        group = call.group
        if group not in self._hits:
            self._hits[group] = not self._victims.isdisjoint(group.members)
        return self._hits[group]

    def _is_on_route(self, call: Call, now: int, start_times: Mapping[int, int]) -> bool:
        if call.group.traits.uses_streams:
            return self._is_on_stream_route(call)
        signature = call.signature
        if call.partner is not None:
            signature = signature._replace(peer=call.partner.position)
        return is_held_up(signature, call.position, self.outage(call.group, now, start_times))

    def _is_on_stream_route(self, call: Call) -> bool:
        return self.crosses(routes.hops_on_a_stream(call))

    def outage(self, group: Group, now: int, start_times: Mapping[int, int]) -> Outage:
        """Returns the fault as a Gloo operation meets it, whose members started at those times."""

        def blocks(source: int, target: int) -> bool:
            return self.crosses(Socket(group.members[source], group.members[target]))

        def was_early(position: int) -> bool:
            start = start_times.get(position)
            if start is None or self.is_delay or self._fault.kind not in ON_THE_NETWORK:
                return False
            return start < self.injection.time or self.clears_at(start) < now

        if group not in self._cuts:
            self._cuts[group] = Cut(len(group.members), blocks)
        return Outage(self._cuts[group], was_early)

    def clears_at(self, now: int) -> float:
        """Returns when what is sent now gets through."""
        fault, end = self._fault, self.injection.until
        if not self.injection.time <= now < end or fault.kind is FaultKind.THROTTLE:
            return now
        if self.is_delay:
            return now + fault.by
        if fault.kind is FaultKind.FLAP:
            into_cycle = (now - self.injection.time) % (fault.down + fault.up)
            return min(now + max(fault.down - into_cycle, 0), end)
        return end


class Network:
    """The faults on links so far, including those that are over."""

    def __init__(self) -> None:
        self.faults: list[LinkFault] = []

    def obstacle(
        self, hops: Hops, now: int, delays: bool = True, stalls: bool = True
    ) -> Obstacle | None:
        def is_in_the_way(fault: LinkFault) -> bool:
            is_a_stall = fault.injection.fault.kind is FaultKind.STALL
            return (stalls or not is_a_stall) and fault.crosses(hops)

        return self._worst(is_in_the_way, now, delays)

    def obstacle_to(
        self, call: Call, now: int, start_times: Mapping[int, int], delays: bool
    ) -> Obstacle | None:
        return self._worst(lambda fault: fault.hits(call, now, start_times), now, delays)

    def outages(
        self, call: Call, now: int, start_times: Mapping[int, int], blocker: Injection | None
    ) -> list[Outage]:
        """A delay counts only if it is the call's `blocker`."""
        return [
            fault.outage(call.group, now, start_times)
            for fault in self.faults
            if fault.injection.fault.kind in ON_THE_NETWORK and fault.clears_at(now) > now
            if fault.injection is blocker or not fault.is_delay
        ]

    def _worst(
        self, is_in_the_way: Callable[[LinkFault], bool], now: int, delays: bool
    ) -> Obstacle | None:
        """Returns the longest obstacle. Delays add up, and count once no link is cut."""
        found = [
            (fault.is_delay, Obstacle(fault.injection, until))
            for fault in self.faults
            if (until := fault.clears_at(now)) > now and is_in_the_way(fault)
        ]
        cuts = [obstacle for is_delay, obstacle in found if not is_delay]
        if cuts or not (found and delays):
            return max(cuts, key=lambda obstacle: obstacle.until, default=None)
        longest = max((obstacle for _, obstacle in found), key=lambda obstacle: obstacle.until)
        return longest._replace(until=now + sum(obstacle.until - now for _, obstacle in found))


def lasting_injections(
    fired: Iterable[Injection], earlier: Job, job: Job, now: int
) -> list[Injection]:
    """Link faults outlast a restart, except those that fire anew in every attempt."""
    return [
        _on_the_same_nodes(injection, earlier, job)
        for injection in fired
        if injection.fault.kind in ON_THE_NETWORK and injection.fault.attempt != EVERY_ATTEMPT
        if now < injection.until
    ]


def _on_the_same_nodes(injection: Injection, earlier: Job, job: Job) -> Injection:
    active = job.active_nodes
    if active is None or (active.is_everyone and earlier.world == job.world):
        return injection

    def numbers_of(ranks: Sequence[int]) -> tuple[int, ...]:
        return active.numbers_of(earlier.first_numbers(ranks))

    fault, victims = injection.fault.renumbered(numbers_of), numbers_of(injection.victims)
    return replace(injection, fault=fault, victims=victims)

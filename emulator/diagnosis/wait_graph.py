"""The wait-for graph at the moment when a wait failed."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable
from typing import NamedTuple

import networkx as nx

from emulator.backends import gloo
from emulator.diagnosis.history import History
from emulator.faults.model import ON_THE_NETWORK
from emulator.trace.operations import POINT_TO_POINT
from emulator.trace.records import Call, Connecting, Impasse, Joining, KeyWait, Stall, Status, Wait
from emulator.trace.units import SECOND

# How soon after its operation fails a rank that was polling it has ended.
_PROMPTLY = 60 * SECOND


class Need(NamedTuple):
    """What a wait lacks. Ranks that wait for the same thing share one."""

    key: Hashable
    absent: dict[int, int | None]  # when each came in the end, if it did
    any_will_do: bool = False


class WaitGraph:
    """Ranks point to their needs, and needs to the ranks that they lack.

    Going through the need keeps a collective at 2N edges instead of N².
    """

    def __init__(self, history: History, impasse: Impasse, failed: Iterable[Wait]) -> None:
        self._history = history
        self.time = impasse.time
        self.failed = {wait.rank: wait for wait in failed}
        self.waits = {**{r: self._behind(w) for r, w in impasse.waits.items()}, **self.failed}
        self.frozen = history.frozen(self.time)
        for rank, stall in self.frozen.items():
            site = (
                stall.site if stall.site.frames or rank not in self.waits else self.waits[rank].site
            )
            self.waits[rank] = Wait(rank, Stall.FROZEN, site, stall.time)
        ends = history.trace.ends
        self._dead = {rank for rank in history.struck_down if ends[rank].time <= self.time}
        self.needs: dict[int, Need] = {}
        self._shared: dict[Hashable, Need] = {}
        self._graph: nx.DiGraph[Hashable] = nx.DiGraph()
        self._graph.add_nodes_from(self.failed)
        for rank, wait in self.waits.items():
            need = self._need(wait)
            if need is not None and need.absent:
                self.needs[rank] = need
                if need.key not in self._graph:
                    self._graph.add_edges_from((need.key, other) for other in need.absent)
                self._graph.add_edge(rank, need.key)
        layers = nx.bfs_layers(self._graph, list(self.failed))
        self._graph = self._graph.subgraph(node for layer in layers for node in layer)

    @property
    def involved(self) -> list[int]:
        """The ranks whose waits failed, and all that they wait for, however indirectly."""
        return sorted(node for node in self._graph if isinstance(node, int))

    def sinks(self) -> list[int]:
        return [rank for rank in self.involved if rank not in self.needs]

    def waiting_for(self, ranks: Iterable[int]) -> list[int]:
        wanted = set(ranks)
        keys = {need.key for need in self._distinct_needs() if not wanted.isdisjoint(need.absent)}
        return sorted(rank for rank, need in self.needs.items() if need.key in keys)

    def arrivals(self) -> dict[int, int]:
        """The ranks that came after all, and when."""
        needs = self._distinct_needs()
        return {r: time for need in needs for r, time in need.absent.items() if time is not None}

    def _distinct_needs(self) -> list[Need]:
        return list({n.key: n for n in self.needs.values() if n.key in self._graph}.values())

    def deadlocked(self) -> list[int]:
        """The ranks on a cycle, with those that wait in the same operations."""
        graph = self._graph.copy()
        stuck = {rank for rank, need in self.needs.items() if rank in graph}
        for need in self._distinct_needs():
            if need.any_will_do and not stuck.issuperset(need.absent):
                graph.remove_node(need.key)
        cycles = [part for part in nx.strongly_connected_components(graph) if len(part) > 1]
        keys = {node for part in cycles for node in part}
        return sorted(rank for rank, need in self.needs.items() if need.key in keys)

    def _behind(self, wait: Wait) -> Wait:
        """A rank that sleeps until its own operation fails is polling that operation."""
        if wait.subject in (Stall.SLEEPING, Stall.POLLING):
            later = [f for f in self._history.failures[wait.rank] if f.impasse.time >= self.time]
            call = later[0].wait.subject if later else None
            if isinstance(call, Call) and call.posted <= self.time:
                until, calls = later[0].impasse.time, self._history.calls[wait.rank]
                end = self._history.fate(wait.rank).time
                if end <= until + _PROMPTLY and not any(
                    self.time < c.posted < until for c in calls
                ):
                    return wait._replace(subject=call)
        return wait

    def _need(self, wait: Wait) -> Need | None:
        holdup = self._history.holdup(wait.subject, self.time)
        if (
            holdup
            and not isinstance(wait.subject, Call)
            and holdup.fault.kind not in ON_THE_NETWORK
        ):
            return Need(
                (wait.subject,), self._lacking(holdup.victims, dict.fromkeys(holdup.victims, 0))
            )
        match wait.subject:
            case Call() as call if call.signature.kind in POINT_TO_POINT:
                return self._of_message(call)
            case Call() as call:
                return self._of_collective(call)
            case Joining() as joining:
                return self._of_joining(joining)
            case Connecting() as connecting:
                return self._of_connecting(connecting)
            case KeyWait(met_by=int(writer), met_at=time) as subject if writer != wait.rank:
                return Need((subject,), {writer: time})
        return None

    def _lacking(self, ranks: Iterable[int], came: dict[int, int]) -> dict[int, int | None]:
        """A rank that has come is no help while it is frozen, or once it is dead."""
        lacking: dict[int, int | None] = {}
        for rank in ranks:
            awake = self.frozen[rank].until if rank in self.frozen else 0
            time = math.inf if rank in self._dead else max(came.get(rank, math.inf), awake)
            if time > self.time:
                lacking[rank] = None if time == math.inf else int(time)
        return lacking

    def _of_collective(self, call: Call) -> Need:
        members = call.group.members
        is_gloo = call.group.backend == "gloo"
        positions = gloo.needs(call.signature, call.position, len(members)) if is_gloo else None
        key = call.group, call.seq, None if positions is None else call.rank
        if key not in self._shared:
            calls = self._history.rounds[call.group][call.seq - 1]
            needed = members if positions is None else [members[p] for p in positions]
            offers = (calls[r] for r in needed if r in calls and not self._has_given_up(calls[r]))
            came = {offer.rank: offer.arrival for offer in offers if offer.arrival is not None}
            self._shared[key] = Need(key, self._lacking(needed, came))
        return self._shared[key]

    def _has_given_up(self, call: Call) -> bool:
        """Where nobody is told of a peer's failure, one that has failed is as good as absent."""
        if call.group.backend == "gloo":
            return False
        end = self._history.fate(call.rank)
        if call.ended is None:
            return end.status is Status.FAILED and end.time < self.time
        return call.error is not None and call.ended < self.time

    def _of_message(self, call: Call) -> Need:
        if call.partner is not None:
            partner = call.partner
            return Need(
                (call,), self._lacking([partner.rank], {partner.rank: partner.arrival or 0})
            )
        members, peer = call.group.members, call.signature.peer
        peers = [r for r in members if r != call.rank] if peer is None else [members[peer]]
        came = {
            other.rank: other.arrival
            for rank in peers
            for other in reversed(self._history.calls[rank])
            if other.arrival is not None and other.arrival > self.time and other.could_meet(call)
        }
        wildcard = peer is None
        return Need((call,), self._lacking(came if wildcard and came else peers, came), wildcard)

    def _of_joining(self, joining: Joining) -> Need:
        trace, own = self._history.trace, joining.enrolment._replace(position=0)
        if (own,) not in self._shared:
            # Earlier groups of this name, since destroyed, do not count.
            alike = [
                other
                for other in reversed(trace.joinings)
                if other.enrolment._replace(position=0) == own and other.group is joining.group
            ]
            came = self._dialled_late() if own.is_default else {}
            came |= {other.rank: other.posted for other in alike}
            expected = own.declared or range(min(own.size, trace.world))
            self._shared[own,] = Need((own,), self._lacking(expected, came))
        return self._shared[own,]

    def _dialled_late(self) -> dict[int, int]:
        """A late rank may find the store's server gone, and get no further than dialling."""
        connectings = reversed(self._history.trace.connectings)
        return {each.rank: each.posted for each in connectings if each.posted > self.time}

    def _of_connecting(self, connecting: Connecting) -> Need:
        trace = self._history.trace
        same_port = [each for each in reversed(trace.connectings) if each.port == connecting.port]
        if connecting.is_server:
            came = {each.rank: each.posted for each in same_port}
            expected = range(min(connecting.expected or 0, trace.world))
            return Need((connecting,), self._lacking(expected, came))
        servers = {e.rank: e.posted for e in same_port if e.is_server and e.posted > self.time}
        servers.pop(connecting.rank, None)
        return Need((connecting,), self._lacking(servers, servers))

"""Connecting a group: its members meet under one prefix of one store."""

from __future__ import annotations

from collections import defaultdict

from emulator.backends import gloo, stores
from emulator.backends.stores import Flavour, Refusal
from emulator.engine.messages import JoinGroup
from emulator.engine.store_servers import Servers
from emulator.engine.transport import Transport
from emulator.engine.world import Rank, Steps, World
from emulator.trace.records import Joining

_Meeting = dict[int, tuple[Rank, Joining]]  # by position


class Rendezvous:
    def __init__(self, world: World, servers: Servers, transport: Transport) -> None:
        self._world = world
        self._servers = servers
        self._transport = transport
        self._open: defaultdict[object, list[_Meeting]] = defaultdict(list)

    def join(self, rank: Rank, request: JoinGroup) -> Steps[int | Refusal]:
        """The group's id, once every member has come."""
        world = self._world
        handle = self._servers.handles.get(request.enrolment.store)
        enrolment = request.enrolment._replace(store=handle.server.data.id if handle else -1)
        joining = Joining(rank.index, enrolment, request.site, world.now)
        world.trace.joinings.append(joining)
        world.digest.event(world.now, rank.index, f"join {enrolment.position} {enrolment.size}")

        meetings = self._open[enrolment._replace(position=0)]
        meeting = next((m for m in meetings if enrolment.position not in m), None)
        if meeting is None:
            meetings.append(meeting := {})
        meeting[enrolment.position] = rank, joining
        if len(meeting) == enrolment.size:
            meetings.remove(meeting)
            self._connect([meeting[position] for position in range(enrolment.size)])
        else:
            flavour = handle.server.data.flavour if handle else Flavour.HASH
            wait = world.wait_for(rank, joining, request.site)
            try:
                yield from world.block(rank, wait, stores.patience(flavour, request.timeout))
                awaited = min(set(range(enrolment.size)) - meeting.keys(), default=0)
            finally:
                if joining.group is None:
                    del meeting[enrolment.position]
            if joining.group is None:
                key = f"{enrolment.prefix}0/{self._first_absent(joining, awaited)}"
                refusal = stores.timed_out(flavour, "wait", [key], request.timeout)
                world.fail(wait, refusal.message)
                return refusal
        yield world.pause(gloo.LATENCY)
        assert joining.group is not None
        return joining.group.id

    def _first_absent(self, joining: Joining, fallback: int) -> int:
        """A member that has timed out is not awaited: its key stays in the store."""
        own = joining.enrolment
        came = {
            other.enrolment.position
            for other in self._world.trace.joinings
            if other.group is None and other.enrolment[:2] == own[:2]
        }
        return min(set(range(own.size)) - came, default=fallback)

    def _connect(self, members: list[tuple[Rank, Joining]]) -> None:
        enrolment = members[0][1].enrolment
        ranks = [rank for rank, _ in members]
        group = self._transport.connect(enrolment.name, ranks, enrolment.is_default)
        self._world.progress()
        for rank, joining in members:
            joining.group = group
            rank.wake()

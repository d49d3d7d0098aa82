"""Connecting a group: its members meet under one prefix of one store."""

from __future__ import annotations

from collections import defaultdict

from emulator.backends import gloo, stores
from emulator.backends.stores import Flavour, Refusal
from emulator.engine.messages import JoinGroup
from emulator.engine.store_servers import Server, Servers
from emulator.engine.transport import Transport
from emulator.engine.world import Rank, Steps, World
from emulator.trace.records import Joining, Wait

_Meeting = dict[int, tuple[Rank, Joining]]  # by position


def _flavour(server: Server | None) -> Flavour:
    return server.data.flavour if server else Flavour.HASH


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

        server = handle.server if handle else None
        wait = world.wait_for(rank, joining, request.site)
        if not (server and server.has_crashed):
            yield from self._meet(rank, joining, server, wait, request.timeout)
        if joining.group is None:
            return self._refuse(joining, server, wait, request.timeout)
        if world.network.troubles:
            peers = [peer for peer in joining.group.members if peer != rank.index]
            hops = [hop for peer in peers for hop in ((rank.index, peer), (peer, rank.index))]
            if not (yield from world.get_across(rank, hops, wait, request.timeout or None)):
                world.fail(wait, gloo.CANNOT_CONNECT)
                return Refusal("RuntimeError", gloo.CANNOT_CONNECT)
        yield world.pause(gloo.LATENCY)
        return joining.group.id

    def _meet(
        self, rank: Rank, joining: Joining, server: Server | None, wait: Wait, timeout: int
    ) -> Steps[None]:
        enrolment = joining.enrolment
        meetings = self._open[enrolment._replace(position=0)]
        meeting = next((m for m in meetings if enrolment.position not in m), None)
        if meeting is None:
            meetings.append(meeting := {})
        meeting[enrolment.position] = rank, joining
        if len(meeting) == enrolment.size:
            meetings.remove(meeting)
            self._connect([meeting[position] for position in range(enrolment.size)])
            return
        waiters = server.joiners if server else []
        waiters.append(rank)
        try:
            yield from self._world.block(rank, wait, stores.patience(_flavour(server), timeout))
        finally:
            waiters.remove(rank)
            if joining.group is None:
                del meeting[enrolment.position]

    def _refuse(self, joining: Joining, server: Server | None, wait: Wait, timeout: int) -> Refusal:
        if server and server.has_crashed:
            self._world.fail(wait, stores.SERVER_GONE.message, server.host_rank)
            return stores.SERVER_GONE
        if (absent := self._first_absent(joining)) is None:
            refusal = Refusal("RuntimeError", gloo.CANNOT_CONNECT)
        else:
            key = f"{joining.enrolment.prefix}0/{absent}"
            refusal = stores.timed_out(_flavour(server), "wait", [key], timeout)
        self._world.fail(wait, refusal.message)
        return refusal

    def _first_absent(self, joining: Joining) -> int | None:
        """A member that has timed out is not awaited: its key stays in the store."""
        own = joining.enrolment
        came = {
            other.enrolment.position
            for other in self._world.trace.joinings
            if other.group is None and other.enrolment[:2] == own[:2]
        }
        return min(set(range(own.size)) - came, default=None)

    def _connect(self, members: list[tuple[Rank, Joining]]) -> None:
        enrolment = members[0][1].enrolment
        ranks = [rank for rank, _ in members]
        group = self._transport.connect(enrolment.name, ranks, enrolment.is_default)
        self._world.progress()
        for rank, joining in members:
            joining.group = group
            rank.wake()

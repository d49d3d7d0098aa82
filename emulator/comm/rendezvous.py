"""Connecting a Gloo group: its members meet under one prefix of one store.

Each publishes its address there and reads the others'. Of each pair, the one with the higher port
then dials, and the other listens.
"""

from __future__ import annotations

import enum
from collections import defaultdict

from emulator.backends import stores
from emulator.backends.gloo import rules as gloo
from emulator.backends.stores import ErrorReply, StoreKind
from emulator.comm.links.routes import Spokes
from emulator.comm.protocol import JoinGroup
from emulator.comm.stores.addresses import REUSED, TOGETHER
from emulator.comm.stores.servers import Server, Servers
from emulator.comm.transport import Transport
from emulator.comm.world import RankState, Steps, World
from emulator.kernel.choices import Topic
from emulator.model.trace.records import GroupJoin, StaleKey, Wait

_Meeting = dict[int, tuple[RankState, GroupJoin]]  # by position


class _Luck(enum.Enum):
    """How it goes for a rank that comes while a peer's old address is still in the store."""

    GOOD = enum.auto()  # it reads slowly, and if that is still too soon, the peer dials it
    DIALS = enum.auto()  # the old address
    BOTH_LISTEN = enum.auto()


def _key(joining: GroupJoin, position: int) -> str:
    return f"{joining.enrolment.prefix}0/{position}"


def _flavour(server: Server | None) -> StoreKind:
    return server.data.flavour if server else StoreKind.HASH


class Rendezvous:
    def __init__(self, world: World, servers: Servers, transport: Transport) -> None:
        self._world = world
        self._servers = servers
        self._transport = transport
        self._open: defaultdict[object, list[_Meeting]] = defaultdict(list)

    def join(self, rank: RankState, request: JoinGroup) -> Steps[int | ErrorReply]:
        """The group's id, once every member has come."""
        world = self._world
        handle = self._servers.handles.get(request.enrolment.store)
        enrolment = request.enrolment._replace(store=handle.server.data.id if handle else -1)
        joining = GroupJoin(rank.index, enrolment, request.site, world.now)
        world.trace.joinings.append(joining)
        world.digest.event(world.now, rank.index, f"join {enrolment.position} {enrolment.size}")

        server = handle.server if handle else None
        wait = world.wait_for(rank, joining, request.site)
        if server and not server.has_crashed:
            server.addresses.publish(_key(joining, enrolment.position), joining)
            if server.addresses.stale(joining) and (
                refusal := (yield from self._read(rank, joining, server, wait, request.timeout))
            ):
                return refusal
        if not (server and server.has_crashed):
            yield from self._meet(rank, joining, server, wait, request.timeout)
        if joining.group is None:
            return self._refuse(joining, server, wait, request.timeout)
        if world.network.troubles:
            hops = Spokes(rank.index, joining.group)
            if not (yield from world.get_across(rank, hops, wait, request.timeout or None)):
                return self._fail(wait, gloo.CANNOT_CONNECT)
        yield world.pause(gloo.LATENCY)
        return joining.group.id

    def _read(
        self, rank: RankState, joining: GroupJoin, server: Server, wait: Wait, timeout: int
    ) -> Steps[ErrorReply | None]:
        """Where a key is missing, the rank waits for it, and so gives the others time."""
        world = self._world
        has_all = self._first_absent(joining, server) is None
        luck = (
            list(_Luck)[world.choices.pick(len(_Luck), Topic.STALE, joining)]
            if has_all
            else _Luck.GOOD
        )
        if luck is _Luck.GOOD:
            yield world.pause(TOGETHER)
        if (stale := server.addresses.stale(joining)) is None or not has_all:
            world.notice(REUSED)
            return None
        joining.stale = stale._replace(did_harm=luck is not _Luck.GOOD)
        if luck is _Luck.GOOD:
            return None
        yield world.pause(TOGETHER)
        if luck is _Luck.DIALS and self._is_gone(stale):
            return self._fail(wait, gloo.refused(stale.left_by.rank))
        yield from world.block(rank, wait, gloo.TIMEOUTS_TO_CONNECT * timeout or None)
        return self._fail(wait, gloo.CANNOT_CONNECT)

    def _is_gone(self, stale: StaleKey) -> bool:
        old = stale.left_by
        return stale.is_from_before or not (
            old.group and self._transport.is_in(old.rank, old.group)
        )

    def _fail(self, wait: Wait, message: str) -> ErrorReply:
        self._world.fail(wait, message)
        return ErrorReply("RuntimeError", message)

    def _meet(
        self, rank: RankState, joining: GroupJoin, server: Server | None, wait: Wait, timeout: int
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
            if server:
                server.addresses.spend(enrolment)
            return
        waiters = server.joiners if server else {}
        waiters[rank] = None
        try:
            patience = stores.patience(_flavour(server), timeout)
            in_time = yield from self._world.block(rank, wait, patience)
            if not in_time and self._first_absent(joining, server) is None:
                yield from self._world.block(rank, wait, (gloo.TIMEOUTS_TO_CONNECT - 1) * timeout)
        finally:
            del waiters[rank]
            if joining.group is None:
                del meeting[enrolment.position]

    def _refuse(
        self, joining: GroupJoin, server: Server | None, wait: Wait, timeout: int
    ) -> ErrorReply:
        if server and server.has_crashed:
            self._world.fail(wait, stores.SERVER_GONE.message, server.host_rank)
            return stores.SERVER_GONE
        if (absent := self._first_absent(joining, server)) is None:
            return self._fail(wait, gloo.CANNOT_CONNECT)
        refusal = stores.timed_out(_flavour(server), "wait", [_key(joining, absent)], timeout)
        self._world.fail(wait, refusal.message)
        return refusal

    def _first_absent(self, joining: GroupJoin, server: Server | None) -> int | None:
        """A member that has timed out is not awaited: its key stays in the store."""
        own = joining.enrolment
        if server is not None:
            absent = (at for at in range(own.size) if _key(joining, at) not in server.data.values)
            return next(absent, None)
        came = {
            other.enrolment.position
            for other in self._world.trace.joinings
            if other.group is None and other.enrolment[:2] == own[:2]
        }
        return min(set(range(own.size)) - came, default=None)

    def _connect(self, members: list[tuple[RankState, GroupJoin]]) -> None:
        enrolment = members[0][1].enrolment
        ranks = [rank for rank, _ in members]
        group = self._transport.connect(enrolment.name, ranks, enrolment.is_default)
        self._world.progress()
        for rank, joining in members:
            joining.group = group
            rank.wake()

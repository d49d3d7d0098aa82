"""Connecting a Gloo group, whose members meet under one prefix of one store.

Each publishes its address there and reads the others'. Of each pair, the one with the higher port
then dials, and the other listens.
"""

from __future__ import annotations

import enum
from collections import defaultdict

from emulator.backends import stores
from emulator.backends.gloo import rules as gloo
from emulator.backends.stores import ErrorReply, StoreKind
from emulator.comm.life_cycle import LifeCycle
from emulator.comm.links.routes import Mesh
from emulator.comm.protocol import JoinGroup
from emulator.comm.stores.addresses import REUSED, TOGETHER
from emulator.comm.stores.handles import StoreServer
from emulator.comm.stores.servers import StoreServers
from emulator.comm.world import RankTask, World
from emulator.kernel.choices import Topic
from emulator.kernel.tasks import Steps
from emulator.model.trace.rendezvous import GroupJoin, StaleKey
from emulator.model.trace.waits import RankWait

_Arrivals = dict[int, tuple[RankTask, GroupJoin]]  # by position


class _StaleRead(enum.Enum):
    """What happens to a rank that arrives while a peer's old address is still in the store."""

    HARMLESS = enum.auto()  # it reads slowly, and if that is still too soon, the peer dials it
    DIALS_OLD_ADDRESS = enum.auto()
    BOTH_LISTEN = enum.auto()


def _address_key(join: GroupJoin, position: int) -> str:
    return f"{join.group_spec.prefix}0/{position}"


def _kind_of(server: StoreServer | None) -> StoreKind:
    return server.data.kind if server else StoreKind.HASH


class Rendezvous:
    def __init__(self, world: World, servers: StoreServers, life_cycle: LifeCycle) -> None:
        self._world, self._servers, self._life_cycle = world, servers, life_cycle
        self._incomplete: defaultdict[object, list[_Arrivals]] = defaultdict(list)

    def join(self, rank: RankTask, request: JoinGroup) -> Steps[int | ErrorReply]:
        """Returns the group's id, once every member has arrived."""
        world, timeout = self._world, request.timeout
        server = self._servers.server_of(request.group_spec.store)
        spec = request.group_spec._replace(store=server.data.id if server else -1)
        join = GroupJoin(rank.index, spec, request.site, world.now)
        world.trace.group_joins.append(join)
        world.digest.event(world.now, rank.index, f"join {spec.position} {spec.size}")

        wait = world.new_wait(rank, join, request.site)
        if server and not server.has_crashed:
            server.addresses.publish(_address_key(join, spec.position), join)
            if server.addresses.stale(join) and (
                error := (yield from self._read_stale_addresses(rank, join, server, wait, timeout))
            ):
                return error
        if not (server and server.has_crashed):
            yield from self._wait_for_members(rank, join, server, wait, request)
        if join.group is None:
            return self._give_up(join, server, wait, timeout)
        if (threads := request.worker_threads) is not None:
            self._life_cycle.member(rank.index, join.group.id).worker_threads = threads
        if world.network.faults:
            hops = Mesh(rank.index, join.group)
            limit = world.now - wait.since + gloo.TIMEOUTS_TO_CONNECT * timeout if timeout else None
            if not (yield from world.wait_for_links(rank, hops, wait, limit)):
                return self._fail(wait, gloo.CANNOT_CONNECT)
        yield from world.pause(rank, gloo.LATENCY)
        return join.group.id

    def _read_stale_addresses(
        self, rank: RankTask, join: GroupJoin, server: StoreServer, wait: RankWait, timeout: int
    ) -> Steps[ErrorReply | None]:
        """Where a key is missing, the rank waits for it, which gives the others time to publish."""
        world, outcome = self._world, _StaleRead.HARMLESS
        if has_all := self._first_absent(join, server) is None:
            outcome = list(_StaleRead)[world.choices.pick(len(_StaleRead), Topic.STALE, join)]
        if outcome is _StaleRead.HARMLESS:
            yield from world.pause(rank, TOGETHER)
        if (stale := server.addresses.stale(join)) is None or not has_all:
            world.notice(REUSED)
            return None
        join.stale = stale._replace(did_harm=outcome is not _StaleRead.HARMLESS)
        if outcome is _StaleRead.HARMLESS:
            return None
        yield from world.pause(rank, TOGETHER)
        if outcome is _StaleRead.DIALS_OLD_ADDRESS and self._has_stopped_listening(stale):
            return self._fail(wait, gloo.refused(stale.left_by.rank))
        yield from world.block(rank, wait, gloo.TIMEOUTS_TO_CONNECT * timeout or None)
        return self._fail(wait, gloo.CANNOT_CONNECT)

    def _has_stopped_listening(self, stale: StaleKey) -> bool:
        old = stale.left_by
        if stale.is_from_earlier_attempt or old.group is None:
            return True
        member = self._life_cycle.member(old.rank, old.group.id)
        return member.position in member.connections.closed

    def _fail(self, wait: RankWait, message: str) -> ErrorReply:
        self._world.fail(wait, message)
        return ErrorReply("RuntimeError", message)

    def _wait_for_members(
        self,
        rank: RankTask,
        join: GroupJoin,
        server: StoreServer | None,
        wait: RankWait,
        request: JoinGroup,
    ) -> Steps[None]:
        world, spec, timeout = self._world, join.group_spec, request.timeout
        candidates = self._incomplete[spec._replace(position=0)]
        arrivals = next((other for other in candidates if spec.position not in other), None)
        if arrivals is None:
            candidates.append(arrivals := {})
        arrivals[spec.position] = rank, join
        if len(arrivals) == spec.size:
            candidates.remove(arrivals)
            self._connect([arrivals[position] for position in range(spec.size)], request.backend)
            if server:
                server.addresses.mark_used(spec)
            return
        joiners = server.joiners if server else {}
        joiners[rank] = None
        try:
            store_timeout = stores.real_timeout(_kind_of(server), timeout)
            in_time = yield from world.block(rank, wait, store_timeout)
            if not in_time and self._first_absent(join, server) is None:
                yield from world.block(rank, wait, (gloo.TIMEOUTS_TO_CONNECT - 1) * timeout)
        finally:
            del joiners[rank]
            if join.group is None:
                del arrivals[spec.position]

    def _give_up(
        self, join: GroupJoin, server: StoreServer | None, wait: RankWait, timeout: int
    ) -> ErrorReply:
        if server and server.has_crashed:
            self._world.fail(wait, stores.SERVER_GONE.message, server.host_rank)
            return stores.SERVER_GONE
        if (absent := self._first_absent(join, server)) is None:
            return self._fail(wait, gloo.CANNOT_CONNECT)
        error = stores.timed_out(_kind_of(server), "wait", [_address_key(join, absent)], timeout)
        self._world.fail(wait, error.message)
        return error

    def _first_absent(self, join: GroupJoin, server: StoreServer | None) -> int | None:
        """A member that has timed out does not count as absent: its key stays in the store."""
        spec = join.group_spec
        if server is not None:
            return server.data.first_missing(f"{spec.prefix}0/", spec.size)
        arrived = {
            other.group_spec.position
            for other in self._world.trace.group_joins
            if other.group is None and other.group_spec[:2] == spec[:2]
        }
        return min(set(range(spec.size)) - arrived, default=None)

    def _connect(self, arrivals: list[tuple[RankTask, GroupJoin]], backend: str) -> None:
        life_cycle, spec = self._life_cycle, arrivals[0][1].group_spec
        ranks = [rank.main for rank, _ in arrivals]
        indices = tuple(rank.index for rank in ranks)
        group = life_cycle.add_group(spec.name, indices, spec.is_default, backend)
        for member in life_cycle.policy(group.record.id).connect(group, ranks):
            life_cycle.add_member(member)
        self._world.note_progress()
        for rank, join in arrivals:
            join.group = group.record
            self._world.wake(rank)

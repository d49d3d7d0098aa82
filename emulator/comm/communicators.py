"""Groups that connect lazily, as NCCL's and UCC's do.

Creating one needs no other rank. Its members wait for each other when they first use a
communicator.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import permutations
from typing import NamedTuple

from emulator.backends import stores
from emulator.backends.in_flight import LiveGroup
from emulator.backends.stores import ErrorReply, StoreKind
from emulator.backends.stream_policy import Arrivals, StreamMember, StreamPolicy
from emulator.comm.life_cycle import LifeCycle
from emulator.comm.links.routes import Hops, Spokes
from emulator.comm.protocol import Communicator, Connect, RegisterGroup
from emulator.comm.stores.addresses import REUSED, TOGETHER
from emulator.comm.stores.handles import StoreServer
from emulator.comm.stores.servers import StoreServers
from emulator.comm.world import RankTask, World
from emulator.kernel.choices import Topic
from emulator.kernel.tasks import Steps
from emulator.model.source import CallSite
from emulator.model.trace.rendezvous import GroupJoin, GroupSpec
from emulator.model.trace.waits import RankWait


class _Registration(NamedTuple):
    rank: RankTask
    member: StreamMember
    policy: StreamPolicy
    spec: GroupSpec
    site: CallSite
    server: StoreServer | None


@dataclass(eq=False, slots=True)
class _Bootstrap:
    """One communicator, while its members arrive."""

    communicator: Communicator
    needed: Sequence[int]  # positions
    arrived: dict[int, tuple[RankTask, GroupJoin]] = field(default_factory=dict)
    gave_up: set[int] = field(default_factory=set)
    gpus: dict[int, int | None] = field(default_factory=dict)
    error: ErrorReply | None = None  # for every member, once all have arrived
    is_all_collectives: bool = True  # no member has come with only messages, or with no call
    reuses_key: bool = False  # of an earlier communicator, in the store

    @property
    def is_complete(self) -> bool:
        return len(self.arrived) == len(self.needed)


@dataclass(eq=False)
class _GroupsOfOneName:
    """The groups that have been created under one name, with the same members."""

    declared: tuple[int, ...]
    groups: list[LiveGroup] = field(default_factory=list)
    registered: Counter[int] = field(default_factory=Counter)  # by position


class Communicators:
    def __init__(self, world: World, servers: StoreServers, life_cycle: LifeCycle) -> None:
        self._world, self._servers, self._life_cycle = world, servers, life_cycle
        self._registrations: dict[StreamMember, _Registration] = {}
        self._by_name: defaultdict[object, list[_GroupsOfOneName]] = defaultdict(list)
        self._bootstraps: dict[tuple[int, Communicator], _Bootstrap] = {}

    def register(self, rank: RankTask, request: RegisterGroup) -> int:
        """Returns the group's id. The nth rank at a position of a name gets its nth group."""
        spec, life_cycle = request.group_spec, self._life_cycle
        server = self._servers.server_of(spec.store)
        if (store := server.data.id if server else -1) != spec.store:
            spec = spec._replace(store=store)
        named, position = self._groups_named(spec, request.split), spec.position
        if named.registered[position] == len(named.groups):
            ranks = spec.declared or tuple(range(spec.size))  # a guess, until they register
            group = life_cycle.add_group(spec.name, ranks, spec.is_default, request.backend)
            named.groups.append(group)
        group = named.groups[named.registered[position]]
        named.registered[position] += 1
        record = group.record
        if (ranks := record.members)[position] != rank.index:
            record.members = (*ranks[:position], rank.index, *ranks[position + 1 :])
        policy: StreamPolicy = life_cycle.policy(record.id)
        member = policy.add_member(rank.main, group, position, server, request.watchdog)
        life_cycle.add_member(member)
        self._registrations[member] = _Registration(
            rank, member, policy, spec, request.site, server
        )
        return record.id

    def _groups_named(self, spec: GroupSpec, split: tuple[int, int] | None) -> _GroupsOfOneName:
        """The members of a split find each other through its parent, whatever they call it."""
        # The list of members stays out of the key, because each member would hash all of it.
        name = split or (spec.store, spec.prefix, spec.name)
        candidates = self._by_name[name, spec.size, spec.is_default]
        for named in candidates:
            if named.declared is spec.declared or named.declared == spec.declared:
                return named
        candidates.append(_GroupsOfOneName(spec.declared))
        return candidates[-1]

    def connect(self, rank: RankTask, request: Connect) -> Steps[ErrorReply | bool]:
        """Announces the rank on all the communicators, and then waits on each."""
        own = self._registrations[self._life_cycle.member(rank.index, request.group)]
        own = own._replace(rank=rank)  # another thread may have made the group
        arrivals = []
        for communicator in request.communicators:
            join = self._record_join(own, communicator, request)
            key = request.group, communicator
            if (bootstrap := self._bootstraps.get(key)) is None:
                needed = communicator.pair or range(own.spec.size)
                bootstrap = self._bootstraps[key] = _Bootstrap(communicator, needed)
            uses_id = own.policy.shares_unique_id and communicator.uses_the_store
            if uses_id and (error := (yield from self._share_id(own, bootstrap, join))):
                return error
            bootstrap.is_all_collectives &= request.is_in_a_collective
            self._arrive(own, bootstrap, join, None if communicator.is_transport else request.gpu)
            arrivals.append((bootstrap, join))
        for bootstrap, join in arrivals:
            wait = self._world.new_wait(rank, join, request.site)
            error = yield from self._wait(own, bootstrap, wait, request.timeout)
            if error := error or bootstrap.error:
                return error
        return all(bootstrap.is_all_collectives for bootstrap, _ in arrivals)

    def _record_join(
        self, own: _Registration, communicator: Communicator, request: Connect
    ) -> GroupJoin:
        world, group, rank = self._world, own.member.group.record, own.rank.index
        prefix = f"{own.spec.prefix}{communicator.key}"
        spec = GroupSpec(own.spec.store, prefix, *own.spec[2:-1], is_lazy=True)
        if communicator.pair is not None:
            declared = tuple(group.members[position] for position in sorted(communicator.pair))
            spec = spec._replace(declared=declared, size=2, is_default=False)
        join = GroupJoin(rank, spec, request.site, world.now, made_at=own.site, gpus=request.gpus)
        join.is_pair, join.is_transport = communicator.pair is not None, communicator.is_transport
        join.is_split = not (join.is_pair or join.is_transport or communicator.uses_the_store)
        join.is_in_a_collective, join.training = request.is_in_a_collective, request.training
        world.trace.group_joins.append(join)
        world.digest.event(world.now, rank, f"connect {group.id} {communicator.key}")
        return join

    def _share_id(
        self, own: _Registration, bootstrap: _Bootstrap, join: GroupJoin
    ) -> Steps[ErrorReply | None]:
        """The first member publishes where it listens, and the others dial what they read."""
        if own.server is None:
            return None
        world, rank, addresses = self._world, own.rank, own.server.addresses
        is_first = own.spec.position == bootstrap.needed[0]
        is_stale = join.group_spec.size > 1 and addresses.stale(join)
        if is_first:
            if is_stale:
                is_late = world.choices.pick(2, Topic.STALE, join)
                yield from world.pause(rank, 2 * TOGETHER if is_late else 0)
                bootstrap.reuses_key = True
            addresses.publish(join.group_spec.prefix, join)
        elif is_stale:
            yield from world.pause(rank, TOGETHER)
            if stale := addresses.stale(join):
                join.stale = stale._replace(did_harm=True)
                wait = world.new_wait(rank, join, join.site)
                time_to_redial, error = own.policy.stale_id_error()
                yield from world.block(rank, wait, time_to_redial)
                world.fail(wait, error.message)
                return error
        return None

    def _arrive(
        self, own: _Registration, bootstrap: _Bootstrap, join: GroupJoin, gpu: int | None
    ) -> None:
        world, position = self._world, own.spec.position
        bootstrap.arrived[position], bootstrap.gpus[position] = (own.rank, join), gpu
        if not bootstrap.is_complete:
            return
        world.note_progress()
        bootstrap.error = own.policy.check_gpus(bootstrap.gpus)
        bootstrap.gpus.clear()
        if own.server:
            own.server.addresses.mark_used(join.group_spec)
        if bootstrap.reuses_key:
            world.notice(REUSED)
        for rank, arrival in bootstrap.arrived.values():
            arrival.group = own.member.group.record
            if rank.wait is not None and rank.wait.subject is arrival:
                world.wake(rank)

    def _wait(
        self, own: _Registration, bootstrap: _Bootstrap, wait: RankWait, store_timeout: int
    ) -> Steps[ErrorReply | None]:
        """Only reading from the store can time out. Inside NCCL there is no limit."""
        world, rank, server = self._world, own.rank, own.server
        communicator = bootstrap.communicator
        kind = server.data.kind if server else StoreKind.HASH
        timeout = stores.real_timeout(kind, store_timeout) if communicator.uses_the_store else None
        while not bootstrap.is_complete:
            if server and server.has_crashed and communicator.uses_the_store:
                return self._give_up(own, bootstrap, wait, stores.SERVER_GONE)
            if communicator.is_transport:
                if not (yield from self._wait_unless_aborted(own, wait)):
                    bootstrap.arrived.pop(own.spec.position, None)
                    return ErrorReply("DistBackendError", own.policy.abort_error(own.member))
                continue
            joiners = server.joiners if server else {}
            joiners[rank] = None
            in_time = yield from world.block(rank, wait, timeout)
            del joiners[rank]
            if in_time:
                continue
            arrivals = Arrivals(bootstrap.needed, bootstrap.arrived, bootstrap.gave_up)
            if key := own.policy.awaited_key(communicator.key, own.spec.position, arrivals):
                error = stores.timed_out(kind, "get", [f"{own.spec.prefix}{key}"], store_timeout)
                return self._give_up(own, bootstrap, wait, error)
            timeout = None
        if world.network.faults:
            ends = [bootstrap.arrived[position][0].index for position in communicator.pair or ()]
            everyone = Spokes(rank.index, own.member.group.record)
            hops: Hops = list(permutations(ends, 2)) if ends else everyone
            yield from world.wait_for_links(rank, hops, wait, None)
        return None

    def _wait_unless_aborted(self, own: _Registration, wait: RankWait) -> Steps[bool]:
        """The communicator exists by now, so another thread or the watchdog can abort it."""
        member, rank = own.member, own.rank
        member.connecting += (rank,)
        yield from self._world.block(rank, wait)
        was_aborted = rank not in member.connecting
        member.connecting = tuple(task for task in member.connecting if task is not rank)
        return not was_aborted

    def _give_up(
        self, own: _Registration, bootstrap: _Bootstrap, wait: RankWait, store_error: ErrorReply
    ) -> ErrorReply:
        del bootstrap.arrived[own.spec.position]
        bootstrap.gave_up.add(own.spec.position)
        error = own.policy.connect_error(own.member, bootstrap.communicator.key, store_error)
        closed_by = own.server.host_rank if own.server and own.server.has_crashed else None
        self._world.fail(wait, error.message, closed_by)
        return error

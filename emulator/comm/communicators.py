"""NCCL's and UCC's groups. Making one costs nothing; its members meet when they connect."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import permutations

from emulator.backends import stores
from emulator.backends.nccl import rules as nccl
from emulator.backends.stores import ErrorReply, StoreKind
from emulator.comm.links.routes import Hops, Spokes
from emulator.comm.protocol import Communicator, Connect, RegisterGroup
from emulator.comm.stores.addresses import REUSED, TOGETHER
from emulator.comm.stores.servers import Server, Servers
from emulator.comm.world import RankState, Steps, World
from emulator.kernel.choices import Topic
from emulator.model.job import MOST_GPUS
from emulator.model.source import Site
from emulator.model.trace.records import Group, GroupJoin, GroupSpec, Wait


@dataclass(eq=False, slots=True)
class Seat:
    """One member of a group."""

    rank: RankState
    group: Group
    position: int
    enrolment: GroupSpec
    made_at: Site
    server: Server | None
    watch: nccl.WatchdogSettings | None  # None for UCC
    is_closed: bool = False  # destroyed, aborted, or its rank has ended
    has_timed_out: bool = False
    enqueued: int = -1  # the numbers that the watchdog shows
    completed: int = -1

    @property
    def is_nccl2(self) -> bool:
        return self.watch is not None and self.watch.is_nccl2

    @property
    def gives_up(self) -> bool:
        """Whether an operation that has timed out can no longer meet a late peer."""
        return self.watch is None or (self.watch.is_nccl2 and self.watch.handling.kills)


@dataclass(eq=False, slots=True)
class _Gathering:
    needed: Sequence[int]  # positions
    came: dict[int, tuple[Seat, GroupJoin, int | None]] = field(
        default_factory=dict
    )  # with its GPU
    refusal: ErrorReply | None = None  # for every member, once all have come

    @property
    def is_complete(self) -> bool:
        return len(self.came) == len(self.needed)


@dataclass(eq=False)
class _Namesakes:
    """The groups that have been made under one name, with the same members."""

    declared: tuple[int, ...]
    groups: list[Group] = field(default_factory=list)
    enrolled: Counter[int] = field(default_factory=Counter)  # by position


class Communicators:
    def __init__(self, world: World, servers: Servers) -> None:
        self._world = world
        self._servers = servers
        self.seats: defaultdict[int, dict[int, Seat]] = defaultdict(dict)  # by group
        self.default_seats: list[Seat] = []
        self._namesakes: defaultdict[object, list[_Namesakes]] = defaultdict(list)
        self._gatherings: dict[tuple[int, Communicator], _Gathering] = {}
        self._reused: set[tuple[int, Communicator]] = set()  # under the key of an earlier one

    def enrol(self, rank: RankState, request: RegisterGroup) -> int:
        """The nth rank to take a position under a name gets the nth group of that name."""
        handle = self._servers.handles.get(request.enrolment.store)
        enrolment, trace = request.enrolment, self._world.trace
        if (store := handle.server.data.id if handle else -1) != enrolment.store:
            enrolment = enrolment._replace(store=store)
        alike, at = self._namesakes_of(enrolment, request.split), enrolment.position
        if (turn := alike.enrolled[at]) == len(alike.groups):
            members = enrolment.declared or tuple(range(enrolment.size))  # until they come
            name, is_default = enrolment.name, enrolment.is_default
            trace.groups.append(
                Group(len(trace.groups), name, members, is_default, request.backend)
            )
            alike.groups.append(trace.groups[-1])
        alike.enrolled[at] += 1
        group = alike.groups[turn]
        if group.members[at] != rank.index:
            group.members = (*group.members[:at], rank.index, *group.members[at + 1 :])
        server = handle.server if handle else None
        seat = Seat(rank, group, at, enrolment, request.site, server, request.watch)
        self.seats[rank.index][group.id] = seat
        if group.is_default:
            self.default_seats.append(seat)
        return group.id

    def _namesakes_of(self, own: GroupSpec, split: tuple[int, int] | None) -> _Namesakes:
        """The members of a split find each other through its parent, whatever they call it."""
        # The members stay out of the key: each of them would hash them all.
        known = self._namesakes[
            split or (own.store, own.prefix, own.name), own.size, own.is_default
        ]
        for each in known:
            if each.declared is own.declared or each.declared == own.declared:
                return each
        known.append(_Namesakes(own.declared))
        return known[-1]

    def connect(self, rank: RankState, request: Connect) -> Steps[ErrorReply | None]:
        """Announces itself on all the lanes, and then waits on each."""
        seat = self.seats[rank.index][request.group]
        arrivals = []
        for lane in request.lanes:
            joining = self._record(seat, lane, request)
            if refusal := (yield from self._share_the_id(seat, lane, joining)):
                return refusal
            arrivals.append((lane, self._arrive(seat, lane, joining, request.gpu), joining))
        for lane, gathering, joining in arrivals:
            if refusal := (yield from self._wait(seat, lane, gathering, joining, request)):
                return refusal
            if gathering.refusal:
                return gathering.refusal
        return None

    def _record(self, seat: Seat, lane: Communicator, request: Connect) -> GroupJoin:
        world, own, group = self._world, seat.enrolment, seat.group
        enrolment = GroupSpec(own.store, f"{own.prefix}{lane.key}", *own[2:-1], is_lazy=True)
        if lane.pair is not None:
            declared = tuple(group.members[position] for position in lane.pair)
            enrolment = enrolment._replace(declared=declared, size=2, is_default=False)
        joining = GroupJoin(
            seat.rank.index, enrolment, request.site, world.now, made_at=seat.made_at
        )
        joining.is_split = lane.pair is None and not lane.uses_the_store
        world.trace.joinings.append(joining)
        world.digest.event(world.now, seat.rank.index, f"connect {group.id} {lane.key}")
        return joining

    def _share_the_id(
        self, seat: Seat, lane: Communicator, joining: GroupJoin
    ) -> Steps[ErrorReply | None]:
        """NCCL's first member publishes where it listens, and the others dial what they read."""
        if seat.watch is None or seat.server is None or not lane.uses_the_store:
            return None
        world, addresses = self._world, seat.server.addresses
        is_first = seat.position == (lane.pair or (0,))[0]
        if joining.enrolment.size > 1 and addresses.stale(joining):
            is_late = is_first and world.choices.pick(2, Topic.STALE, joining)
            yield world.pause(2 * TOGETHER * is_late if is_first else TOGETHER)
            if is_first:
                self._reused.add((seat.group.id, lane))
            elif stale := addresses.stale(joining):
                joining.stale = stale._replace(did_harm=True)
                wait = world.wait_for(seat.rank, joining, joining.site)
                yield from world.block(seat.rank, wait, nccl.TIME_TO_REDIAL)
                world.fail(wait, nccl.root_is_gone())
                return ErrorReply("DistBackendError", nccl.root_is_gone())
        if is_first:
            addresses.publish(joining.enrolment.prefix, joining)
        return None

    def _arrive(
        self, seat: Seat, lane: Communicator, joining: GroupJoin, gpu: int | None
    ) -> _Gathering:
        world, own, group = self._world, seat.enrolment, seat.group
        if (gathering := self._gatherings.get((group.id, lane))) is None:
            gathering = self._gatherings[group.id, lane] = _Gathering(lane.pair or range(own.size))
        gathering.came[own.position] = seat, joining, gpu
        if gathering.is_complete:
            world.progress()
            gathering.refusal = self._shared_gpu(seat, gathering)
            if seat.server:
                seat.server.addresses.spend(joining.enrolment)
            if (group.id, lane) in self._reused:
                world.notice(REUSED)
        for other, theirs, _ in gathering.came.values() if gathering.is_complete else ():
            theirs.group = group
            if other.rank.wait is not None and other.rank.wait.subject is theirs:
                other.rank.wake()
        return gathering

    def _wait(
        self,
        seat: Seat,
        lane: Communicator,
        gathering: _Gathering,
        joining: GroupJoin,
        request: Connect,
    ) -> Steps[ErrorReply | None]:
        """Only reading from the store can time out. Inside NCCL there is no limit."""
        world, rank = self._world, seat.rank
        wait = world.wait_for(rank, joining, request.site)
        flavour = seat.server.data.flavour if seat.server else StoreKind.HASH
        patience = stores.patience(flavour, request.timeout) if lane.uses_the_store else None
        while not gathering.is_complete:
            if seat.server and seat.server.has_crashed and lane.uses_the_store:
                return self._refuse(seat, gathering, lane, wait, stores.SERVER_GONE)
            waiters = seat.server.joiners if seat.server else {}
            waiters[rank] = None
            in_time = yield from world.block(rank, wait, patience)
            del waiters[rank]
            if not in_time and (seat.watch is None or gathering.needed[0] not in gathering.came):
                key = f"{seat.enrolment.prefix}{lane.key}"
                refusal = stores.timed_out(flavour, "get", [key], request.timeout)
                return self._refuse(seat, gathering, lane, wait, refusal)
            patience = patience if in_time else None
        if world.network.troubles:
            ends = [gathering.came[at][0].rank.index for at in lane.pair or ()]
            hops: Hops = list(permutations(ends, 2)) if ends else Spokes(rank.index, seat.group)
            yield from world.get_across(rank, hops, wait, None)
        return None

    def _refuse(
        self, seat: Seat, gathering: _Gathering, lane: Communicator, wait: Wait, refusal: ErrorReply
    ) -> ErrorReply:
        del gathering.came[seat.position]
        if seat.watch is not None and not seat.is_nccl2:
            message = nccl.no_unique_id(seat.position, lane.key, refusal.message)
            refusal = ErrorReply("DistBackendError", message)
        has_crashed = seat.server is not None and seat.server.has_crashed
        self._world.fail(
            wait, refusal.message, seat.server.host_rank if seat.server and has_crashed else None
        )
        return refusal

    def _shared_gpu(self, seat: Seat, gathering: _Gathering) -> ErrorReply | None:
        """NCCL refuses the communicator on every member."""
        first_on: dict[int, int] = {}
        for position, (_, _, gpu) in sorted(gathering.came.items()):
            if seat.watch is not None and gpu is not None:
                if gpu in first_on:
                    message = nccl.duplicate_gpu(first_on[gpu], position, gpu % MOST_GPUS)
                    return ErrorReply("DistBackendError", message)
                first_on[gpu] = position
        return None

"""An open store: its server, a rank's handle on it, and the network between the two."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field

from emulator.backends import stores
from emulator.backends.stores import ErrorReply, StoreKind
from emulator.comm.protocol import OpenStore, StoreCall
from emulator.comm.stores.addresses import Addresses
from emulator.comm.stores.data import StoreData
from emulator.comm.world import RankTask, World
from emulator.kernel.tasks import Steps
from emulator.model.trace.waits import PARENT, RankWait


@dataclass(eq=False)
class StoreServer:
    data: StoreData
    addresses: Addresses
    port: int = 0
    host: RankTask | None = None  # None for the launcher's, and for stores with no server
    multi_tenant: bool = False
    uses_libuv: bool = True
    node: int = 0
    tenants: int = 0  # the handles that keep it running, or keep its file
    joined: int = 0  # the workers that it has counted
    closed_by: list[RankTask | None] = field(default_factory=list)  # of a FileStore
    is_gone: bool = False
    has_crashed: bool = False  # by a fault
    is_abandoned: bool = False  # its file belongs to killed ranks, so nobody will remove it
    key_waiters: list[RankTask] = field(default_factory=list)
    joiners: dict[RankTask, None] = field(default_factory=dict)  # waiting for a group's members

    @property
    def host_rank(self) -> int | None:
        return None if self.host is None or self.host.index == PARENT else self.host.index

    def count_worker(self, request: OpenStore) -> None:
        is_file = request.kind is StoreKind.FILE
        if is_file or request.announces_itself:
            self.joined += 1
            self.data.own_keys["refcount/" if is_file else "init/"] = None

    def rejection(self, opened_as: OpenStore, call: StoreCall) -> ErrorReply | None:
        """Returns the error of a call that this kind of store does not take."""
        if call.verb.startswith("queue_"):
            if self.data.kind is StoreKind.FILE:
                return stores.NO_QUEUES
            if not opened_as.uses_libuv:
                return stores.NO_LEGACY_QUEUES
        sizes = (len(value) for value in call.values if isinstance(value, bytes))
        is_limited = self.data.kind is StoreKind.TCP and self.uses_libuv
        return stores.RESET if is_limited and max(sizes, default=0) > stores.LARGEST_VALUE else None

    def is_frozen(self, now: int) -> bool:
        return self.host is not None and now < self.host.frozen_until


@dataclass(eq=False)
class StoreHandle:
    server: StoreServer
    rank: RankTask | None
    opened_as: OpenStore
    is_tenant: bool = False
    is_broken: bool = False  # it has written to a connection that was closed
    # Writes that the network still holds, oldest first, each with its earliest arrival.
    held_writes: deque[tuple[float, StoreCall]] = field(default_factory=deque)


def _host_to_reach(world: World, rank: RankTask, server: StoreServer) -> RankTask | None:
    """Only a store that another rank serves can be cut off, and only by a fault."""
    return server.host if world.network.faults and server.host is not rank.main else None


def reach_server(
    world: World, rank: RankTask, server: StoreServer, wait: RankWait, timeout: int | None
) -> Steps[bool]:
    """Returns False if the timeout passes first."""
    if (host := _host_to_reach(world, rank, server)) is None:
        return True
    hops = [(rank.index, host.index), (host.index, rank.index)]
    stalls = rank.main.owner is None or server.is_frozen(world.now)  # a frozen rank's helper runs
    return (yield from world.wait_for_links(rank, hops, wait, timeout, stalls))


def cut_off_until(world: World, rank: RankTask, server: StoreServer, delays: bool) -> float | None:
    """Returns when the network lets a request through that is sent now, or None for at once."""
    if (host := _host_to_reach(world, rank, server)) is None:
        return None
    hops = [(rank.index, host.index)]
    obstacle = world.network.obstacle(hops, world.now, delays, stalls=False)
    return None if obstacle is None else obstacle.until

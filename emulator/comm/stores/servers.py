"""Opening and closing stores: ports, files, and servers that wait for their clients."""

from __future__ import annotations

import itertools
import os
from collections import defaultdict
from collections.abc import Mapping

from emulator.backends import stores
from emulator.backends.stores import ErrorReply, NotEmulated, StoreKind
from emulator.comm.protocol import RUN_STORE, OpenStore
from emulator.comm.stores import files
from emulator.comm.stores.addresses import Addresses
from emulator.comm.stores.data import StoreData
from emulator.comm.stores.handles import StoreHandle, StoreServer, reach_server
from emulator.comm.world import RankTask, World
from emulator.kernel.tasks import Steps
from emulator.model.source import CallSite
from emulator.model.trace.rendezvous import StoreConnect

_FIRST_FREE_PORT = 49152
_UNCOUNTED = (
    "A TCPStore's server counts only the clients that are given a world_size, and that leave "
    "wait_for_workers on."
)
Opened = tuple[int, int] | ErrorReply | NotEmulated


class StoreServers:
    def __init__(self, world: World) -> None:
        self._world = world
        self._ids = itertools.count()
        self._handle_ids = itertools.count(RUN_STORE + 1)
        self.handles: dict[int, StoreHandle] = {}
        self._ports: dict[int, StoreServer] = {}
        self._files: defaultdict[str, list[StoreServer]] = defaultdict(list)
        self._dialers: defaultdict[int, list[RankTask]] = defaultdict(list)
        self._adopted: list[StoreServer] = []
        own = self._new_server(StoreKind.TCP)
        self.handles[RUN_STORE] = StoreHandle(own, None, OpenStore(StoreKind.TCP, CallSite(), 0))
        if (port := world.trace.launcher_port) is not None:
            self._ports[port] = self._new_server(StoreKind.TCP, port)

    def inherit(self, earlier: StoreServers) -> None:
        """The launcher's store outlives a restart, and so does a file that not all have closed."""
        self.handles[RUN_STORE].server = self._carry_over(earlier.handles[RUN_STORE].server)
        for port in self._ports.keys() & earlier._ports.keys():
            self._ports[port] = self._carry_over(earlier._ports[port])
        for path, versions in earlier._files.items():
            if versions:
                self._files[path].append(left := self._carry_over(versions[0]))
                left.is_abandoned = True

    def _carry_over(self, old: StoreServer) -> StoreServer:
        old.data.id = next(self._ids)
        old.data.watchers.clear()
        old.addresses.on_restart()
        return StoreServer(old.data, old.addresses, old.port)

    def adopt(self, server: StoreServer, path: str | None = None) -> None:
        """Shares a store of real processes, which may have served earlier ranks."""
        if server in self._adopted:
            return
        self._adopted.append(server)
        server.data.id, server.tenants = next(self._ids), 0
        server.addresses.on_restart()
        if path is not None:
            self._files[path] = [server]

    def adopt_handle(self, number: int, handle: StoreHandle) -> None:
        self.adopt(server := handle.server)
        self.handles[number] = handle
        if handle.is_tenant:
            self._ports[server.port], server.host = server, handle.rank
            server.tenants += 1
            for client in self._dialers[server.port]:
                self._world.wake(client)
        elif handle.opened_as.kind is StoreKind.FILE:
            server.tenants += 1

    def disown(self) -> None:
        """The adopted stores forget this engine's ranks, and those that a rank served are gone."""
        for server in self._adopted:
            server.is_gone |= server.host is not None
            server.data.watchers.clear()
            server.key_waiters, server.joiners = [], {}
            if self._ports.get(server.port) is server:
                del self._ports[server.port]
        for versions in self._files.values():
            versions[:] = [server for server in versions if server not in self._adopted]

    @property
    def ports(self) -> Mapping[int, StoreServer]:
        return self._ports

    def _new_server(self, kind: StoreKind, port: int = 0) -> StoreServer:
        data = StoreData(next(self._ids), kind)
        return StoreServer(data, Addresses(data), port)

    def server_of(self, number: int) -> StoreServer | None:
        """Returns None for a handle that is closed, or of a store from outside the run."""
        handle = self.handles.get(number)
        return handle.server if handle else None

    def open(self, rank: RankTask, request: OpenStore) -> Steps[Opened]:
        """Returns the handle's number and the port, or an error."""
        main = rank.main  # a store belongs to the process, whichever thread opens it
        if request.kind is StoreKind.HASH:
            return self._register(StoreHandle(self._new_server(StoreKind.HASH), main, request))
        if request.kind is StoreKind.FILE:
            return self._open_file(main, request)
        serves = request.is_server and request.port != self._world.trace.launcher_port
        return (yield from (self._serve if serves else self._dial)(rank, request))

    def _open_file(self, rank: RankTask, request: OpenStore) -> Opened:
        versions = self._files[path := request.address]
        if not os.path.exists(path):  # the keys went with the file
            versions.clear()
        elif not files.is_intact(path):  # stores that are still open go on with the emptied file
            versions[:] = [server for server in versions if server.tenants > 0]
            for emptied in versions:
                emptied.data.clear()
        if error := files.open_file(path):
            return error
        server = next((it for it in versions if not self._is_gone_for(it, rank, request)), None)
        if server is None:
            versions.append(server := self._new_server(StoreKind.FILE))
        server.tenants += 1
        server.count_worker(request)
        return self._register(StoreHandle(server, rank, request))

    def _is_gone_for(self, file: StoreServer, rank: RankTask, request: OpenStore) -> bool:
        """A rank that has closed a file due for removal finds it gone, and starts anew."""
        if rank not in file.closed_by or not 0 <= (request.world_size or 0) <= file.joined:
            return False
        return not any(it.server is file and it.rank is rank for it in self.handles.values())

    def _close_file(self, handle: StoreHandle) -> None:
        """The last to leave removes the file, and with it the keys, if all workers have come."""
        server, request = handle.server, handle.opened_as
        server.tenants -= 1
        server.closed_by.append(handle.rank)
        server.data.own_keys["cleanup/"] = None
        is_last = server.tenants <= 0 <= (request.world_size or 0) <= len(server.closed_by)
        if is_last and server in (versions := self._files[request.address]):
            versions.remove(server)
            if not versions:
                files.remove(request.address)

    def _register(self, handle: StoreHandle) -> tuple[int, int]:
        number = next(self._handle_ids)
        self.handles[number] = handle
        return number, handle.server.port

    def _record(
        self, rank: RankTask, request: OpenStore, port: int, is_server: bool
    ) -> StoreConnect:
        is_counted = request.announces_itself
        expected = request.world_size if is_server and is_counted else None
        record = StoreConnect(rank.index, port, is_server, expected, self._world.now, is_counted)
        self._world.trace.store_connects.append(record)
        return record

    def _serve(self, rank: RankTask, request: OpenStore) -> Steps[Opened]:
        world, main = self._world, rank.main
        free_ports = (port for port in itertools.count(_FIRST_FREE_PORT) if port not in self._ports)
        port = request.port or next(free_ports)
        server = self._ports.get(port)
        if server is None:
            server = self._ports[port] = self._new_server(StoreKind.TCP, port)
            server.host, server.multi_tenant, server.node = main, request.multi_tenant, request.node
            server.uses_libuv = request.uses_libuv
        elif server.node != request.node:  # a client's host name would have to tell them apart
            return NotEmulated(f"TCPStore servers on port {port} of two nodes")
        elif not (server.host is main and server.multi_tenant and request.multi_tenant):
            return stores.port_taken(port, request.uses_libuv)
        server.tenants += 1
        server.count_worker(request)
        opened = self._register(StoreHandle(server, main, request, is_tenant=True))
        for client in self._dialers[port]:
            world.wake(client)
        record = self._record(rank, request, port, is_server=True)
        wait, expected = world.new_wait(rank, record, request.site), record.expected
        deadline = wait.since + stores.server_timeout(request.timeout)
        while expected is not None and server.joined < expected:
            if not (yield from world.block(rank, wait, deadline - world.now)):
                error = stores.clients_missing(request.timeout, server.joined, expected)
                world.fail(wait, error.message)
                if any(it.port == port and not it.is_counted for it in world.trace.store_connects):
                    world.notice(_UNCOUNTED)
                self.close(opened[0])
                return error
        return opened

    def _dial(self, rank: RankTask, request: OpenStore) -> Steps[tuple[int, int] | ErrorReply]:
        world, port = self._world, request.port
        wait = world.new_wait(rank, self._record(rank, request, port, False), request.site)
        timeout = 2 * request.timeout  # a client tries to connect a second time before it gives up
        yield from world.pause(rank, stores.CONNECT_LATENCY)
        in_time = True
        while in_time and port not in self._ports:
            self._dialers[port].append(rank)
            in_time = yield from world.block(rank, wait, max(wait.since + timeout - world.now, 0))
            self._dialers[port].remove(rank)
        server = self._ports[port] if in_time else None
        if not (server and (yield from reach_server(world, rank, server, wait, timeout))):
            error = stores.no_server(request.address, port, request.timeout)
            world.fail(wait, error.message)
            return error
        server.count_worker(request)
        for task in server.host.tasks if server.host else ():
            if task.wait and getattr(task.wait.subject, "port", None) == port:
                world.wake(task)
        return self._register(StoreHandle(server, rank.main, request))

    def close(self, number: int) -> None:
        handle = self.handles.pop(number, None)
        if handle is None:
            return
        server, request = handle.server, handle.opened_as
        if request.kind is StoreKind.FILE and not server.is_abandoned:
            self._close_file(handle)
        if handle.is_tenant:
            server.tenants -= 1
            if server.tenants == 0:
                del self._ports[server.port]
                self._world.after(stores.LINGER, lambda: self._shut_down(server))

    def close_all(self, rank: RankTask, has_crashed: bool = False) -> None:
        if has_crashed:
            self._crash([server for server in self._ports.values() if server.host is rank])
        own = [number for number, handle in self.handles.items() if handle.rank is rank]
        for number in own:
            if has_crashed and self._world.trace.is_restartable:
                self.handles[number].server.is_abandoned = True
            self.close(number)

    def host_ranks(self) -> tuple[int, ...]:
        host_ranks = (server.host_rank for server in self._ports.values())
        return tuple(sorted({rank for rank in host_ranks if rank is not None}))

    def crash_launchers_stores(self) -> None:
        """Crashes the stores that no rank serves."""
        ports = [port for port, server in self._ports.items() if server.host is None]
        self._crash([self.handles[RUN_STORE].server, *map(self._ports.pop, ports)])

    def _crash(self, servers: list[StoreServer]) -> None:
        for server in servers:
            server.has_crashed = True
            self._shut_down(server)

    def _shut_down(self, server: StoreServer) -> None:
        server.is_gone = True
        for waiter in [*server.key_waiters, *(server.joiners if server.has_crashed else ())]:
            self._world.snapshot_waits()
            self._world.wake(waiter)

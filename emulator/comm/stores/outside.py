"""The stores of real processes, such as a launcher's, whose calls are served in real time.

The engine uses the same servers, so the ranks and their launcher see each other's keys.
"""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from time import monotonic, sleep
from typing import TYPE_CHECKING

from emulator.backends import stores
from emulator.backends.stores import ErrorReply, StoreKind
from emulator.comm.protocol import CloseStore, OpenStore, StoreCall
from emulator.comm.stores import files
from emulator.comm.stores.addresses import Addresses
from emulator.comm.stores.data import CHANGING, StoreData
from emulator.comm.stores.handles import StoreServer
from emulator.model.units import to_seconds

if TYPE_CHECKING:
    import psutil

_FIRST_HANDLE = 1 << 40  # far above the engine's own
_FIRST_FREE_PORT = 40000  # below the engine's own
_POLL_INTERVAL = 0.005  # real seconds


@dataclass(eq=False)
class OutsideHandle:
    server: StoreServer
    process: psutil.Process
    opened_as: OpenStore
    is_tenant: bool = False  # it keeps the server running


class OutsideStores:
    def __init__(self) -> None:
        self.ranks_ports: Mapping[int, StoreServer] = {}  # the engine's, while it runs
        self._handles: dict[int, OutsideHandle] = {}
        self._numbers = itertools.count(_FIRST_HANDLE)
        self._files: dict[tuple[str, int], StoreServer] = {}  # by path and time of creation
        self._is_shut_down = False

    def handles(self) -> dict[int, OutsideHandle]:
        """Returns the handles of the processes that are alive."""
        with CHANGING:
            for number, handle in list(self._handles.items()):
                if not _is_running(handle.process):
                    self._close(number)
            return dict(self._handles)

    def files(self) -> dict[str, StoreServer]:
        """Returns the FileStores whose files are still there, by path."""
        with CHANGING:
            return {key[0]: each for key, each in self._files.items() if key == _file_key(key[0])}

    def shut_down(self) -> None:
        self._is_shut_down = True

    def serve(self, process: psutil.Process, request: OpenStore | StoreCall | CloseStore) -> object:
        if isinstance(request, CloseStore):
            with CHANGING:
                self._close(request.handle)
            return None
        if isinstance(request, StoreCall):
            handle = self.handles().get(request.handle)
            if handle is None:
                return stores.SERVER_GONE
            server = handle.server
            return server.rejection(handle.opened_as, request) or self._call(server, request)
        if request.kind is StoreKind.FILE:
            with CHANGING:
                if not files.is_intact(request.address):  # its time may not have changed
                    self._files.pop(_file_key(request.address), None)
                if error := files.open_file(request.address):
                    return error
                server = self._files.setdefault(_file_key(request.address), _new_server(request))
            return self._register(OutsideHandle(server, process, request))
        return (self._listen if request.is_server else self._dial)(process, request)

    def _register(self, handle: OutsideHandle) -> tuple[int, int]:
        with CHANGING:
            handle.server.count_worker(handle.opened_as)
            self._handles[number := next(self._numbers)] = handle
        return number, handle.server.port

    def _close(self, number: int) -> None:
        if (closed := self._handles.pop(number, None)) is None:
            return
        server, request = closed.server, closed.opened_as
        others = [handle for handle in self._handles.values() if handle.server is server]
        # The end of a server that a rank hosts is the engine's to time.
        if closed.is_tenant and server.host is None and not any(h.is_tenant for h in others):
            server.is_gone = True
        is_counted = request.kind is StoreKind.FILE and (request.world_size or 0) > 0
        if is_counted and not others and server.joined >= (request.world_size or 0):
            self._files = {key: each for key, each in self._files.items() if each is not server}

    def _tenant_of(self, port: int) -> OutsideHandle | None:
        tenants = (handle for handle in self.handles().values() if handle.is_tenant)
        return next((h for h in tenants if h.server.port == port and not h.server.is_gone), None)

    def _listen(self, process: psutil.Process, request: OpenStore) -> tuple[int, int] | ErrorReply:
        with CHANGING:
            free = (port for port in itertools.count(_FIRST_FREE_PORT) if not self._tenant_of(port))
            port = request.port or next(free)
            if (tenant := self._tenant_of(port)) is None and port not in self.ranks_ports:
                server = _new_server(request._replace(port=port))
            elif (
                tenant
                and tenant.process == process
                and tenant.server.multi_tenant
                and request.multi_tenant
            ):
                server = tenant.server
            else:
                return stores.port_taken(port, request.uses_libuv)
            opened = self._register(OutsideHandle(server, process, request, is_tenant=True))
        expected = (request.wait_for_clients and request.world_size) or 0
        if self._wait(lambda: server.joined >= expected, stores.server_timeout(request.timeout)):
            return opened
        self.serve(process, CloseStore(opened[0]))
        return stores.clients_missing(request.timeout, server.joined, expected)

    def _dial(self, process: psutil.Process, request: OpenStore) -> tuple[int, int] | ErrorReply:
        def find() -> StoreServer | None:
            tenant = self._tenant_of(request.port)
            return tenant.server if tenant else self.ranks_ports.get(request.port)

        if self._wait(find, 2 * request.timeout) and (server := find()):
            return self._register(OutsideHandle(server, process, request))
        return stores.no_server(request.address, request.port, request.timeout)

    def _call(self, server: StoreServer, call: StoreCall) -> object:
        data, verb, keys = server.data, call.verb, call.keys
        if server.is_gone:
            return stores.SERVER_GONE
        if verb not in ("barrier", "wait", "get", "queue_pop_blocking"):
            return _apply(data, verb, keys, *call.values)
        if verb == "barrier":
            _apply(data, "add", keys, 1)

        def is_ready() -> bool:
            if verb == "barrier":
                return int(data.values.get(keys[0], 0)) >= int(call.values[0])
            return data.check(keys)

        timeout = stores.real_timeout(data.kind, call.timeout)
        if not self._wait(lambda: is_ready() or (self.handles() and server.is_gone), timeout):
            return stores.timed_out(data.kind, verb, keys, call.timeout)
        if not is_ready():
            return stores.SERVER_GONE
        is_read = verb in ("get", "queue_pop_blocking")
        return _apply(data, verb.removesuffix("_blocking"), keys) if is_read else None

    def _wait(self, condition: Callable[[], object], timeout: int | None) -> bool:
        began = monotonic()
        while not condition():
            if self._is_shut_down or (timeout and monotonic() - began > to_seconds(timeout)):
                return False
            sleep(_POLL_INTERVAL)
        return True


def _apply(data: StoreData, verb: str, keys: tuple[str, ...], *values: object) -> object:
    """The engine looks for changed keys itself, at moments that do not depend on real time."""
    with CHANGING:
        value = getattr(data, verb)(keys, *values)
        data.changed.clear()
        return value


def _new_server(request: OpenStore) -> StoreServer:
    data = StoreData(-1, request.kind)
    server = StoreServer(data, Addresses(data), request.port)
    server.multi_tenant, server.uses_libuv = request.multi_tenant, request.uses_libuv
    return server


def _file_key(path: str) -> tuple[str, int]:
    """The file of an emulated store keeps its time, which tells it from a new one."""
    with contextlib.suppress(OSError):
        return path, os.stat(path).st_mtime_ns
    return path, -1


def _is_running(process: psutil.Process) -> bool:
    import psutil

    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False

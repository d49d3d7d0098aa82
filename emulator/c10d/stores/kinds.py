"""TCPStore, FileStore, HashStore and PrefixStore, with their keys kept in the engine."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from emulator.backends import versions
from emulator.backends.stores import StoreKind
from emulator.c10d.stores import outside, real_sockets
from emulator.c10d.stores.arguments import as_integer, as_key, reject
from emulator.c10d.stores.base import DEFAULT_TIMEOUT, Connection, EmulatedStore, connect
from emulator.c10d.stores.folders import wait_for_folder
from emulator.c10d.stores.own_files import OwnFiles
from emulator.c10d.timeouts import Timeout, as_timedelta, nanoseconds
from emulator.comm.protocol import RUN_STORE, OpenStore
from emulator.model.trace.waits import PARENT
from emulator.runtime import current_rank
from emulator.runtime.call_sites import capture_site
from emulator.runtime.children.helpers import Helpers
from emulator.runtime.current_rank import current, own_rank, summon
from emulator.runtime.files.overlay import seam as overlay
from emulator.runtime.patches import Patches

_PORTS = range(1 << 16)
_UNSET = timedelta(milliseconds=-1)
_ONLY_LIBUV = (
    "TCPStore use_libuv=False (USE_LIBUV=0, ?use_libuv=0) is deprecated and ignored since PyTorch "
    "2.16: libuv is the only backend. Remove the option to silence this warning."
)


def _is_served(port: int | None = None) -> bool:
    """For a store that other processes can reach."""
    if outside.before_opening is not None:
        outside.before_opening(port)
    return summon() is not None or outside.ask is not None


def _is_in_the_caller() -> bool:
    """Whether this is a process, such as pytest's, that has a life between the runs."""
    rank = current()
    is_ready = current_rank.summoner is not None and outside.ask is None
    return is_ready and (rank is None or rank.index == PARENT)


class TCPStore(EmulatedStore):
    real = dist.TCPStore

    def __init__(
        self,
        host_name: str,
        port: int,
        world_size: int | None = None,
        is_master: bool = False,
        timeout: Timeout = DEFAULT_TIMEOUT,
        wait_for_workers: bool = True,
        multi_tenant: bool = False,
        master_listen_fd: int | None = None,
        use_libuv: bool = True,
        **newer_options: object,
    ) -> None:
        if outside.before_opening is not None and type(self) is not TCPStore:
            outside.before_opening(None if is_master else port)  # a subclass has its own arguments
        host, port, timeout = as_key(host_name), as_integer(port, _PORTS), as_timedelta(timeout)
        if type(is_master).__name__ not in ("bool", "bool_"):  # NumPy's will do
            reject("True or False", is_master)
        self._check_options(newer_options)
        if (size := -1 if world_size is None else as_integer(world_size)) == 0:
            raise ValueError("TCPStore world size cannot be 0")
        if not use_libuv and versions.release() >= (2, 16):
            warnings.warn(_ONLY_LIBUV, FutureWarning, stacklevel=3)
            use_libuv = True
        listener = real_sockets.listeners.get(port) if is_master else None
        if is_master and master_listen_fd is not None:
            listener = real_sockets.take_over(master_listen_fd, port, use_libuv)
            port = listener.port
        request = OpenStore(
            StoreKind.TCP,
            capture_site(),
            nanoseconds(timeout),
            host,
            port,
            size if size > 0 else None,
            bool(is_master),
            bool(wait_for_workers),
            bool(multi_tenant),
            bool(use_libuv),
        )
        super().__init__(connect(request), timeout)
        self.host, self.port, self.libuvBackend = host, self._connection.port, bool(use_libuv)
        self._is_the_servers, self._listener = request.is_server, listener

    @staticmethod
    def _check_options(options: dict[str, object]) -> None:
        for name, value in options.items():
            if f" {name}: " not in (TCPStore.real.__init__.__doc__ or ""):
                reject("a parameter of TCPStore", name)
            if value is not None:
                own_rank("opening a store").refuse(f"a TCPStore with {name}")

    @staticmethod
    def emulates(*args: Any, **kwargs: Any) -> bool:
        port = outside.port_dialed(*args, **kwargs)
        if _is_in_the_caller() and real_sockets.is_served_by_this_process(port):
            return False
        return _is_served(port)

    def clone(self) -> EmulatedStore:
        """The clone is a client of its own, which the server does not count."""
        return TCPStore(self.host, self.port, timeout=self.timeout, use_libuv=self.libuvBackend)

    def __repr__(self) -> str:
        """The connection's number stands for its descriptor and its own port."""
        number = self._connection.handle % len(_PORTS)
        host = f"[{self.host}]" if ":" in self.host else self.host
        socket = f"SocketImpl(fd={number}, addr={host}:{number}, remote={host}:{self.port})"
        server = f"TCPServer(port={self.port})" if self._is_the_servers else "<nullptr>"
        return f"TCPStore(client=TCPClient({socket}), server={server})"


class FileStore(EmulatedStore):
    real = dist.FileStore

    def __init__(self, file_name: str, world_size: int = -1) -> None:
        if outside.before_opening is not None and type(self) is not FileStore:
            outside.before_opening(None)
        self.path, self._world_size = as_key(file_name), as_integer(world_size)
        wait_for_folder(self.path, nanoseconds(DEFAULT_TIMEOUT))
        where = overlay.for_another_process(os.path.realpath(self.path))
        request = OpenStore(StoreKind.FILE, capture_site(), 0, where, world_size=self._world_size)
        super().__init__(connect(request), DEFAULT_TIMEOUT)
        if rank := current():
            self._file = rank.part(OwnFiles).note_opened(where, self._world_size)

    @staticmethod
    def emulates(*args: Any, **kwargs: Any) -> bool:
        return _is_served()

    def has_extended_api(self) -> bool:
        return False

    def clone(self) -> EmulatedStore:
        """The clone counts as one more worker, and has the default timeout."""
        return FileStore(self.path, self._world_size)


class HashStore(EmulatedStore):
    real = dist.HashStore

    def __init__(self) -> None:
        super().__init__(connect(OpenStore(StoreKind.HASH, capture_site(), 0)), DEFAULT_TIMEOUT)

    @staticmethod
    def emulates(*args: Any, **kwargs: Any) -> bool:
        """Threads meet through it, and only in a run do they take turns."""
        return summon() is not None

    def clone(self) -> EmulatedStore:
        return self


class RunStore(EmulatedStore):
    """The store of the default group that dryrank sets up for a function. No rank serves it."""

    def __init__(self) -> None:
        super().__init__(Connection(RUN_STORE), DEFAULT_TIMEOUT)

    def clone(self) -> EmulatedStore:
        duplicate = RunStore()
        duplicate.set_timeout(self.timeout)
        return duplicate


class PrefixStore(EmulatedStore):
    real = dist.PrefixStore

    def __init__(self, prefix: str, store: EmulatedStore) -> None:
        self._own_prefix, self.underlying_store = as_key(prefix), store
        super().__init__(store._connection, _UNSET, f"{store._prefix}{self._own_prefix}/")

    @staticmethod
    def emulates(prefix: object = None, store: object = None) -> bool:
        return isinstance(store, EmulatedStore)

    @property
    def _underlying_non_prefix_store(self) -> dist.Store:
        inner = self.underlying_store
        return inner._underlying_non_prefix_store if type(inner) is PrefixStore else inner

    @property
    def timeout(self) -> timedelta:
        """Only C++ sets this store's own, and only for the length of a call."""
        own = super().timeout
        return self.underlying_store.timeout if own == _UNSET else own

    def set_timeout(self, timeout: Any, /) -> None:
        self.underlying_store.set_timeout(timeout)

    def has_extended_api(self) -> bool:
        return self.underlying_store.has_extended_api()

    def clone(self) -> EmulatedStore:
        return PrefixStore(self._own_prefix, self.underlying_store.clone())


ALIASES = [(cls.real, cls) for cls in (TCPStore, FileStore, HashStore, PrefixStore)]


def _open_real_store(init: Callable[..., None], store: object, /, *args: Any, **kw: Any) -> None:
    """Such a store is a real one, so a child that shares it would stay real, on another clock."""
    rank = current() if type(store) not in (TCPStore.real, FileStore.real) else None
    if rank and (rank.is_in_a_fork or rank.part(Helpers).children()):
        rank.refuse(
            f"child processes beside a store of the class {type(store).__name__}, which was "
            "defined before the run. Import its module inside the function, or run a script"
        )
    init(store, *args, **kw)


def install(patches: Patches) -> None:
    for real in (TCPStore.real, FileStore.real):
        if real.__subclasses__():
            patches.wrap(real, "__init__", _open_real_store)

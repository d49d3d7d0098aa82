"""TCPStore, FileStore, HashStore and PrefixStore, with their keys kept in the engine."""

from __future__ import annotations

import operator
import os
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, ClassVar, NamedTuple

import torch.distributed as dist

from emulator.backends.stores import NotEmulated, StoreKind
from emulator.c10d import outside_stores as outside
from emulator.client.stores import StoreClient
from emulator.comm.protocol import RUN_STORE, CloseStore, OpenStore, StoreCall
from emulator.model.units import from_seconds
from emulator.runtime.call_sites import capture_site
from emulator.runtime.children.helpers import Helpers
from emulator.runtime.current_rank import current, own_rank, summon
from emulator.runtime.patches import Patches
from emulator.runtime.rank import Rank
from emulator.runtime.thread_order import Ordering

Text = str | bytes | bytearray

_DEFAULT_TIMEOUT = timedelta(seconds=300)


def _bytes(value: object) -> bytes:
    if not isinstance(value, Text):
        raise TypeError(
            f"incompatible function arguments: a store takes str or bytes, not {value!r}"
        )
    return value.encode() if isinstance(value, str) else bytes(value)


def _key(key: object) -> str:
    return _bytes(key).decode(errors="backslashreplace")


def _keys(keys: Sequence[Text]) -> tuple[str, ...]:
    if isinstance(keys, Text):
        raise TypeError(f"incompatible function arguments: expected a list of keys, not {keys!r}")
    return tuple(map(_key, keys))


class _Connection(NamedTuple):
    handle: int
    port: int = 0
    closer: object = None  # a real connection, too, closes with the last store that uses it


class _CloseOnDelete:
    def __init__(self, rank: Rank, handle: int) -> None:
        self._rank = rank
        self._close = CloseStore(handle)

    def __del__(self) -> None:
        self._rank.tell_later(self._close)


def _connect(request: OpenStore) -> _Connection:
    if outside.is_outside():
        handle, port = outside.call(request)
        return _Connection(handle, port, outside.CloseOnDelete(handle))
    rank = own_rank("opening a store")
    opened = rank.ask(request._replace(node=rank.job.node_of(rank.index)))
    if isinstance(opened, NotEmulated):
        rank.refuse(opened.what)
    handle, port = opened
    return _Connection(handle, port, _CloseOnDelete(rank, handle))


class _StoreMeta(type(dist.Store)):  # type: ignore[misc]
    """Outside a rank, a stand-in acts as the real class."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if outside.before_opening is not None and cls in (TCPStore, FileStore):
            port = outside.port_dialed(*args, **kwargs) if cls is TCPStore else None
            outside.before_opening(port)
        # Only a store that other processes can reach is worth beginning a run for.
        find_rank = summon if cls in (TCPStore, FileStore) else current
        is_served = find_rank() or (outside.ask and cls is not HashStore)
        if "real" in vars(cls) and not (is_served and cls.emulates(*args, **kwargs)):
            return cls.real(*args, **kwargs)
        return super().__call__(*args, **kwargs)

    def __instancecheck__(cls, instance: object) -> bool:
        real = vars(cls).get("real", ())
        return type.__instancecheck__(cls, instance) or isinstance(instance, real)


class EmulatedStore(dist.Store, metaclass=_StoreMeta):
    real: ClassVar[type]

    def __init__(self, connection: _Connection, timeout: timedelta, prefix: str = "") -> None:
        super().__init__()
        self._connection = connection
        self._timeout = timeout
        self._prefix = prefix

    @staticmethod
    def emulates(*args: Any, **kwargs: Any) -> bool:
        return True

    def _call(
        self, verb: str, keys: Sequence[Text], *values: object, timeout: timedelta | None = None
    ) -> Any:
        full_keys = tuple(self._prefix + key for key in _keys(keys))
        limit = from_seconds((self.timeout if timeout is None else timeout).total_seconds())
        call = StoreCall(self._connection.handle, verb, full_keys, values, capture_site(), limit)
        if outside.is_outside():
            return outside.call(call)
        rank = own_rank("a store call")
        try:
            return rank.run(rank.thread.part(StoreClient).call(call, rank.faults))
        finally:
            if rank.has_had_threads:
                rank.thread.part(Ordering).may_have_polled()

    @property
    def timeout(self) -> timedelta:
        return self._timeout

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeout = timeout

    def set(self, key: Text, value: Text) -> None:
        self._call("set", [key], _bytes(value))

    def multi_set(self, keys: Sequence[Text], values: Sequence[Text]) -> None:
        if len(keys) != len(values):
            raise dist.DistStoreError("multiSet keys and values vectors must be of same size")
        self._call("set", keys, *map(_bytes, values))

    def get(self, key: Text) -> bytes:
        return self.multi_get([key])[0]

    def multi_get(self, keys: Sequence[Text]) -> list[bytes]:
        return list(self._call("get", keys))

    def add(self, key: Text, amount: int) -> int:
        return int(self._call("add", [key], operator.index(amount)))

    def append(self, key: Text, value: Text) -> None:
        self._call("append", [key], _bytes(value))

    def compare_set(self, key: Text, expected_value: Text, desired_value: Text) -> bytes:
        values = _bytes(expected_value), _bytes(desired_value)
        return bytes(self._call("compare_set", [key], *values))

    def check(self, keys: Sequence[Text]) -> bool:
        return bool(self._call("check", keys))

    def wait(self, keys: Sequence[Text], timeout: timedelta | None = None) -> None:
        self._call("wait", keys, timeout=timeout)

    def barrier(self, key: Text, world_size: int, timeout: timedelta | None = None) -> None:
        self._call("barrier", [key], operator.index(world_size), timeout=timeout)

    def delete_key(self, key: Text) -> bool:
        return bool(self._call("delete_key", [key]))

    def num_keys(self) -> int:
        return int(self._call("num_keys", []))

    def list_keys(self) -> list[str]:
        keys = self._call("list_keys", [])
        return [key.removeprefix(self._prefix) for key in keys if key.startswith(self._prefix)]

    def queue_push(self, key: Text, value: Text) -> None:
        self._call("queue_push", [key], _bytes(value))

    def queue_pop(self, key: Text, block: bool = True) -> bytes:
        return bytes(self._call("queue_pop_blocking" if block else "queue_pop", [key]))

    def queue_len(self, key: Text) -> int:
        return int(self._call("queue_len", [key]))

    def has_extended_api(self) -> bool:
        return True

    def clone(self) -> EmulatedStore:
        duplicate = type(self).__new__(type(self))
        dist.Store.__init__(duplicate)
        duplicate.__dict__.update(self.__dict__)
        return duplicate


class TCPStore(EmulatedStore):
    real = dist.TCPStore

    def __init__(
        self,
        host_name: str,
        port: int,
        world_size: int | None = None,
        is_master: bool = False,
        timeout: timedelta = _DEFAULT_TIMEOUT,
        wait_for_workers: bool = True,
        multi_tenant: bool = False,
        master_listen_fd: int | None = None,
        use_libuv: bool = True,
    ) -> None:
        if outside.before_opening is not None and type(self) is not TCPStore:
            outside.before_opening(None if is_master else port)  # a subclass has its own arguments
        request = OpenStore(
            StoreKind.TCP,
            capture_site(),
            from_seconds(timeout.total_seconds()),
            host_name,
            operator.index(port),
            world_size,
            is_master,
            wait_for_workers,
            multi_tenant,
        )
        super().__init__(_connect(request), timeout)
        self.host, self.port, self.libuvBackend = host_name, self._connection.port, use_libuv


class FileStore(EmulatedStore):
    real = dist.FileStore

    def __init__(self, file_name: str, world_size: int = -1) -> None:
        if outside.before_opening is not None and type(self) is not FileStore:
            outside.before_opening(None)
        self.path = _key(file_name)
        try:
            os.close(os.open(self.path, os.O_RDWR | os.O_CREAT, 0o644))
        except OSError as error:
            raise dist.DistStoreError(f"open({self.path}): {error.strerror}") from None
        where = os.path.realpath(self.path)
        request = OpenStore(StoreKind.FILE, capture_site(), 0, where, world_size=world_size)
        super().__init__(_connect(request), _DEFAULT_TIMEOUT)

    def has_extended_api(self) -> bool:
        return False


class HashStore(EmulatedStore):
    real = dist.HashStore

    def __init__(self) -> None:
        super().__init__(_connect(OpenStore(StoreKind.HASH, capture_site(), 0)), _DEFAULT_TIMEOUT)


class RunStore(EmulatedStore):
    """The store of the default group that dryrank sets up for a function. No rank serves it."""

    def __init__(self) -> None:
        super().__init__(_Connection(RUN_STORE), _DEFAULT_TIMEOUT)


class PrefixStore(EmulatedStore):
    real = dist.PrefixStore

    def __init__(self, prefix: str, store: EmulatedStore) -> None:
        super().__init__(store._connection, store.timeout, f"{store._prefix}{prefix}/")
        self.underlying_store = store

    @staticmethod
    def emulates(prefix: str, store: object) -> bool:
        return isinstance(store, EmulatedStore)

    @property
    def _underlying_non_prefix_store(self) -> dist.Store:
        inner = self.underlying_store
        return inner._underlying_non_prefix_store if type(inner) is PrefixStore else inner

    @property
    def timeout(self) -> timedelta:
        return self.underlying_store.timeout

    def set_timeout(self, timeout: timedelta) -> None:
        self.underlying_store.set_timeout(timeout)

    def has_extended_api(self) -> bool:
        return self.underlying_store.has_extended_api()


def locate(store: dist.Store) -> tuple[int, str]:
    """Returns a store's handle and prefix. All stores from outside the run have the handle -1."""
    if isinstance(store, EmulatedStore):
        return store._connection.handle, store._prefix
    return -1, ""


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

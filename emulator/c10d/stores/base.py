"""What all emulated stores share: a connection to the engine, and the calls on it."""

from __future__ import annotations

from collections.abc import Collection
from datetime import timedelta
from typing import Any, ClassVar, NamedTuple

import torch.distributed as dist

from emulator.backends.stores import NotEmulated
from emulator.c10d.stores import outside
from emulator.c10d.stores.arguments import Text, as_bytes, as_integer, as_keys, reject
from emulator.c10d.timeouts import Timeout, as_timedelta, nanoseconds
from emulator.client.stores import StoreClient
from emulator.comm.protocol import CloseStore, OpenStore, StoreCall
from emulator.runtime.call_sites import capture_site
from emulator.runtime.current_rank import own_rank
from emulator.runtime.rank import Rank
from emulator.runtime.thread_order import Ordering

DEFAULT_TIMEOUT = timedelta(seconds=300)

_own_timeout = vars(dist.Store)["timeout"].fget
_THE_STORES: Any = object()  # in place of a call's timeout


class Connection(NamedTuple):
    handle: int
    port: int = 0
    closer: object = None  # a real connection, too, closes with the last store that uses it


class _CloseOnDelete:
    def __init__(self, rank: Rank, handle: int) -> None:
        self._rank = rank
        self._close = CloseStore(handle)

    def __del__(self) -> None:
        self._rank.tell_later(self._close)


def connect(request: OpenStore) -> Connection:
    if outside.is_outside():
        handle, port = outside.call(request)
        return Connection(handle, port, outside.CloseOnDelete(handle))
    rank = own_rank("opening a store")
    opened = rank.ask(request._replace(node=rank.job.node_of(rank.index)))
    if isinstance(opened, NotEmulated):
        rank.refuse(opened.what)
    handle, port = opened
    return Connection(handle, port, _CloseOnDelete(rank, handle))


class _StoreMeta(type(dist.Store)):  # type: ignore[misc]
    """Where there is nothing to emulate, a stand-in acts as the real class."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if "real" in vars(cls) and not cls.emulates(*args, **kwargs):
            return cls.real(*args, **kwargs)
        return super().__call__(*args, **kwargs)

    def __instancecheck__(cls, instance: object) -> bool:
        real = vars(cls).get("real", ())
        return type.__instancecheck__(cls, instance) or isinstance(instance, real)


class EmulatedStore(dist.Store, metaclass=_StoreMeta):
    """The timeout stays in the C++ base, where torch's own C++ changes it for a call."""

    real: ClassVar[type]

    def __init__(self, connection: Connection, timeout: Timeout, prefix: str = "") -> None:
        super().__init__()
        self._connection, self._prefix = connection, prefix
        dist.Store.set_timeout(self, as_timedelta(timeout))

    def _call(
        self, verb: str, keys: Collection[Text], *values: object, timeout: Timeout = _THE_STORES
    ) -> Any:
        full_keys = tuple(self._prefix + key for key in as_keys(keys))
        limit = nanoseconds(self.timeout if timeout is _THE_STORES else timeout)
        call = StoreCall(self._connection.handle, verb, full_keys, values, capture_site(), limit)
        if outside.is_outside():
            return outside.call(call)
        rank = own_rank("a store call")
        try:
            return rank.run(rank.thread.part(StoreClient).call(call, rank.faults))
        finally:
            if rank.has_had_threads:
                rank.thread.part(Ordering).may_have_polled()

    # The rest is torch's interface.

    @property
    def timeout(self) -> timedelta:
        own: timedelta = _own_timeout(self)
        return own

    def set(self, key: Text, value: Text, /) -> None:
        self._call("set", [key], as_bytes(value))

    def multi_set(self, keys: Collection[Text], values: Collection[Text], /) -> None:
        if isinstance(values, Text):
            reject("a list of values", values)
        if len(keys) != len(values):
            raise dist.DistStoreError("multiSet keys and values vectors must be of same size")
        self._call("set", keys, *map(as_bytes, values))

    def get(self, key: Text, /) -> bytes:
        return self.multi_get([key])[0]

    def multi_get(self, keys: Collection[Text], /) -> list[bytes]:
        return list(self._call("get", keys))

    def add(self, key: Text, amount: int, /) -> int:
        return int(self._call("add", [key], as_integer(amount)))

    def append(self, key: Text, value: Text, /) -> None:
        self._call("append", [key], as_bytes(value))

    def compare_set(self, key: Text, expected_value: Text, desired_value: Text, /) -> bytes:
        values = as_bytes(expected_value), as_bytes(desired_value)
        return bytes(self._call("compare_set", [key], *values))

    def check(self, keys: Collection[Text], /) -> bool:
        return bool(self._call("check", keys))

    def wait(self, keys: Collection[Text], timeout: Timeout = _THE_STORES, /) -> None:
        self._call("wait", keys, timeout=timeout)

    def barrier(self, key: Text, world_size: int, timeout: Timeout | None = None) -> None:
        timeout = _THE_STORES if timeout is None else timeout
        self._call("barrier", [key], as_integer(world_size), timeout=timeout)

    def delete_key(self, key: Text, /) -> bool:
        return bool(self._call("delete_key", [key]))

    def num_keys(self) -> int:
        return int(self._call("num_keys", []))

    def list_keys(self) -> list[str]:
        keys = self._call("list_keys", [])
        return [key.removeprefix(self._prefix) for key in keys if key.startswith(self._prefix)]

    def queue_push(self, key: Text, value: Text, /) -> None:
        self._call("queue_push", [key], as_bytes(value))

    def queue_pop(self, key: Text, block: bool = True) -> bytes:
        return bytes(self._call("queue_pop_blocking" if block else "queue_pop", [key]))

    def queue_len(self, key: Text, /) -> int:
        return int(self._call("queue_len", [key]))

    def has_extended_api(self) -> bool:
        return True

    def clone(self) -> EmulatedStore:
        raise NotImplementedError


if not hasattr(dist.Store, "barrier"):  # programs look for it, to choose their own barrier
    del EmulatedStore.barrier


def locate(store: dist.Store) -> tuple[int, str]:
    """Returns a store's handle and prefix. All stores from outside the run have the handle -1."""
    if isinstance(store, EmulatedStore):
        return store._connection.handle, store._prefix
    return -1, ""

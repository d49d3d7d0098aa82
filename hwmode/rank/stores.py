"""Real stores, with their calls recorded, their timeouts scaled and their faults fired."""

from __future__ import annotations

import functools
import inspect
import itertools
import os
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NamedTuple, NoReturn

import torch.distributed as dist

from emulator.backends.stores import StoreKind, timed_out
from emulator.c10d.stores import kinds as emulated
from emulator.c10d.timeouts import as_timedelta
from emulator.client.blocking import as_generator
from emulator.client.faults.store_calls import StoreAttempt, call_store
from emulator.model.faults.fault import STORE_CALLS, STORE_WAITS, STORE_WRITES
from emulator.model.units import from_seconds, to_seconds
from emulator.runtime.call_sites import capture_site
from emulator.runtime.patches import Patches
from hwmode.rank.real_rank import RealRank
from hwmode.rank.recording import real_sleep
from hwmode.record import entries


class StoreLocation(NamedTuple):
    """Where a store keeps its keys, in words that are the same on every rank."""

    store: str = "elsewhere"
    prefix: str = ""


# torch's stores do not say what their prefix is, so it is noted as they are made.
_locations: weakref.WeakKeyDictionary[dist.Store, StoreLocation] = weakref.WeakKeyDictionary()
_hash_stores = itertools.count()
_real_timeout = vars(dist.Store)["timeout"].fget
_real_add, _real_check = dist.Store.add, dist.Store.check


def location_of(store: dist.Store) -> StoreLocation:
    return _locations.get(store, StoreLocation())


def _arguments(like: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any] | None:
    """Returns the arguments by name, with defaults. Only the emulated class has a signature."""
    try:
        bound = inspect.signature(like.__init__).bind(None, *args, **kwargs)  # type: ignore[misc]
    except TypeError:
        return None
    bound.apply_defaults()
    named = dict(list(bound.arguments.items())[1:])
    return dict(named.pop("newer_options"), **named)


def _open_tcp(
    rank: RealRank, init: Callable[..., None], store: Any, /, *args: Any, **kw: Any
) -> None:
    if (given := _arguments(emulated.TCPStore, args, kw)) is None:
        return init(store, *args, **kw)
    port, is_server = given["port"], bool(given["is_master"])
    is_server &= not (rank.job.shares_launchers_store and port == rank.job.options.master_port)
    expected = given["world_size"] if is_server and given["wait_for_workers"] else None
    wait = entries.WaitForStore(f"port {port}", port, is_server, expected, capture_site())
    given["host_name"] = rank.address_of_stores or given["host_name"]
    with rank.blocked(wait):
        init(store, **given | {"timeout": rank.scaled(as_timedelta(given["timeout"]))})
    _locations[store] = StoreLocation(f"port {store.port}")
    return None


def _open_other(init: Callable[..., None], store: Any, /, *args: Any, **kwargs: Any) -> None:
    init(store, *args, **kwargs)
    if isinstance(store, dist.PrefixStore):
        under = location_of(store.underlying_store)
        prefix = kwargs.get("prefix") or args[0]
        _locations[store] = StoreLocation(under.store, f"{under.prefix}{prefix}/")
        return
    is_file = isinstance(store, dist.FileStore)
    own = f"hash store {next(_hash_stores)} of {os.environ.get('RANK')}"
    _locations[store] = StoreLocation(os.path.realpath(store.path) if is_file else own)
    store.set_timeout(_real_timeout(store))  # which scales it


def _clone(clone: Callable[[dist.Store], dist.Store], store: dist.Store) -> dist.Store:
    _locations[duplicate := clone(store)] = location_of(store)
    return duplicate


def _call(
    rank: RealRank, method: str, real: Callable[..., Any], store: Any, /, *args: Any, **kwargs: Any
) -> Any:
    args = tuple(map(rank.scaled, args))
    kwargs = {name: rank.scaled(value) for name, value in kwargs.items()}
    if rank.is_in_a_fork or store not in _locations or not (args or kwargs):
        return real(store, *args, **kwargs)
    location, site = location_of(store), capture_site()
    named, *rest = (*args, *kwargs.values())
    listed = named if isinstance(named, list | tuple) else [named]
    texts = (key.decode(errors="backslashreplace") if type(key) is bytes else key for key in listed)
    keys = tuple(f"{location.prefix}{key}" for key in texts)
    rank.activity += 1

    def make() -> Any:
        if method in STORE_WRITES and method != "delete_key":
            rank.record(entries.KeysWritten(location.store, keys))
        with rank.blocked(entries.WaitForKeys(location.store, keys, site, method in STORE_WAITS)):
            return real(store, *args, **kwargs)

    def lose() -> int | None:
        if method != "add":
            return None
        return int(rest[0] + (_real_add(store, named, 0) if _real_check(store, [named]) else 0))

    def time_out() -> NoReturn:
        with rank.blocked(entries.WaitForKeys(location.store, keys, site, blocks=True)):
            real_sleep(to_seconds(limit))
            raise dist.DistStoreError(timed_out(StoreKind.TCP, method, keys, limit).message)

    if (faults := rank.faults) is None:
        return make()
    given = (value for value in rest if isinstance(value, timedelta))
    is_blocking = False not in rest  # as in queue_pop(key, False)
    limit = from_seconds(next(given, _real_timeout(store)).total_seconds()) if is_blocking else 0
    outcomes = as_generator(make), as_generator(lose), as_generator(time_out)
    attempt = StoreAttempt(method, keys, site, round(limit / rank.time_scale), *outcomes)
    return rank.run(call_store(faults, attempt))


def install(patches: Patches, rank: RealRank) -> None:
    patches.wrap(dist.TCPStore, "__init__", functools.partial(_open_tcp, rank))
    for kind in (dist.FileStore, dist.HashStore, dist.PrefixStore):
        patches.wrap(kind, "__init__", _open_other)
    # The program may pass what it reads here back in, to be scaled again.
    unscaled = property(lambda store: _real_timeout(store) / rank.time_scale)
    patches.set(dist.Store, "timeout", unscaled)
    patches.wrap(dist.Store, "clone", _clone)
    patches.wrap(dist.Store, "set_timeout", rank.around_set_timeout)
    for method in STORE_CALLS.keys() & vars(dist.Store).keys():
        patches.wrap(dist.Store, method, functools.partial(_call, rank, method))

"""Calls on an open store, with the waiting that some of them do."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

from emulator.backends import stores
from emulator.backends.stores import ErrorReply, StoreKind
from emulator.comm.protocol import StoreCall
from emulator.comm.stores.data import StoreData
from emulator.comm.stores.servers import Handle, Server, reach
from emulator.comm.world import RankState, Steps, World
from emulator.model.trace.records import KEYS_SHOWN, KeyWait, Wait

# These expect no answer, so the first of them on a dead connection seems to succeed.
_ONE_WAY = {"set", "append", "queue_push"}
_WAITING = {"barrier", "wait", "get", "queue_pop_blocking"}
_WRITING = {*_ONE_WAY, "add", "barrier", "compare_set"}


def call_store(world: World, rank: RankState, handle: Handle, call: StoreCall) -> Steps[object]:
    """The call's value, or a Refusal."""
    places = [(handle.server.data.id, key) for key in call.keys]
    if call.verb in _WRITING:
        world.workloads.arrive(rank.index, places, call.site)
    value = yield from _ask(world, rank, handle, call)
    if call.verb not in _ONE_WAY:
        world.workloads.leave(rank.index, places, call.site, call.timeout * (call.verb in _WAITING))
    if handle.server.is_frozen(world.now) and call.verb not in _ONE_WAY:
        # Even a client that has timed out waits for the server to confirm that it has given up.
        wait = world.wait_for(rank, KeyWait(handle.server.data.id, call.keys), call.site)
        yield from reach(world, rank, handle.server, wait, None)
    return value


def _ask(world: World, rank: RankState, handle: Handle, call: StoreCall) -> Steps[object]:
    data = handle.server.data
    world.digest.event(world.now, rank.index, f"store {call.verb}")
    if data.flavour is StoreKind.FILE and call.verb.startswith("queue_"):
        return stores.NO_QUEUES
    wait = world.wait_for(rank, KeyWait(data.id, call.keys), call.site)
    if call.is_too_slow:
        yield from world.block(rank, wait, call.timeout)
    if call.is_too_slow or not (yield from _get_through(world, rank, handle.server, call, wait)):
        cut_off = stores.timed_out(data.flavour, call.verb, call.keys, call.timeout)
        world.fail(wait, cut_off.message)
        return cut_off
    if handle.server.gone or handle.broken:
        return _on_dead_connection(world, rank, handle, call)
    value: object
    if call.verb == "barrier":
        value = yield from _barrier(world, rank, handle, call)
    elif call.verb == "wait":
        value = yield from _await_keys(world, rank, handle, call, call.keys, data.has)
    elif call.verb in ("get", "queue_pop_blocking"):
        refusal = yield from _await_keys(world, rank, handle, call, call.keys, data.has)
        value = refusal or _apply(world, rank, data, call.verb.removesuffix("_blocking"), call.keys)
    else:
        value = _apply(world, rank, data, call.verb, call.keys, *call.values)
        # A TCPStore drops a client that adds to what is no number.
        handle.broken = value is stores.SERVER_GONE and handle.rank is rank
    yield world.pause(stores.LATENCY)
    return value


def _get_through(
    world: World, rank: RankState, server: Server, call: StoreCall, wait: Wait
) -> Steps[bool]:
    patience = call.timeout or None
    if server.is_frozen(world.now):
        if call.verb in _ONE_WAY:
            return True
        patience = patience if call.verb in _WAITING else None
    return (yield from reach(world, rank, server, wait, patience))


def _apply(
    world: World, rank: RankState, data: StoreData, verb: str, keys: Sequence[str], *values: object
) -> object:
    value = getattr(data, verb)(keys, *values)
    while data.changed:
        world.progress()
        for watcher in data.watchers.pop(data.changed.pop(0), ()):
            watcher(rank.index)
    return value


def _on_dead_connection(world: World, rank: RankState, handle: Handle, call: StoreCall) -> object:
    server, was_broken = handle.server, handle.broken
    handle.broken = True
    if server.gone and call.verb in (*_ONE_WAY, "add"):
        # Nobody can read it any more, but it shows that the key was only late.
        _apply(world, rank, server.data, call.verb, call.keys, *call.values)
    if call.verb in _ONE_WAY and not was_broken:
        return None
    refusal = stores.BROKEN_PIPE if was_broken else stores.SERVER_GONE
    if server.gone:
        wait = world.wait_for(rank, KeyWait(server.data.id, call.keys), call.site)
        world.fail(wait, refusal.message, closed_by=server.host_rank)
    return refusal


def _barrier(
    world: World, rank: RankState, handle: Handle, call: StoreCall
) -> Steps[ErrorReply | None]:
    data, key, (size,) = handle.server.data, call.keys[0], call.values
    if data.flavour is StoreKind.TCP:
        _apply(world, rank, data, "add", [key], 1)
        return (
            yield from _await_keys(
                world, rank, handle, call, [key], lambda k: int(data.values.get(k, 0)) >= size
            )
        )
    last = f"{key}/last_member"
    if _apply(world, rank, data, "add", [f"{key}/num_members"], 1) == size:
        _apply(world, rank, data, "set", [last], b"1")
    return (yield from _await_keys(world, rank, handle, call, [last], data.has))


def _await_keys(
    world: World,
    rank: RankState,
    handle: Handle,
    call: StoreCall,
    keys: Sequence[str],
    is_ready: Callable[[str], bool],
) -> Steps[ErrorReply | None]:
    server, data = handle.server, handle.server.data
    patience = stores.patience(data.flavour, call.timeout)
    began = world.now
    # Asked again after waking, since another rank may have emptied a queue first.
    while missing := tuple(key for key in keys if not is_ready(key)):
        subject = KeyWait(data.id, missing)
        wait = Wait(rank.index, subject, call.site, began)
        _watch(world, rank, data, subject, is_ready)
        server.waiters.append(rank)
        world.wake_pollers()
        left = None if patience is None else max(began + patience - world.now, 0)
        in_time = yield from world.block(rank, wait, left)
        server.waiters.remove(rank)
        if in_time and not server.gone:
            continue
        subject.present = tuple(itertools.islice(data.values, KEYS_SHOWN))
        if server.gone:
            world.fail(wait, stores.SERVER_GONE.message, closed_by=server.host_rank)
            return stores.SERVER_GONE
        named = subject.keys if data.flavour is StoreKind.FILE else call.keys
        refusal = stores.timed_out(data.flavour, call.verb, named, call.timeout)
        world.fail(wait, refusal.message)
        return refusal
    return None


def _watch(
    world: World,
    rank: RankState,
    data: StoreData,
    subject: KeyWait,
    is_ready: Callable[[str], bool],
) -> None:
    """Watching goes on after a timeout, to tell a late key from one that never comes."""

    def on_write(key: str, writer: int) -> None:
        if not is_ready(key):
            watch(key)
        elif subject.keys != (key,):
            subject.keys = tuple(other for other in subject.keys if other != key)
        else:
            subject.met_by, subject.met_at = writer, world.now
            if rank.wait is not None and rank.wait.subject is subject:
                rank.wake()

    def watch(key: str) -> None:
        data.watchers[key].append(lambda writer: on_write(key, writer))

    subject.keys = tuple(dict.fromkeys(subject.keys))
    for key in subject.keys:
        watch(key)

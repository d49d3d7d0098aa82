"""Calls on an open store, with the waiting that some of them do."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from emulator.backends import stores
from emulator.backends.stores import ErrorReply, StoreKind
from emulator.comm.protocol import StoreCall
from emulator.comm.stores.data import CHANGING
from emulator.comm.stores.handles import StoreHandle, cut_off_until, reach_server
from emulator.comm.world import RankTask, World
from emulator.kernel.tasks import Steps
from emulator.model.trace.rendezvous import KEYS_SHOWN, KeyWait
from emulator.model.trace.waits import RankWait

# These expect no answer, so the first of them on a dead connection seems to succeed.
_ONE_WAY = {"set", "append", "queue_push"}
_WAITING = {"barrier", "wait", "get", "queue_pop_blocking"}
_WRITING = {*_ONE_WAY, "add", "barrier", "compare_set"}


@dataclass(frozen=True)
class StoreRequest:
    """One call of one rank, from its sending to its answer."""

    world: World
    rank: RankTask
    handle: StoreHandle
    call: StoreCall

    def serve(self) -> Steps[object]:
        """Returns the call's value, or an ErrorReply."""
        world, rank, server, call = self.world, self.rank, self.handle.server, self.call
        keys = [(server.data.id, key) for key in call.keys]
        if call.verb in _WRITING:
            world.workloads.arrive(rank.index, keys, call.site)
        value = yield from self._round_trip()
        if call.verb not in _ONE_WAY:
            timeout = call.timeout if call.verb in _WAITING else 0
            world.workloads.leave(rank.index, keys, call.site, timeout)
            if server.is_frozen(world.now) or isinstance(value, ErrorReply):
                # Even a client that has timed out waits for the server to confirm that.
                yield from reach_server(world, rank, server, self._new_wait(), None)
        return value

    def _new_wait(self) -> RankWait:
        subject = KeyWait(self.handle.server.data.id, self.call.keys)
        return self.world.new_wait(self.rank, subject, self.call.site)

    def _round_trip(self) -> Steps[object]:
        world, rank, handle, call = self.world, self.rank, self.handle, self.call
        data = handle.server.data
        world.digest.event(world.now, rank.index, f"store {call.verb}")
        if error := handle.server.rejection(handle.opened_as, call):
            if error is stores.RESET:
                handle.is_broken = True
                world.notice("A TCPStore dropped a client that sent a value of more than 8 MiB.")
            return error
        wait = self._new_wait()
        if call.is_too_slow:
            yield from world.block(rank, wait, call.timeout)
        elif call.verb in _ONE_WAY and self._hold_write():
            yield from world.pause(rank, stores.LATENCY)
            return None
        if call.is_too_slow or not (yield from self._reach_server(wait)):
            return self._time_out(wait, call.keys)
        while handle.held_writes:  # this request came after them on the same connection
            self._deliver_oldest_write()
        if handle.server.is_gone or handle.is_broken:
            return self._on_dead_connection()
        value: object
        if call.verb == "barrier":
            value = yield from self._barrier()
        elif call.verb in _WAITING:
            value = yield from self._wait_for_keys(call.keys, data.has)
            if value is None and call.verb != "wait":
                value = self._apply(call.verb.removesuffix("_blocking"), call.keys)
        else:
            value = self._apply(call.verb, call.keys, *call.values)
            # A TCPStore drops a client that adds to a value that is no number.
            handle.is_broken = value is stores.SERVER_GONE and handle.rank is rank.main
        yield from world.pause(rank, stores.LATENCY)
        return value

    def _reach_server(self, wait: RankWait) -> Steps[bool]:
        server, call = self.handle.server, self.call
        if call.verb in _ONE_WAY:
            return True
        timeout = call.timeout or None if call.verb in _WAITING else None
        return (yield from reach_server(self.world, self.rank, server, wait, timeout))

    def _hold_write(self) -> bool:
        """A write that expects no answer goes on without its rank, behind those before it."""
        world, held = self.world, self.handle.held_writes
        until = cut_off_until(world, self.rank, self.handle.server, delays=True)
        if until is None and not held:
            return False
        held.append((until or world.now, self.call))
        if len(held) == 1:
            self._deliver_due_writes()
        return True

    def _deliver_due_writes(self) -> None:
        world, held = self.world, self.handle.held_writes
        while held:
            cut = cut_off_until(world, self.rank, self.handle.server, delays=False)
            if (until := max(held[0][0], cut or 0)) > world.now:
                if until < math.inf:
                    world.after(int(until) - world.now, self._deliver_due_writes)
                return
            self._deliver_oldest_write()

    def _deliver_oldest_write(self) -> None:
        _, call = self.handle.held_writes.popleft()
        self._apply(call.verb, call.keys, *call.values)

    def _time_out(self, wait: RankWait, keys: Sequence[str]) -> ErrorReply:
        kind = self.handle.server.data.kind
        error = stores.timed_out(kind, self.call.verb, keys, self.call.timeout)
        self.world.fail(wait, error.message)
        return error

    def _apply(self, verb: str, keys: Sequence[str], *values: object) -> object:
        data = self.handle.server.data
        with CHANGING:
            value = getattr(data, verb)(keys, *values)
            changed, data.changed = data.changed, []
        for key in changed:
            if self.rank.is_daemon:  # a heartbeat goes on however stuck the job is
                self.world.wake_pollers()
            else:
                self.world.note_progress()
            for watcher in data.watchers.pop(key, ()):
                watcher(self.rank.index)
        return value

    def _on_dead_connection(self) -> ErrorReply | None:
        server, call = self.handle.server, self.call
        was_broken, self.handle.is_broken = self.handle.is_broken, True
        if server.is_gone and call.verb in (*_ONE_WAY, "add"):
            # Nobody can read the key any more, but the diagnosis learns that it was only late.
            self._apply(call.verb, call.keys, *call.values)
        if call.verb in _ONE_WAY and not was_broken:
            return None
        error = stores.BROKEN_PIPE if was_broken else stores.SERVER_GONE
        if server.is_gone:
            self.world.fail(self._new_wait(), error.message, closed_by=server.host_rank)
        return error

    def _barrier(self) -> Steps[ErrorReply | None]:
        data, key, (size,) = self.handle.server.data, self.call.keys[0], self.call.values
        if data.kind is StoreKind.TCP:
            self._apply("add", [key], 1)
            return self._wait_for_keys([key], lambda _: int(data.values.get(key, 0)) >= size)
        last = f"{key}/last_member"
        if self._apply("add", [f"{key}/num_members"], 1) == size:
            self._apply("set", [last], b"1")
        return self._wait_for_keys([last], data.has)

    def _wait_for_keys(
        self, keys: Sequence[str], is_ready: Callable[[str], bool]
    ) -> Steps[ErrorReply | None]:
        world, rank, server, call = self.world, self.rank, self.handle.server, self.call
        data, began = server.data, world.now
        timeout = stores.real_timeout(data.kind, call.timeout)
        # The keys are checked again after waking, since another rank may have emptied a queue.
        while missing := tuple(dict.fromkeys(key for key in keys if not is_ready(key))):
            subject = KeyWait(data.id, missing)
            wait = RankWait(rank.index, subject, call.site, began)
            for key in missing:
                self._watch(key, subject, is_ready)
            server.key_waiters.append(rank)
            world.wake_pollers()
            left = None if timeout is None else max(began + timeout - world.now, 0)
            in_time = yield from world.block(rank, wait, left)
            server.key_waiters.remove(rank)
            if in_time and not server.is_gone:
                continue
            subject.present = tuple(itertools.islice(data.values, KEYS_SHOWN))
            if server.is_gone:
                world.fail(wait, stores.SERVER_GONE.message, closed_by=server.host_rank)
                return stores.SERVER_GONE
            return self._time_out(wait, subject.keys if data.kind is StoreKind.FILE else call.keys)
        return None

    def _watch(self, key: str, subject: KeyWait, is_ready: Callable[[str], bool]) -> None:
        """Watching goes on after a timeout, to tell a late key from one that never comes."""

        def on_write(writer: int) -> None:
            if not is_ready(key):
                self._watch(key, subject, is_ready)
            elif subject.keys != (key,):
                subject.keys = tuple(other for other in subject.keys if other != key)
            else:
                subject.set_by, subject.set_at = writer, self.world.now
                if self.rank.wait is not None and self.rank.wait.subject is subject:
                    self.world.wake(self.rank)

        self.handle.server.data.watchers[key].append(on_write)

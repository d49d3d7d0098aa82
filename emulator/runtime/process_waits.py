"""Pipes, queues and locks between a parent and its ranks, waited for in virtual time.

The objects are the real ones. A process that finds one not ready hands on its turn, and looks
again when another has stirred.
"""

from __future__ import annotations

import functools
import inspect
import multiprocessing.connection
import multiprocessing.queues
import multiprocessing.synchronize
import select
import sys
import threading
import types
from collections.abc import Callable, Iterable
from time import monotonic, sleep
from typing import Any, TypeVar

from emulator.comm.protocol import AwaitSiblings, SiblingsNotified
from emulator.model.source import walk
from emulator.model.units import SECOND, from_seconds
from emulator.runtime.call_sites import capture_site
from emulator.runtime.children.helpers import FEEDER, Helpers, dormant
from emulator.runtime.externals import Externals
from emulator.runtime.patches import Patches
from emulator.runtime.rank import Rank, current, driving

T = TypeVar("T")

# These talk to processes and threads that are no ranks, and so wait in real time.
WITH_OWN_WORKERS = (
    "/concurrent/futures/",
    "/multiprocessing/managers.py",
    "/multiprocessing/pool.py",
    "/multiprocessing/resource_sharer.py",
    "/torch/_inductor/",
    "/torch/utils/data/",
)

_TAKEN_IN = "dryrank_turn"
_MAY_FILL_A_PIPE = 8192  # bytes
# In real seconds: for what a thread of another process may be about to write.
_BRIEF_LOOK = 0.2
_LONGEST_FEEDING = 10.0

_Connection: Any = multiprocessing.connection.Connection
_SemLock: Any = multiprocessing.synchronize.SemLock
_select = multiprocessing.connection.wait
_join = inspect.unwrap(threading.Thread.join)


def is_for_own_workers() -> bool:
    files = {frame.file for frame in walk(sys._getframe(1))}
    return any(fragment in file for file in files for fragment in WITH_OWN_WORKERS)


def member() -> Rank | None:
    """The rank or parent, if the call in hand is between it and its family."""
    rank = driving()
    return rank if rank and rank.job.spawning and not is_for_own_workers() else None


def listener() -> Rank | None:
    """Likewise, and no helper of its own could be what it waits for."""
    rank = member()
    return rank if rank and not rank.part(Helpers).any_at_work() else None


class Waits:
    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self.sentinels: set[int] = set()
        self.earlier_threads: list[threading.Thread] = []  # a test's, from before its run began
        self.has_stirred = False
        self.has_asked = False  # it has written to a pipe, which a thread may answer
        self.bytes_read = 0  # since it last found a pipe empty for good

    def until(
        self, look: Callable[[float], T], timeout: float | None, is_for_an_exit: bool = False
    ) -> T:
        """`look` waits for as many real seconds as it is given, and is true on success."""
        rank = self._rank
        since = rank.now
        until = None if timeout is None else since + from_seconds(max(timeout, 0))
        patience, request = 0.0, None
        while not (found := look(patience)):
            patience = 0
            if self.bytes_read >= _MAY_FILL_A_PIPE and not is_for_an_exit:
                self.bytes_read, patience = 0, _BRIEF_LOOK  # a feeder may have more
            elif until is None or rank.now < until:
                if rank.deliver():
                    continue
                if request is None:
                    repeats, site = rank.count_a_sleep(), capture_site()
                    request = AwaitSiblings(since, until, site, is_for_an_exit, 1, repeats, False)
                patience = rank.ask(request._replace(has_helpers=self._has_helpers()))
                request = request._replace(polls=0)
            elif self.has_asked and timeout and not is_for_an_exit:
                self.has_asked, patience = False, _BRIEF_LOOK
            else:
                break
        return found

    def _has_helpers(self) -> bool:
        is_alive = threading.Thread.is_alive
        return self._rank.part(Helpers).any_alive() or any(map(is_alive, self.earlier_threads))

    def glance(self) -> None:
        self._rank.has_looked = True
        self._rank.part(Externals).look_in_vain()

    def stir(self) -> None:
        self.has_stirred = True
        self._rank.tell(SiblingsNotified())


def _stir() -> None:
    if rank := member():
        rank.part(Waits).stir()
        return
    owner, is_a_helper = current(), driving() is None and threading.current_thread().name != FEEDER
    if owner and owner.job.spawning and is_a_helper and not owner.is_in_a_fork:
        owner.line.tell(SiblingsNotified())


def _wait(real: Callable[..., list[Any]], objects: Iterable[Any], timeout: Any = None) -> list[Any]:
    objects = list(objects)
    if (rank := member()) is None:
        with dormant(timeout is None):
            return real(objects, timeout)
    waits = rank.part(Waits)
    exits = [isinstance(it, int) and it in waits.sentinels for it in objects]
    if not (any(exits) or listener()):
        return real(objects, timeout)
    ready = waits.until(functools.partial(real, objects), timeout, all(exits))
    if not ready:
        waits.glance()
    return ready


def _receive(real: Callable[..., Any], connection: Any, *args: Any) -> Any:
    if (rank := listener()) is None:
        return real(connection, *args)
    waits = rank.part(Waits)
    waits.until(functools.partial(_select, [connection]), None)
    data = real(connection, *args)
    rank.activity += 1
    waits.bytes_read += data.tell() if data else 0
    waits.stir()  # there is room in the pipe
    return data


def _send(real: Callable[..., None], connection: Any, data: Any) -> None:
    _stir()  # first, since a long message blocks until it is read
    if rank := member():
        rank.part(Waits).has_asked = connection.readable
    real(connection, data)


def _close(real: Callable[[Any], None], connection: Any) -> None:
    real(connection)
    _stir()


def _put(real: Callable[..., None], queue: Any, /, *args: Any, **kwargs: Any) -> None:
    """The queue's thread writes it in real time, which must come before the next turn."""
    real(queue, *args, **kwargs)
    until = monotonic() + _LONGEST_FEEDING * bool(member())
    while monotonic() < until and (queue._buffer or not queue._notempty._waiters):
        if not (queue._thread.is_alive() and select.select([], [queue._writer], [], 0)[1]):
            break
        sleep(0.0002)
    _stir()


def _join_a_thread(real: Callable[..., None], thread: Any, timeout: float | None = None) -> None:
    """A process that exits waits until its queues have been read."""
    if thread.name == FEEDER and (rank := member()):
        rank.part(Waits).until(functools.partial(_has_ended, thread), timeout)
    else:
        real(thread, timeout)


def _has_ended(thread: threading.Thread, patience: float) -> bool:
    _join(thread, max(patience, _BRIEF_LOOK))
    return not thread.is_alive()


def _acquire(lock: Any, block: bool = True, timeout: float | None = None) -> bool:
    real: Callable[..., bool] = lock._semlock.acquire
    if _take_at_once(lock):
        return True
    if not (block and (rank := listener())):
        return real(block, timeout)
    return rank.part(Waits).until(lambda seconds: real(seconds > 0, seconds), timeout)


def _take_at_once(lock: Any) -> bool:
    is_taken: bool = lock._semlock.acquire(False)
    if is_taken and (rank := driving()):
        vars(lock).setdefault(_TAKEN_IN, rank.turns)
    return is_taken


def _release(lock: Any, *error: object) -> None:
    lock._semlock.release()
    is_innermost = lock._semlock.maxvalue == 1 and not lock._semlock._is_mine()
    taken_in = vars(lock).pop(_TAKEN_IN, None) if is_innermost else None
    # Nobody can have begun to wait for a lock that was taken in this very turn.
    if not ((rank := driving()) and rank.turns == taken_in):
        _stir()
    if is_innermost and (rank := member()):
        rank.part(Waits).glance()


def _method_of_each(name: str, function: Callable[..., Any]) -> property:
    """A lock keeps these among its own attributes, where only a property outranks them."""

    def keep(lock: object, value: object) -> None:
        vars(lock)[name] = value

    return property(lambda lock: functools.partial(function, lock), keep)


def _monotonic() -> float:
    rank = listener()
    return monotonic() if rank is None else rank.now / SECOND


def install(patches: Patches) -> None:
    patches.wrap(multiprocessing.connection, "wait", _wait)
    patches.wrap(_Connection, "_recv_bytes", _receive)
    patches.wrap(_Connection, "_send_bytes", _send)
    patches.wrap(_Connection, "close", _close)
    for kind in (multiprocessing.queues.Queue, multiprocessing.queues.JoinableQueue):
        patches.wrap(kind, "put", _put)
    patches.wrap(threading.Thread, "join", _join_a_thread)
    patches.set(_SemLock, "acquire", _method_of_each("acquire", _acquire))
    patches.set(_SemLock, "release", _method_of_each("release", _release))
    patches.set(_SemLock, "__exit__", _release)
    patches.wrap(_SemLock, "__enter__", _enter)
    for module in (multiprocessing.queues, multiprocessing.synchronize):
        patches.set(module, "time", types.SimpleNamespace(monotonic=_monotonic))


def _enter(real: Callable[[Any], bool], lock: Any) -> bool:
    return _take_at_once(lock) or (_acquire(lock) if listener() else real(lock))

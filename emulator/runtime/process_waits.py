"""Virtual-time waits on the pipes, queues and locks between a parent and its spawned ranks.

The objects are the real ones. A process that would block on one yields its turn, and tries again
after another process has written, read, closed or released something.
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
from emulator.runtime.children.helpers import FEEDER, Helpers
from emulator.runtime.current_rank import current, driving
from emulator.runtime.externals import ExternalWaits
from emulator.runtime.patches import Patches, overriding_method
from emulator.runtime.rank import Rank

T = TypeVar("T")

# These libraries wait for workers that are not ranks, and so wait in real time.
_WORKER_LIBRARIES = (
    "/concurrent/futures/",
    "/multiprocessing/managers.py",
    "/multiprocessing/pool.py",
    "/multiprocessing/resource_sharer.py",
    "/torch/_inductor/",
    "/torch/utils/data/",
)

_ACQUIRED_IN_TURN = "dryrank_turn"
_MAY_FILL_A_PIPE = 8192  # bytes
# In real seconds. The brief wait is for what another process's thread is about to write.
_BRIEF_WAIT = 0.2
_FEEDER_TIMEOUT = 10.0

_Connection: Any = multiprocessing.connection.Connection
_SemLock: Any = multiprocessing.synchronize.SemLock
_select = multiprocessing.connection.wait
_join = inspect.unwrap(threading.Thread.join)


def is_from_worker_library() -> bool:
    files = {frame.file for frame in walk(sys._getframe(1))}
    return any(fragment in file for file in files for fragment in _WORKER_LIBRARIES)


def _spawning_rank() -> Rank | None:
    """Returns the running rank or parent, if the current call may concern the other processes."""
    rank = driving()
    return rank if rank and rank.job.spawning and not is_from_worker_library() else None


def rank_awaiting_peers() -> Rank | None:
    """Like `_spawning_rank`, but None if the rank may be waiting for a helper of its own."""
    rank = _spawning_rank()
    return rank if rank and not rank.part(Helpers).any_alive() else None


class ProcessWaits:
    """The state of one process's waits for the others."""

    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self.sentinels: set[int] = set()
        self.earlier_threads: list[threading.Thread] = []  # started by a test before its run
        self.has_notified = False
        self.may_get_reply = False  # it has written to a duplex pipe, which a thread may answer
        self.bytes_read = 0  # since the last wait for a queue's feeder thread

    def until(
        self, attempt: Callable[[float], T], timeout: float | None, is_for_an_exit: bool = False
    ) -> T:
        """Repeats `attempt` until its result is true, or `timeout` virtual seconds have passed.

        `attempt` takes the number of real seconds for which it may block.
        """
        rank = self._rank
        since = rank.now
        until = None if timeout is None else since + from_seconds(max(timeout, 0))
        real_timeout, request = 0.0, None
        while not (found := attempt(real_timeout)):
            real_timeout = 0
            if self.bytes_read >= _MAY_FILL_A_PIPE and not is_for_an_exit:
                # a feeder thread may have more to write
                self.bytes_read, real_timeout = 0, _BRIEF_WAIT
            elif until is None or rank.now < until:
                if rank.deliver():
                    continue
                if request is None:
                    repeats, site = rank.count_a_sleep(), capture_site()
                    request = AwaitSiblings(since, until, site, is_for_an_exit, 1, repeats, False)
                real_timeout = rank.ask(request._replace(has_helpers=self._has_helpers()))
                request = request._replace(polls=0)
            elif self.may_get_reply and timeout and not is_for_an_exit:
                self.may_get_reply, real_timeout = False, _BRIEF_WAIT
            else:
                break
        return found

    def _has_helpers(self) -> bool:
        is_alive = threading.Thread.is_alive
        return self._rank.part(Helpers).any_alive() or any(map(is_alive, self.earlier_threads))

    def charge_poll(self) -> None:
        """Counts a poll that found nothing, so that a loop of them lets virtual time pass."""
        self._rank.thread.checks_siblings = True
        self._rank.thread.part(ExternalWaits).charge_failed_poll()

    def notify_peers(self) -> None:
        self.has_notified = True
        self._rank.tell(SiblingsNotified())


def _notify_peers() -> None:
    if rank := _spawning_rank():
        rank.part(ProcessWaits).notify_peers()
        return
    owner, is_a_helper = current(), driving() is None and threading.current_thread().name != FEEDER
    if owner and owner.job.spawning and is_a_helper and not owner.is_in_a_fork:
        owner.line.tell(SiblingsNotified())


def _wait(real: Callable[..., list[Any]], objects: Iterable[Any], timeout: Any = None) -> list[Any]:
    objects = list(objects)
    if (rank := _spawning_rank()) is None:
        return real(objects, timeout)
    waits = rank.part(ProcessWaits)
    exits = [isinstance(waitable, int) and waitable in waits.sentinels for waitable in objects]
    if not (any(exits) or rank_awaiting_peers()):
        return real(objects, timeout)
    ready = waits.until(functools.partial(real, objects), timeout, all(exits))
    if not ready:
        waits.charge_poll()
    return ready


def _receive(real: Callable[..., Any], connection: Any, *args: Any) -> Any:
    if (rank := rank_awaiting_peers()) is None:
        return real(connection, *args)
    waits = rank.part(ProcessWaits)
    waits.until(functools.partial(_select, [connection]), None)
    data = real(connection, *args)
    rank.activity += 1
    waits.bytes_read += data.tell() if data else 0
    waits.notify_peers()  # there is room in the pipe
    return data


def _send(real: Callable[..., None], connection: Any, data: Any) -> None:
    _notify_peers()  # first, since a long message blocks until it is read
    if rank := _spawning_rank():
        rank.part(ProcessWaits).may_get_reply = connection.readable
    real(connection, data)


def _close(real: Callable[[Any], None], connection: Any) -> None:
    real(connection)
    _notify_peers()


def await_feeder(queue: Any) -> None:
    """Waits for the queue's feeder thread, which must write the item before the next turn."""
    until = monotonic() + _FEEDER_TIMEOUT
    while monotonic() < until and (queue._buffer or not queue._notempty._waiters):
        if not (queue._thread.is_alive() and select.select([], [queue._writer], [], 0)[1]):
            break
        sleep(0.0002)


def _put(real: Callable[..., None], queue: Any, /, *args: Any, **kwargs: Any) -> None:
    real(queue, *args, **kwargs)
    if _spawning_rank():
        await_feeder(queue)
    _notify_peers()


def _join_a_thread(real: Callable[..., None], thread: Any, timeout: float | None = None) -> None:
    """An exiting process joins its feeder threads, which end once its queues have been read."""
    if thread.name == FEEDER and (rank := _spawning_rank()):
        rank.part(ProcessWaits).until(functools.partial(_has_ended, thread), timeout)
    else:
        real(thread, timeout)


def _has_ended(thread: threading.Thread, real_timeout: float) -> bool:
    _join(thread, max(real_timeout, _BRIEF_WAIT))
    return not thread.is_alive()


def _acquire(lock: Any, block: bool = True, timeout: float | None = None) -> bool:
    real: Callable[..., bool] = lock._semlock.acquire
    if _try_acquire(lock):
        return True
    if not (block and (rank := rank_awaiting_peers())):
        return real(block, timeout)
    return rank.part(ProcessWaits).until(lambda seconds: real(seconds > 0, seconds), timeout)


def _enter(real: Callable[[Any], bool], lock: Any) -> bool:
    return _try_acquire(lock) or (_acquire(lock) if rank_awaiting_peers() else real(lock))


def _try_acquire(lock: Any) -> bool:
    is_acquired: bool = lock._semlock.acquire(False)
    if is_acquired and (rank := driving()):
        vars(lock).setdefault(_ACQUIRED_IN_TURN, rank.turns)
    return is_acquired


def _release(lock: Any, *error: object) -> None:
    lock._semlock.release()
    is_fully_released = lock._semlock.maxvalue == 1 and not lock._semlock._is_mine()
    acquired_in_turn = vars(lock).pop(_ACQUIRED_IN_TURN, None) if is_fully_released else None
    # No process can be waiting for a lock that was acquired in this same turn.
    if not ((rank := driving()) and rank.turns == acquired_in_turn):
        _notify_peers()
    if is_fully_released and (rank := _spawning_rank()):
        rank.part(ProcessWaits).charge_poll()


def _monotonic() -> float:
    rank = rank_awaiting_peers()
    return monotonic() if rank is None else rank.now / SECOND


def install(patches: Patches) -> None:
    patches.wrap(multiprocessing.connection, "wait", _wait)
    patches.wrap(_Connection, "_recv_bytes", _receive)
    patches.wrap(_Connection, "_send_bytes", _send)
    patches.wrap(_Connection, "close", _close)
    for kind in (multiprocessing.queues.Queue, multiprocessing.queues.JoinableQueue):
        patches.wrap(kind, "put", _put)
    patches.wrap(threading.Thread, "join", _join_a_thread)
    patches.set(_SemLock, "acquire", overriding_method("acquire", _acquire))
    patches.set(_SemLock, "release", overriding_method("release", _release))
    patches.set(_SemLock, "__exit__", _release)
    patches.wrap(_SemLock, "__enter__", _enter)
    for module in (multiprocessing.queues, multiprocessing.synchronize):
        patches.set(module, "time", types.SimpleNamespace(monotonic=_monotonic))

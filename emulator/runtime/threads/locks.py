"""Locks and `SimpleQueue`, on which all the other waits of `threading` and `queue` are built.

Their classes are patched, and not the functions that make them, so that a lock from before the run,
such as a module's own, waits in virtual time too.
"""

from __future__ import annotations

import functools
import queue
import sys
import threading
from collections import Counter
from collections.abc import Callable
from types import FrameType
from typing import Any

from emulator.comm.protocol import Releaser
from emulator.model.source import Origin, origin
from emulator.model.units import MICROSECOND
from emulator.runtime import early_threads
from emulator.runtime.blocking_calls import block_outside
from emulator.runtime.current_rank import driving
from emulator.runtime.patches import Patches, overriding_method
from emulator.runtime.rank import Rank
from emulator.runtime.rank_base import name_of, this_thread
from emulator.runtime.rank_thread import RankThread
from emulator.runtime.thread_order import Ordering
from emulator.runtime.thread_tasks import waiters, wake
from emulator.runtime.threads.waits import Awaited, let_others_run, note_a_poll, public_call, wait

_LOCK: Any = type(threading.Lock())
_RLOCK: Any = type(threading.RLock())
_get: Any = queue.SimpleQueue.get
_put: Any = queue.SimpleQueue.put
_YIELDS_AT_A_LINE = 3
_BRIEF_HOLD = 0.2  # real seconds

# By the lock's id: the task that acquired it last, or None for a thread that is no task.
_holders: dict[int, RankThread | None] = {}


def _acquiring(real: Callable[..., bool]) -> Callable[..., bool]:
    def acquire(lock: Any, blocking: bool = True, timeout: float = -1) -> bool:
        if timeout != -1 and not (blocking and 0 <= timeout <= threading.TIMEOUT_MAX):
            return real(lock, blocking, timeout)  # raises the usual error
        thread = this_thread.task
        if thread is not None and (thread.rank.threads or thread.woken_key):
            _before_acquiring(lock, sys._getframe(1))
        if not (real(lock, False) or _contend(real, lock, timeout if blocking else 0)):
            return False
        thread = _holders[id(lock)] = this_thread.task  # an early thread may have become one
        if thread and thread.rank.has_had_threads and not _is_emulators_own(sys._getframe(1)):
            thread.part(Ordering).acquire(lock)
        return True

    return acquire


def _is_emulators_own(caller: FrameType) -> bool:
    """The locks of the connection to the engine stay real, and order nothing in the program."""
    code = caller.f_code
    return origin(code.co_filename) is Origin.DRYRANK and code is not _acquire_restore.__code__


class _Yields(Counter[tuple[Any, int]]):
    def __init__(self, rank: Rank) -> None:
        super().__init__()


def _before_acquiring(lock: Any, caller: Any) -> None:
    source = origin(caller.f_code.co_filename)
    has_woken = this_thread.task.woken_key == id(lock)
    if source is Origin.DRYRANK or not (has_woken or source is Origin.USER):
        return
    if (rank := driving()) is None or rank.thread.is_outside:
        return
    if has_woken:
        rank.thread.woken_key = None
        rank.sleep(MICROSECOND)  # or a loop that takes the lock again would keep it for ever
        return
    # Another thread may come in between, which is how two locks are taken in opposite orders. Only
    # the first few times are tried, since each costs a turn.
    yields, line = rank.thread.part(_Yields), (caller.f_code, caller.f_lasti)
    if yields[line] < _YIELDS_AT_A_LINE:
        yields[line] += 1
        let_others_run(rank, goes_first=True)


def _contend(real: Callable[..., bool], lock: Any, timeout: float) -> bool:
    def attempt(seconds: float | None) -> bool:
        return real(lock, False) if seconds == 0 else real(lock, True, seconds or -1)

    caller, limit = sys._getframe(2), None if timeout == -1 else timeout
    source = origin(caller.f_code.co_filename)
    if limit == 0:
        if source is Origin.USER:
            note_a_poll(has_succeeded=False)
        return False
    if _is_emulators_own(caller):
        return attempt(limit)
    if early := early_threads.around_this_thread():
        if (has_succeeded := early.wait(attempt, limit)) or this_thread.task is None:
            return has_succeeded
        if caller.f_code is threading.Condition.wait.__code__:  # which has taken this lock itself
            _holders[id(lock)] = this_thread.task
    if (rank := driving()) is None or rank.thread.is_outside:
        return attempt(limit)
    if (holder := _holders.get(id(lock))) is None:
        if limit is None and attempt(_BRIEF_HOLD):  # so the schedule does not depend on a relay
            return True
        return block_outside(rank, lambda: attempt(limit), limit, Releaser.UNKNOWN)
    owner, text = public_call(caller) or (lock, "for a lock")
    if holder is rank.thread:  # it waits for a signal, as a condition does, and not for a holder
        return wait(
            Awaited(id(lock), text, getattr(owner, "dryrank_runner", None), owner), attempt, limit
        )
    return wait(
        Awaited(id(lock), f"for a lock that {_whose(holder, rank)} holds", holder), attempt, limit
    )


def _whose(holder: RankThread, rank: Rank) -> str:
    if holder.rank is not rank:
        return f"rank {holder.rank.index}"
    return "the main thread" if holder.thread is None else f"the thread {name_of(holder.thread)!r}"


def _releasing(real: Callable[[Any], None]) -> Callable[..., None]:
    def release(lock: Any, *error: object) -> None:
        _before_releasing(lock)
        real(lock)
        if id(lock) in waiters and not (type(lock) is _RLOCK and lock._is_owned()):
            wake(id(lock))

    return release


def _before_releasing(primitive: object) -> None:
    if (thread := this_thread.task) is not None and thread.rank.has_had_threads:
        thread.part(Ordering).release(primitive)


def _release_save(condition: Any) -> object:
    lock = condition._lock
    if type(lock) is not _RLOCK:
        return _own_method(condition, "_release_save")()
    _before_releasing(lock)
    state = lock._release_save()
    wake(id(lock))
    return state


def _acquire_restore(condition: Any, state: Any) -> None:
    """An RLock would do this in C, where no other task could get a turn."""
    lock = condition._lock
    if type(lock) is not _RLOCK:
        _own_method(condition, "_acquire_restore")(state)
        return
    for _ in range(state[0]):
        lock.acquire()


_CONDITION = dict(vars(threading.Condition))


def _own_method(condition: Any, name: str) -> Any:
    return vars(condition).get(name) or functools.partial(_CONDITION[name], condition)


def _get_item(items: Any, block: bool = True, timeout: float | None = None) -> Any:
    caller = sys._getframe(1)
    found: list[Any] = []

    def attempt(seconds: float | None) -> bool:
        try:
            found.append(_get(items, seconds != 0, seconds or None))
        except queue.Empty:
            return False
        return True

    may_wait = block and (timeout is None or timeout > 0)
    if _is_emulators_own(caller):
        return _get(items, block, timeout)
    if may_wait and (early := early_threads.around_this_thread()):
        if early.wait(attempt, timeout):
            return found[0]
        if this_thread.task is None:
            raise queue.Empty
    if (thread := this_thread.task) is None or thread.is_parked:
        return _get(items, block, timeout)
    is_idle = caller.f_globals.get("__name__") in (
        "concurrent.futures.thread",
        "multiprocessing.pool",
    )
    if not may_wait:
        found.append(_get(items, block, timeout))
    elif not attempt(0):
        if is_idle:
            this_thread.origin = ()
        awaited = Awaited(id(items), "in SimpleQueue.get()", None, items, is_idle)
        if not wait(awaited, attempt, timeout):
            raise queue.Empty
    thread.is_idle = False
    thread.part(Ordering).acquire(items)
    return found[0]


def _put_item(items: Any, item: Any, block: bool = True, timeout: float | None = None) -> None:
    _before_releasing(items)
    _put(items, item)
    if id(items) in waiters:
        wake(id(items), only_one=True)


_BUILT_INS = [
    *(
        (kind, name, function)
        for kind in (_LOCK, _RLOCK)
        for names, function in (
            (("acquire", "__enter__"), _acquiring(kind.acquire)),
            (("release", "__exit__"), _releasing(kind.release)),
        )
        for name in names
    ),
    (queue.SimpleQueue, "get", _get_item),
    (queue.SimpleQueue, "get_nowait", functools.partialmethod(_get_item, False)),
    (queue.SimpleQueue, "put", _put_item),
    (queue.SimpleQueue, "put_nowait", _put_item),
]


def _method_of_its_lock(name: str) -> property:
    """A condition from before the run has kept its lock's original methods."""

    def store(condition: object, value: object) -> None:
        vars(condition)[name] = value

    return property(lambda condition: getattr(condition._lock, name), store)


def install(patches: Patches) -> None:
    patches.callback(_holders.clear)
    for kind, name, function in _BUILT_INS:
        patches.set_on_built_in(kind, name, function)
    for name in ("acquire", "release"):
        patches.set(threading.Condition, name, _method_of_its_lock(name))
    for name, method in (("_release_save", _release_save), ("_acquire_restore", _acquire_restore)):
        patches.set(threading.Condition, name, overriding_method(name, method))

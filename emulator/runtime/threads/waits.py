"""The one way in which a thread waits for another: try, park until woken, and try again.

The locks and queues are the real ones. Only one task runs at a time, so a failed attempt stays
failed until another task has had a turn.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Hashable, Iterator
from types import FrameType
from typing import NamedTuple

from emulator.comm.host import RankEnded
from emulator.comm.protocol import AwaitThread, Releaser, Yield
from emulator.model.trace.waits import ThreadWait
from emulator.model.units import MICROSECOND, from_seconds
from emulator.runtime.blocking_calls import block_outside
from emulator.runtime.call_sites import capture_site
from emulator.runtime.current_rank import driving
from emulator.runtime.externals import ExternalWaits
from emulator.runtime.rank import Rank
from emulator.runtime.rank_base import release_this_thread, this_thread
from emulator.runtime.rank_thread import RankThread
from emulator.runtime.thread_order import Ordering
from emulator.runtime.thread_tasks import waiters, wake
from emulator.runtime.threads import relays

# Takes the real seconds for which it may block, or None for no limit. Returns whether it succeeded.
Attempt = Callable[[float | None], bool]

_PRIMITIVES = ("threading", "queue", "concurrent.futures._base")
_LONGEST_TIMEOUT = 1e9  # seconds; programs pass more than this to mean none

os.register_at_fork(after_in_child=waiters.clear)


class Awaited(NamedTuple):
    key: Hashable  # with which `wake` is called
    text: str  # completes the sentence "it waits ..."
    holder: RankThread | None = None  # the thread that must act, if that is known
    owner: object = None  # the queue, event or the like that the program called
    is_idle: bool = False  # it is a pool's worker, and waits for work
    advice: str | None = None


def public_call(frame: FrameType | None) -> tuple[object, str] | None:
    """Returns the object and the text of the outermost call into `threading` or the like."""
    found = None
    while frame is not None:
        module, name = frame.f_globals.get("__name__", ""), frame.f_code.co_name
        if module in _PRIMITIVES and name != "run" and not name.startswith("_bootstrap"):
            found = frame
        elif not module.startswith("emulator."):
            break
        frame = frame.f_back
    if found is None:
        return None
    owner, name = found.f_locals.get("self"), found.f_code.co_name
    name = "acquire" if name == "__enter__" else name
    return owner, f"in {name}()" if owner is None else f"in {type(owner).__name__}.{name}()"


def wait(awaited: Awaited, attempt: Attempt, timeout: float | None) -> bool:
    """Call this once an attempt has failed. On a thread that is no task it takes real time."""
    if timeout == 0 or (rank := driving()) is None or rank.thread.is_outside:
        return attempt(timeout)
    thread = rank.thread
    releaser = Releaser.TASK if awaited.holder else relays.releaser_of(awaited.owner, rank)
    if releaser is Releaser.UNKNOWN and awaited.is_idle:
        releaser = Releaser.TASK
    if releaser is Releaser.OWN_HELPER and _waits_only_for_helpers(rank, awaited):
        # It keeps the turn, so the order of the ranks does not depend on their helpers' speed.
        return block_outside(rank, lambda: attempt(timeout), timeout)
    holder = awaited.holder.number if awaited.holder and awaited.holder.rank is rank else None
    request = AwaitThread(
        capture_site(), ThreadWait(awaited.text, holder, advice=awaited.advice), releaser
    )
    until = None
    if timeout is not None and timeout < _LONGEST_TIMEOUT:
        until = rank.now + max(from_seconds(timeout), MICROSECOND)
    try:
        thread.was_woken = _park_until(rank, awaited, attempt, request, until)
    except RankEnded:
        if not awaited.is_idle:
            raise
        release_this_thread()  # the pool may be the caller's
    else:
        if thread.was_woken or this_thread.task:
            return thread.was_woken
    return attempt(timeout)  # the run is over, and the thread goes on in real time


def _waits_only_for_helpers(rank: Rank, awaited: Awaited) -> bool:
    if rank.thread is not rank.main:
        return False
    return relays.is_fed_by_a_relay(awaited.owner) or not (rank.threads or rank.in_flight)


def _park_until(
    rank: Rank, awaited: Awaited, attempt: Attempt, request: AwaitThread, until: int | None
) -> bool:
    thread = rank.thread
    externals = thread.part(ExternalWaits)
    if thread.was_woken:
        externals.charge_failed_poll()  # or threads that only wake each other would stop the clock
    while this_thread.task:
        with waiting_for(awaited.key, thread):
            if attempt(0):
                return True
            if until is not None and rank.now >= until:
                thread.part(Ordering).may_have_polled()
                return False
            if rank.deliver():
                continue
            if awaited.is_idle:
                thread.is_idle = True
                wake(thread)  # the main thread may be waiting to exit
            if until is None:
                rank.ask(request)
            else:
                rank.nap(until, externals.awaited(), request)
    return False


@contextlib.contextmanager
def waiting_for(key: Hashable, thread: RankThread) -> Iterator[None]:
    """Inside this block, `wake(key)` ends the thread's present or next request."""
    blocked = waiters.setdefault(key, [])
    blocked.append(thread)
    thread.is_waiting = True
    try:
        yield
    finally:
        thread.is_waiting = False
        with contextlib.suppress(ValueError):
            blocked.remove(thread)
        if not blocked and waiters.get(key) is blocked:
            del waiters[key]


def note_a_poll(has_succeeded: bool) -> None:
    """The program has asked about another thread without waiting, perhaps in a loop."""
    if (rank := driving()) and rank.has_had_threads and not rank.thread.is_outside:
        if has_succeeded:
            rank.thread.part(Ordering).comes_after_all()
        else:
            rank.thread.part(Ordering).may_have_polled()
            rank.thread.part(ExternalWaits).charge_failed_poll()


def let_others_run(rank: Rank, goes_first: bool) -> None:
    rank.ask(Yield(capture_site(), goes_first))

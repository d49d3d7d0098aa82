"""The timed waits of an emulated helper on its rank's queues, pipes and events.

A monitor's loop is paced by such a wait. In real time, it would miss all that the ranks do while
virtual time races ahead. So the helper polls the real object, and sleeps in virtual time.
"""

from __future__ import annotations

import functools
import multiprocessing.connection
import multiprocessing.queues
import multiprocessing.synchronize
import queue
from collections.abc import Callable
from typing import Any

from emulator.model.units import MILLISECOND, from_seconds
from emulator.runtime.blocking_calls import in_real_time
from emulator.runtime.children.helpers import Helpers
from emulator.runtime.current_rank import driving
from emulator.runtime.externals import ExternalWaits
from emulator.runtime.patches import Patches
from emulator.runtime.process_waits import await_feeder, is_from_worker_library
from emulator.runtime.rank import Rank

_POLLS = 10  # in one timeout, once the sleeps have grown to their full length


def _helper(timeout: float | None) -> Rank | None:
    """Returns the helper, if this is a wait of one that is to take virtual time."""
    if timeout is None or timeout <= 0 or (rank := driving()) is None or not rank.is_a_helper:
        return None
    return None if rank.thread.is_outside or is_from_worker_library() else rank


def _poll(helper: Rank, attempt: Callable[[], object], timeout: float) -> bool:
    length = from_seconds(timeout)
    until, pause = helper.now + length, MILLISECOND
    while True:
        with in_real_time():
            if attempt():
                return True
        if helper.now >= until:
            return False
        helper.thread.part(ExternalWaits).sleep(min(pause, until - helper.now))
        pause = max(min(2 * pause, length // _POLLS), MILLISECOND)


def _wait(real: Callable[..., bool], waitable: Any, /, *args: Any, **kwargs: Any) -> bool:
    timeout: Any = args[0] if args else kwargs.get("timeout")
    if (helper := _helper(timeout)) is None:
        return real(waitable, *args, **kwargs)
    return _poll(helper, functools.partial(real, waitable, 0), timeout)


def _get(real: Callable[..., Any], source: Any, block: bool = True, timeout: Any = None) -> Any:
    if (helper := _helper(timeout if block else None)) is None:
        return real(source, block, timeout)
    items = []

    def attempt() -> bool:
        try:
            items.append(real(source, False))
        except queue.Empty:
            return False
        return True

    if not _poll(helper, attempt, timeout):
        raise queue.Empty
    return items[0]


def _put(real: Callable[..., None], sink: Any, /, *args: Any, **kwargs: Any) -> None:
    real(sink, *args, **kwargs)
    if (rank := driving()) and rank.part(Helpers).children() and not is_from_worker_library():
        await_feeder(sink)


def install(patches: Patches) -> None:
    patches.wrap(multiprocessing.connection.Connection, "poll", _wait)
    patches.wrap(multiprocessing.synchronize.Event, "wait", _wait)
    patches.wrap(multiprocessing.queues.Queue, "get", _get)
    for kind in (multiprocessing.queues.Queue, multiprocessing.queues.JoinableQueue):
        patches.wrap(kind, "put", _put)

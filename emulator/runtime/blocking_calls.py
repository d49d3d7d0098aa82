"""Telling the engine when a rank blocks on a lock, a queue or the like.

The engine would notice an idle rank by itself. Being told lets it pass the turn on sooner, name the
line, and tell a deadlock from a slow download.
"""

from __future__ import annotations

import concurrent.futures
import fcntl
import multiprocessing.connection
import multiprocessing.process
import multiprocessing.queues
import multiprocessing.synchronize
import queue
import selectors
import subprocess
import threading
from collections.abc import Callable
from time import monotonic
from typing import Any

from emulator.comm.protocol import BlockedOutside, Releaser, Unblocked
from emulator.model.units import from_seconds
from emulator.runtime.call_sites import capture_site, is_on_stack
from emulator.runtime.children.helpers import DATA_LOADER, Helpers, blocked_on
from emulator.runtime.clock import RankClock
from emulator.runtime.current_rank import current, driving
from emulator.runtime.patches import Patches, StandIn
from emulator.runtime.pending_futures import PendingFutures
from emulator.runtime.process_waits import rank_awaiting_peers
from emulator.runtime.rank import Rank

_OWN_HELPER = Releaser.OWN_HELPER


def unblock(thread: threading.Thread) -> None:
    """Wakes a thread that is being ended, if it waits on a condition."""
    condition = blocked_on.get(thread.ident)
    if isinstance(condition, threading.Condition) and condition.acquire(timeout=0.1):
        condition.notify_all()
        condition.release()


def _reporting_block(
    timeout_position: int | None = None, releaser: Releaser | None = None
) -> Callable[..., Any]:
    """Returns a wrapper that reports a blocking call, and waits for the rank's turn after it."""

    def around(block: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        thread = threading.get_ident()
        if thread in blocked_on or current() is None:
            return block(*args, **kwargs)
        timeout = kwargs.get("timeout")
        if timeout_position is not None and len(args) > timeout_position:
            timeout = args[timeout_position]
        rank = driving() if timeout != 0 else None
        if rank:
            blocked = BlockedOutside(
                capture_site(), releaser or _likely_releaser(rank), timeout is not None
            )
            rank.line.tell(blocked)
            started = rank.now, monotonic()
        blocked_on[thread] = args[0]
        try:
            if rank and blocked.releaser is not Releaser.OTHER_RANK:
                with rank.processor_time.waiting_for_helpers():
                    return block(*args, **kwargs)
            return block(*args, **kwargs)
        finally:
            del blocked_on[thread]
            if rank:
                has_expired = timeout is not None and 0 < timeout <= monotonic() - started[1]
                _regain_turn(rank, args[0], Unblocked(blocked.site))
                if has_expired and timeout is not None:
                    _let_time_pass(rank, blocked, started[0], from_seconds(timeout))

    return around


def _regain_turn(rank: Rank, condition: Any, request: Unblocked) -> None:
    if not (hasattr(condition, "_release_save") and condition._is_owned()):
        rank.ask(request)
        return
    # The running rank may need this lock, so it is released while this rank waits for its turn.
    state = condition._release_save()
    try:
        rank.ask(request)
    finally:
        condition._acquire_restore(state)


def _let_time_pass(rank: Rank, blocked: BlockedOutside, since: int, timeout: int) -> None:
    """Counts an expired wait as a sleep, for the rank alone if a helper could have ended it."""
    if blocked.releaser is Releaser.OTHER_RANK:
        rank.now = max(rank.now, since + timeout)
    elif not is_on_stack(DATA_LOADER):
        rank.part(RankClock).skew += timeout


def _after_futures(block: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Completes pending futures first: a callback may end this wait, and runs on this thread."""
    rank = driving()
    if rank and threading.get_ident() not in blocked_on:
        futures = rank.part(PendingFutures)
        if futures.oldest() and not is_on_stack(DATA_LOADER):
            futures.finish()
    return block(*args, **kwargs)


def _likely_releaser(rank: Rank) -> Releaser:
    if is_on_stack(DATA_LOADER):
        return Releaser.OWN_HELPER
    has_helpers = rank.part(Helpers).any_alive() and not rank.has_lost_a_helper
    return Releaser.UNKNOWN if has_helpers else Releaser.OTHER_RANK


def _unless_between_spawned(reporting: Callable[..., Any]) -> Callable[..., Any]:
    """A parent and its spawned ranks wait for each other in virtual time, in `process_waits`."""

    def around(block: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(args[0], multiprocessing.process.BaseProcess):
            is_virtual = hasattr(args[0]._popen, "is_a_rank")  # type: ignore[attr-defined]
        else:
            is_virtual = rank_awaiting_peers() is not None
        return block(*args, **kwargs) if is_virtual else reporting(block, *args, **kwargs)

    return around


_report_file_lock = _reporting_block(releaser=Releaser.OTHER_RANK)


def _lock_file(lock: Callable[..., Any], file: object, operation: int, *rest: object) -> Any:
    if operation & (fcntl.LOCK_NB | fcntl.LOCK_UN):
        return lock(file, operation, *rest)
    return _report_file_lock(lock, file, operation, *rest)


ALIASES = [(lock, StandIn(lock, _lock_file)) for lock in (fcntl.flock, fcntl.lockf)]

_BLOCKING_METHODS = [
    # also covers Event, Barrier, Queue and Future
    (threading.Condition, "wait", _reporting_block(1)),
    (threading.Event, "wait", _after_futures),
    (queue.Queue, "get", _after_futures),
    (concurrent.futures.Future, "result", _after_futures),
    (selectors.DefaultSelector, "select", _reporting_block(1, Releaser.UNKNOWN)),  # covers asyncio
    (threading.Thread, "start", _reporting_block(releaser=_OWN_HELPER)),
    (threading.Thread, "join", _reporting_block(1, _OWN_HELPER)),
    (subprocess.Popen, "wait", _reporting_block(1, _OWN_HELPER)),
    (subprocess.Popen, "communicate", _reporting_block(2, _OWN_HELPER)),
    *(
        (owner, name, _unless_between_spawned(reporting))
        for owner, name, reporting in (
            (multiprocessing.process.BaseProcess, "join", _reporting_block(1, _OWN_HELPER)),
            (multiprocessing.queues.Queue, "get", _reporting_block(2)),
            (multiprocessing.queues.SimpleQueue, "get", _reporting_block()),
            (multiprocessing.connection.Connection, "recv", _reporting_block()),
            (multiprocessing.connection.Connection, "poll", _reporting_block(1)),
            (multiprocessing.synchronize.Barrier, "wait", _reporting_block(1)),
            (multiprocessing.synchronize.Event, "wait", _reporting_block(1)),
            (multiprocessing.synchronize.SemLock, "__enter__", _reporting_block()),
        )
    ),
]


def install(patches: Patches) -> None:
    for owner, name, around in _BLOCKING_METHODS:
        patches.wrap(owner, name, around)

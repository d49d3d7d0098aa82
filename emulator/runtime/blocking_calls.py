"""Telling the engine when a thread blocks in real time: on a pipe, a file lock or a process.

The engine would notice an idle thread by itself. Being told lets it pass the turn on sooner, name
the line, and tell a deadlock from a slow download.
"""

from __future__ import annotations

import contextlib
import fcntl
import multiprocessing.connection
import multiprocessing.process
import multiprocessing.queues
import multiprocessing.synchronize
import subprocess
from collections.abc import Callable
from time import monotonic
from typing import Any, TypeVar

from emulator.comm.protocol import BlockedOutside, Releaser, Unblocked, Yield
from emulator.model.units import from_seconds
from emulator.runtime.call_sites import capture_site, is_on_stack
from emulator.runtime.children.helpers import DATA_LOADER, Helpers
from emulator.runtime.clock import RankClock, ThreadClock
from emulator.runtime.current_rank import driving
from emulator.runtime.patches import Patches, StandIn
from emulator.runtime.process_waits import rank_awaiting_peers
from emulator.runtime.rank import Rank
from emulator.runtime.rank_base import this_thread
from emulator.runtime.thread_order import Ordering

T = TypeVar("T")
_OWN_HELPER = Releaser.OWN_HELPER


def in_real_time() -> contextlib.AbstractContextManager[None]:
    """Inside this block, the thread's waits for locks and the like are real ones."""
    return thread.in_real_time() if (thread := this_thread.task) else contextlib.nullcontext()


def block_outside(
    rank: Rank,
    block: Callable[[], T],
    timeout: float | None,
    releaser: Releaser | None = None,
    waited: float = 0,
) -> T:
    """Reports a blocking call, and waits for the thread's turn after it.

    `waited` is how much of the timeout has passed in earlier calls.
    """
    if (thread := rank.thread).is_outside or timeout == 0:
        return block()
    site, clock = capture_site(), rank.part(RankClock)
    if is_on_stack(DATA_LOADER):
        releaser = Releaser.DATA_LOADER
    elif releaser is None:
        has_company = rank.threads or rank.job.is_command or rank.part(Helpers).any_alive()
        releaser = Releaser.UNKNOWN if has_company else Releaser.TASK
    if releaser is not Releaser.DATA_LOADER:
        rank.wait_for_releases()
    if rank.threads and releaser is not Releaser.DATA_LOADER and not thread.polls_outside:
        rank.ask(Yield(site, goes_first=False))  # it may be about to wait for one of them
    children = () if releaser is Releaser.DATA_LOADER else rank.part(Helpers).pids
    rank.line.tell(BlockedOutside(site, releaser, timeout is not None, children))
    since, skew, began = rank.now, clock.skew, monotonic()
    is_for_helpers = releaser is not Releaser.TASK
    try:
        with in_real_time(), rank.processor_time.waiting_for_helpers(is_for_helpers):
            return block()
    finally:
        has_expired = timeout is not None and 0 < timeout <= waited + monotonic() - began
        thread.polls_outside = has_expired
        if rank.thread is thread:
            rank.flush()
        rank.take_turn(thread, Unblocked(site, has_expired))
        thread.part(Ordering).may_have_polled()
        if has_expired and timeout is not None:
            # The wait counts as a sleep, but for this rank alone if a helper could have ended it.
            until = since + from_seconds(timeout)
            if releaser is Releaser.DATA_LOADER:
                thread.part(ThreadClock).unseen_skew += until - since
            elif is_for_helpers:
                clock.skew = max(clock.skew, skew + until - rank.now)
            else:
                rank.now = max(rank.now, until)


def _reporting_block(
    timeout_position: int | None = None, releaser: Releaser | None = None
) -> Callable[..., Any]:
    def around(block: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if (rank := driving()) is None:
            return block(*args, **kwargs)
        timeout = kwargs.get("timeout")
        if timeout_position is not None and len(args) > timeout_position:
            timeout = args[timeout_position]
        return block_outside(rank, lambda: block(*args, **kwargs), timeout, releaser)

    return around


def _unless_between_spawned(reporting: Callable[..., Any]) -> Callable[..., Any]:
    """A parent and its spawned ranks wait for each other in virtual time, in `process_waits`."""

    def around(block: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(args[0], multiprocessing.process.BaseProcess):
            is_virtual = hasattr(args[0]._popen, "is_a_rank")  # type: ignore[attr-defined]
        else:
            is_virtual = rank_awaiting_peers() is not None
        return block(*args, **kwargs) if is_virtual else reporting(block, *args, **kwargs)

    return around


_report_file_lock = _reporting_block(releaser=Releaser.TASK)


def _lock_file(lock: Callable[..., Any], file: object, operation: int, *rest: object) -> Any:
    if operation & (fcntl.LOCK_NB | fcntl.LOCK_UN):
        return lock(file, operation, *rest)
    return _report_file_lock(lock, file, operation, *rest)


ALIASES = [(lock, StandIn(lock, _lock_file)) for lock in (fcntl.flock, fcntl.lockf)]

_BLOCKING_METHODS = [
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

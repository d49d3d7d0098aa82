"""Finding the emulated rank that the running code belongs to."""

from __future__ import annotations

from collections.abc import Callable

from emulator.comm.protocol import Unblocked, Yield
from emulator.errors import UnsupportedError
from emulator.runtime.call_sites import capture_site
from emulator.runtime.rank import Rank
from emulator.runtime.rank_base import any_rank, this_thread
from emulator.runtime.thread_tasks import Threads
from emulator.startup.sitecustomize import report

summoner: Callable[[], Rank | None] | None = None  # set while a call may begin a run


def current() -> Rank | None:
    """Returns the emulated rank of this thread, or of the thread that started it."""
    rank = this_thread.rank or any_rank()
    return rank if isinstance(rank, Rank) else None


def driving() -> Rank | None:
    """Returns the rank of which this thread is a task, once the thread has the turn.

    A rank's forks, and the threads that only relay data to other processes, live in real time.
    """
    thread = this_thread.task
    if thread is None or thread.is_parked:
        return None
    rank: Rank = thread.rank
    if rank.thread is not thread:  # another has run while this one was blocked outside the engine
        rank.take_turn(thread, Unblocked(capture_site()))
        return rank if this_thread.task else None
    return rank


def on_main_thread() -> Rank | None:
    """Like `driving`, for what only a process's main thread can do."""
    return None if this_thread.name else driving()


def nearest() -> Rank | None:
    """Like `current`, but a thread that belongs to no rank gets the last that began to run."""
    return current() or (Rank.latest() if Rank.latest else None)


def call_outside_rank(function: Callable[[], None]) -> None:
    """Calls the function as if this thread belonged to no rank, so that no seam intercepts it."""
    rank, this_thread.rank = this_thread.rank, None
    try:
        function()
    finally:
        this_thread.rank = rank


def disown_this_thread() -> None:
    this_thread.rank = this_thread.task = None


def summon() -> Rank | None:
    """Like `current`, but begins a run if this process stands ready to be the parent of one."""
    return current() or (summoner() if summoner else None)


def is_ready_to_emulate() -> bool:
    return current() is not None or summoner is not None


def own_rank(what: str) -> Rank:
    """Returns the rank that may do `what` on this thread, and refuses it outside any rank."""
    if rank := driving():
        if rank.thread is rank.main:
            rank.background_time = 0
        if rank.thread.woken_key is not None:  # which of the two goes first is up to the schedule
            rank.ask(Yield(capture_site(), goes_first=True))
        return rank
    owner = current()
    if owner is not None and owner.is_in_a_fork:
        owner.refuse(
            f"{what} outside the rank that it belongs to: the workers of a Pool, an executor or a "
            "DataLoader, and whatever a rank starts, are not ranks"
        )
    if owner is not None and this_thread.task is None:
        owner.part(Threads).adopt()
        return owner
    if owner is not None:
        owner.refuse(f"{what} in a signal handler that interrupts a wait")
    what = f"{what} outside the rank that it belongs to"
    if rank := nearest():
        report(rank.origin(), refused=what)
    raise UnsupportedError(f"dryrank cannot emulate {what}")

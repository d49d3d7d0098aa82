"""Finding the emulated rank that the running code belongs to."""

from __future__ import annotations

import threading
from collections.abc import Callable

from emulator.errors import UnsupportedError
from emulator.runtime.rank import Rank
from emulator.runtime.rank_base import any_rank, this_thread
from emulator.startup.sitecustomize import report

summoner: Callable[[], Rank | None] | None = None  # set while a call may begin a run


def current() -> Rank | None:
    """Returns the emulated rank of this thread, or of the thread that started it."""
    rank = this_thread.rank or any_rank()
    return rank if isinstance(rank, Rank) else None


def driving() -> Rank | None:
    """Returns the rank whose main thread this is. Its other threads and forks live in real time."""
    rank = this_thread.rank
    return rank if isinstance(rank, Rank) and not rank.is_in_a_fork else None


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
    this_thread.rank = None


def summon() -> Rank | None:
    """Like `current`, but begins a run if this process stands ready to be the parent of one."""
    return current() or (summoner() if summoner else None)


def is_ready_to_emulate() -> bool:
    return current() is not None or summoner is not None


def own_rank(what: str) -> Rank:
    """Returns the rank whose main thread this is, and refuses `what` anywhere else."""
    if rank := driving():
        return rank
    owner = current()
    if owner is not None and owner.is_in_a_fork:
        owner.refuse(
            f"{what} outside the rank that it belongs to: the workers of a Pool, an executor or a "
            "DataLoader, and whatever a rank starts, are not ranks"
        )
    if owner is not None:
        owner.refuse(f"{what} on a background thread ({threading.current_thread().name})")
    what = f"{what} outside the rank that it belongs to"
    if rank := nearest():
        report(rank.origin(), refused=what)
    raise UnsupportedError(f"dryrank cannot emulate {what}")

"""Keeping threads that hand over quickly on one core.

Only one of them runs at a time, yet Linux wakes each on an idle core, where the caches are cold and
the GIL is still taken. That is a sixth of the time of a small run.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys
from collections.abc import Iterator
from time import monotonic, process_time

_libc = ctypes.CDLL(None)
_held: list[tuple[set[int], set[int]]] = []  # the core, and those that were allowed
_last_look = [0.0, 0.0]  # real time, and the processor's

_LEAST_SHARE = 0.7
_LONGEST_TURN = 0.005  # real seconds, on average


@contextlib.contextmanager
def one_core() -> Iterator[None]:
    """For this thread and those that it starts, until `spread_out`."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            if os.sched_getscheduler(0) == os.SCHED_OTHER and os.path.isdir("/proc/self/task"):
                allowed = os.sched_getaffinity(0)
                _held.append(({_libc.sched_getcpu()}, allowed))
                _last_look[:] = monotonic(), process_time()
                _schedule(0, _held[0][0], os.SCHED_BATCH)  # which lets the waker finish first
    try:
        yield
    finally:
        spread_out()


def reconsider(turns: int) -> None:
    """A run must get away from another that has its core, and long turns gain nothing there."""
    began, used = _last_look
    _last_look[:] = monotonic(), process_time()
    passed = _last_look[0] - began
    if passed > turns * _LONGEST_TURN or _last_look[1] - used < passed * _LEAST_SHARE:
        spread_out()


def spread_out() -> None:
    """Call this before anything that could use, or would inherit, the other cores."""
    if sys.platform == "linux" and _held:
        core, allowed = _held.pop()
        for thread in map(int, os.listdir("/proc/self/task")):
            with contextlib.suppress(OSError):
                is_ours = os.sched_getscheduler(thread) == os.SCHED_BATCH
                if is_ours and os.sched_getaffinity(thread) == core:
                    _schedule(thread, allowed, os.SCHED_OTHER)


def _schedule(thread: int, cores: set[int], policy: int) -> None:
    if sys.platform == "linux":
        os.sched_setscheduler(thread, policy, os.sched_param(0))
        os.sched_setaffinity(thread, cores)


os.register_at_fork(before=spread_out)

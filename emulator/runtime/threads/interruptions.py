"""The two calls of Python's C API with which a watchdog makes another thread run something.

Python acts on them at that thread's next bytecode. A parked thread runs dryrank's bytecode where it
would really be in native code, so they are held back until its blocking call returns.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from typing import Any

from emulator.runtime.current_rank import driving
from emulator.runtime.patches import Patches
from emulator.runtime.rank import Rank

_MOST_PENDING_CALLS = 31  # as in CPython


class _ForeignStandIn:
    """Stands in for a function of ctypes, on which programs set `argtypes` and `restype`."""

    def __init__(self, real: Any, around: Callable[..., int]) -> None:
        vars(self).update(_real=real, _around=around)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._real, name, value)

    def __call__(self, *args: Any) -> Any:
        return self._around(self._real, *args)


def _is_parked(rank: Rank, ident: int | None) -> bool:
    others = (task for task in rank.threads.values() if task.thread and task.thread.ident == ident)
    task = rank.main if ident == rank.main_ident else next(others, None)
    return task is not None and task.is_parked


def _value(argument: Any) -> Any:
    return argument.value if isinstance(argument, ctypes._SimpleCData) else argument


def _raise_in_thread(real: Callable[..., int], thread: Any, exception: Any) -> int:
    rank, ident = driving(), _value(thread)
    if rank is None or not _is_parked(rank, ident):
        return real(thread, exception)
    # A null pointer takes the exception back.
    if exception and (kind := _value(exception)):
        rank.signals.exceptions[ident] = kind
    else:
        rank.signals.exceptions.pop(ident, None)
    return 1


def _add_pending_call(real: Callable[..., int], function: Any, argument: Any) -> int:
    rank = driving()
    if rank is None or not _is_parked(rank, rank.main_ident):
        return real(function, argument)
    assert rank.main_ident is not None
    calls = rank.signals.calls.setdefault(rank.main_ident, [])
    if len(calls) == _MOST_PENDING_CALLS:
        return -1
    calls.append(functools.partial(real, function, argument))
    return 0


def install(patches: Patches) -> None:
    for name, around in (
        ("PyThreadState_SetAsyncExc", _raise_in_thread),
        ("Py_AddPendingCall", _add_pending_call),
    ):
        real = getattr(ctypes.pythonapi, name)
        patches.set(ctypes.pythonapi, name, _ForeignStandIn(real, around))

"""A rank's signal handlers: telling the engine of them, and running them.

A process keeps its handlers in Python's table. A rank on a thread gets a table of its own.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import functools
import signal
import sys
from collections.abc import Callable
from typing import Any

import torch

from emulator.comm.protocol import SignalHandlerSet
from emulator.cuda.devices import call_in_gpu_mode
from emulator.model.job import Isolation
from emulator.runtime.current_rank import current
from emulator.runtime.patches import Patches
from emulator.runtime.rank import Rank
from emulator.runtime.rank_base import RankBase

# Other signals come from timers and the system, which would send them to the whole process.
_FOR_THREADS = frozenset(
    {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2}
)


class _OwnHandlers(dict[int, Any]):
    def __init__(self, rank: Rank) -> None:
        self[signal.SIGINT] = signal.default_int_handler

    def __missing__(self, number: int) -> Any:
        return _signal.SIG_DFL


def _is_on_a_thread(rank: Rank) -> bool:
    return rank.job.isolation is Isolation.THREAD and not rank.is_in_a_fork


def listen(rank: RankBase) -> None:
    own = rank.part(_OwnHandlers) if isinstance(rank, Rank) and _is_on_a_thread(rank) else None
    rank.signals.listen(functools.partial(_handle, own))


def _handle(own: _OwnHandlers | None, number: int) -> None:
    """The call that has just returned may have turned off the mode that gives virtual GPUs."""
    with torch._C._EnableTorchFunction():
        if own is None:
            call_in_gpu_mode(signal.raise_signal, number)  # this also writes to a wake-up pipe
        elif callable(own[number]):
            call_in_gpu_mode(own[number], number, sys._getframe())


def _set_handler(real: Callable[[int, Any], Any], number: int, handler: Any) -> Any:
    rank = current()
    if rank is None or rank.is_in_a_fork or not rank.signals.is_on_main_thread:
        return real(number, handler)
    if not _is_on_a_thread(rank):
        before = real(number, handler)
    elif number not in _FOR_THREADS:
        rank.refuse("a handler of this signal on a rank that is a thread; process isolation has it")
    elif callable(handler) or handler in (_signal.SIG_DFL, _signal.SIG_IGN):
        own = rank.part(_OwnHandlers)
        before, own[number] = own[number], handler
    else:
        raise TypeError("signal handler must be signal.SIG_IGN, signal.SIG_DFL, or a callable")
    # Sent straight to the engine, since `Rank.tell` would change the rank's turns.
    rank.line.tell(SignalHandlerSet(number, handler != _signal.SIG_DFL))
    return before


def _get_handler(real: Callable[[int], Any], number: int) -> Any:
    handler, rank = real(number), current()
    return rank.part(_OwnHandlers)[number] if rank and _is_on_a_thread(rank) else handler


def install(patches: Patches) -> None:
    """The functions of `signal` call these, under whatever name the program has imported them."""
    patches.stand_in(_signal, "signal", _set_handler)
    patches.stand_in(_signal, "getsignal", _get_handler)

"""Making `os._exit`, `os.abort` and a fatal signal to oneself end only the rank, not the run."""

from __future__ import annotations

import os
import signal
from collections.abc import Callable

from emulator.comm.protocol import Exit
from emulator.model.job import Isolation
from emulator.model.source import ErrorInfo
from emulator.runtime.call_sites import capture_site
from emulator.runtime.current_rank import current, driving
from emulator.runtime.patches import StandIn

_FATAL = {signal.SIGABRT, signal.SIGBUS, signal.SIGKILL, signal.SIGSEGV, signal.SIGTERM}


def _die(error: ErrorInfo | None) -> None:
    """Ends the rank. Returns only if the real call should go ahead."""
    if rank := driving():
        rank.let_gpus_catch_up()
        rank.flush()
        site = capture_site()
        last = Exit(error and error._replace(frames=site.frames, thread=site.thread))
        if rank.thread is not rank.main:
            rank.thread.ask(rank.line, last)
        rank.line.die(last)
    owner = current()
    if owner and not owner.is_in_a_fork and owner.job.isolation is Isolation.THREAD:
        owner.refuse("ending the process from a pool's thread when ranks are threads")


def _exit(real: Callable[[int], None], status: int) -> None:
    _die(ErrorInfo("Exit", f"os._exit({status})") if status else None)
    real(status)


def _signal_self(number: int) -> bool:
    """Acts on a rank's signal to itself. Returns False if the real call should go ahead."""
    if number not in signal.valid_signals():
        return False
    if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler, None):
        if number in _FATAL:
            _die(ErrorInfo.of_signal(number))
        return False
    rank = current()
    if rank is None or rank.is_in_a_fork or rank.job.isolation is Isolation.PROCESS:
        return False
    with rank.signals:  # a rank on a thread has handlers that the process does not know of
        rank.signals.add([number])
    return True


def _abort(real: Callable[[], None]) -> None:
    _signal_self(signal.SIGABRT)
    real()


def _kill(real: Callable[[int, int], None], pid: int, number: int) -> None:
    if not (pid == os.getpid() and _signal_self(number)):
        real(pid, number)


def _raise_signal(real: Callable[[int], None], number: int) -> None:
    if not _signal_self(number):
        real(number)


ALIASES = [
    (real, StandIn(real, around))
    for real, around in (
        (os._exit, _exit),
        (os.abort, _abort),
        (os.kill, _kill),
        (signal.raise_signal, _raise_signal),
    )
]

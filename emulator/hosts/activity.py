"""Telling a rank that is busy from one that is blocked, or that spins on another."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterable
from time import sleep
from typing import Any

from emulator.comm.protocol import ThreadStarted
from emulator.kernel.real_time import monotonic
from emulator.model import segments
from emulator.model.source import ENTRY_FUNCTION, Frame, Origin, origin

# A change of fewer processor seconds than this is only the cost of measuring.
_NOISE = 0.002
_SAMPLE = 0.3  # real seconds
# Finding a process's children reads all of the machine's processes, which slows a busy one down.
_BETWEEN_SCANS = 0.2  # real seconds
_SHARE_IN_THE_KERNEL = 0.1  # typical of a loop that does little but system calls


def is_at_work(stack: Iterable[Frame]) -> bool:
    """Whether the rank is importing or inside torch, and so is not spinning."""
    frames = itertools.takewhile(lambda frame: frame.function != ENTRY_FUNCTION, stack)
    inner = list(frames)
    origins = [origin(frame.file) for frame in inner]
    own = list(itertools.takewhile((Origin.DRYRANK, Origin.STDLIB).__contains__, origins))
    # What dryrank does for a caller, such as a virtual GPU's operator, is that caller's work.
    caller = len(own) if own[-1:] == [Origin.DRYRANK] else 0
    return is_importing(inner) or origins[caller : caller + 1] == [Origin.TORCH]


def is_importing(stack: Iterable[Frame]) -> bool:
    return any(frame.function == "_find_and_load" for frame in stack)


class Activity:
    """Watches the processor time of a rank's process and its children."""

    def __init__(self, pid: int, own_time: Callable[[], float] | None = None) -> None:
        self._pid = pid
        self._own_time = own_time
        self._own = self._children = -1.0
        self._next_scan = 0.0
        self._thread: object = None  # the times of the thread that was last looked at

    def is_idle(self) -> bool:
        """Whether neither the process nor its children were seen to run since the last call."""
        import psutil  # late, since most runs never keep the engine waiting

        with contextlib.suppress(psutil.Error):
            process = psutil.Process(self._pid)
            own = self._own_time() if self._own_time else sum(process.cpu_times()[:2])
            before, self._own = self._own, own
            if own - before > _NOISE:
                self._next_scan = monotonic() + _BETWEEN_SCANS
                return False
            if monotonic() < self._next_scan:
                return True
            self._next_scan = monotonic() + _BETWEEN_SCANS
            children = sum(sum(child.cpu_times()[:2]) for child in process.children(recursive=True))
            before, self._children = self._children, children
            return abs(children - before) <= _NOISE
        return False

    def is_thread_idle(self, thread: ThreadStarted) -> bool:
        """Where the system does not tell threads apart, the whole process must be idle."""
        import psutil

        with contextlib.suppress(psutil.Error):
            for found in psutil.Process(self._pid).threads():
                if found.id == thread.native_id:
                    before, self._thread = self._thread, found
                    return bool(found == before)
        return self.is_idle()

    def can_see_others(self, own_file: str) -> bool:
        """Whether the process shares memory or makes system calls, as it must to watch another."""
        import psutil

        with contextlib.suppress(psutil.Error):
            process = psutil.Process(self._pid)
            if not hasattr(process, "memory_maps"):  # as on macOS
                return True
            maps = process.memory_maps(grouped=False)
            own = own_file, segments.PATH
            if any(it.perms == "rw-s" and not it.path.startswith(own) for it in maps):
                return True
            # Twice, since a turn that ends early in a sample leaves it little but a system call.
            return all(_is_often_in_the_kernel(process.cpu_times) for _ in range(2))
        return False


def _is_often_in_the_kernel(cpu_times: Callable[[], Any]) -> bool:
    before = cpu_times()
    sleep(_SAMPLE)
    after = cpu_times()
    in_kernel = after.system - before.system
    return bool(in_kernel > _SHARE_IN_THE_KERNEL * (in_kernel + after.user - before.user))

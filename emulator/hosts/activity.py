"""Telling a rank that is busy from one that is blocked."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

# Processor seconds below which a change is the cost of looking.
_NOISE = 0.002


class Activity:
    def __init__(self, pid: int, own_time: Callable[[], float] | None = None) -> None:
        self._pid = pid
        self._own_time = own_time
        self._own = self._children = -1.0

    def is_idle(self) -> bool:
        """Whether neither the process nor its children have run since the last time of asking."""
        import psutil  # late, since most runs never keep the engine waiting

        with contextlib.suppress(psutil.Error):
            process = psutil.Process(self._pid)
            own = self._own_time() if self._own_time else sum(process.cpu_times()[:2])
            before, self._own = self._own, own
            if own - before > _NOISE:
                return False
            children = sum(sum(child.cpu_times()[:2]) for child in process.children(recursive=True))
            before, self._children = self._children, children
            return abs(children - before) <= _NOISE
        return False

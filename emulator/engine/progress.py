"""Telling whoever started a run that its ranks have gone silent."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar

from emulator.kernel.real_time import monotonic
from emulator.model.trace.waits import RankLocations

LONG_SILENCE = 10.0  # real seconds

# Takes the seconds since any rank last communicated, and a way to find out where the ranks are.
Watcher = Callable[[float, Callable[[], RankLocations]], None]
watcher: ContextVar[Watcher | None] = ContextVar("watcher", default=None)


class SilenceMonitor:
    def __init__(self, locate_ranks: Callable[[], RankLocations]) -> None:
        self.since = monotonic()  # when a rank last communicated
        self._locate_ranks = locate_ranks
        self._watcher = watcher.get()

    def check(self) -> None:
        if self._watcher and (seconds := monotonic() - self.since) > LONG_SILENCE:
            self._watcher(seconds, self._locate_ranks)

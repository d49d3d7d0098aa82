"""`time` and `datetime` in virtual time."""

from __future__ import annotations

import datetime
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from time import monotonic_ns
from types import FrameType
from typing import Any

from emulator.model.source import Frame, Origin, origin
from emulator.model.trace.rank_events import ClockRead
from emulator.model.units import MICROSECOND, SECOND, from_seconds
from emulator.runtime import early_threads
from emulator.runtime.call_sites import capture_site
from emulator.runtime.current_rank import current, driving
from emulator.runtime.externals import ExternalWaits
from emulator.runtime.patches import Patches, StandIn
from emulator.runtime.polling import BusyLoop
from emulator.runtime.rank import Rank
from emulator.runtime.rank_base import this_thread

_WALL, _MONOTONIC = range(2)
_FREE_TORCH_READINGS = 100_000
_MOST_READINGS = 20_000  # recorded for one location
_SHORT_SLEEP = 100 * MICROSECOND
_LONGEST_SLEEP = 2**63 / SECOND

# These packages time real waits, which would hang or give up early on a virtual clock.
_OF_REAL_WAITS = {
    "_pytest",
    "multiprocessing",
    "psutil",
    "selectors",
    "socket",
    "ssl",
    "subprocess",
}
# The waits of these are virtual on a task, and real on any other thread.
_OF_THREAD_WAITS = {"asyncio", "concurrent", "queue", "threading"}
REAL_TIME_PACKAGES = _OF_REAL_WAITS | _OF_THREAD_WAITS


class ThreadClock:
    """The part of a rank's clock that each of its threads has to itself."""

    def __init__(self, rank: Rank) -> None:
        # Time that has passed only for `queue` and the like, in a DataLoader's waits.
        self.unseen_skew = 0
        # torch and the standard library are counted apart from the program: how often they read the
        # clock depends on their caches, which must not change what the program reads.
        self.loops = {True: BusyLoop(rank), False: BusyLoop(rank, _FREE_TORCH_READINGS)}


class RankClock:
    """The time that one rank reads."""

    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        # Time that has passed for the rank but not for the engine. Successive readings must differ,
        # or throughput meters would divide by zero.
        self.skew = 0
        self._helper_state = threading.local()

    def read(self, caller: FrameType) -> int:
        rank = self._rank
        if driving() is None:
            return self._read_on_helper_thread()
        own = rank.thread.part(ThreadClock)
        if _package_of(caller) in _OF_THREAD_WAITS:
            return rank.now + self.skew + own.unseen_skew
        if (source := origin(caller.f_code.co_filename)) is not Origin.DRYRANK:
            self._tick(own, source is Origin.USER or source is Origin.LIBRARY)
        time = rank.now + self.skew
        return rank.part(ClockRecorder).read_clock(time) if rank.job.instrumentation else time

    def _tick(self, own: ThreadClock, is_from_program: bool) -> None:
        """Charges for a reading, or a loop that waits for the clock would never end."""
        loop = own.loops[is_from_program]
        self.skew += loop.charge() or (MICROSECOND if is_from_program else 0)
        if due := loop.collect():
            self.skew -= due
            self._rank.thread.part(ExternalWaits).sleep(due)

    def _read_on_helper_thread(self) -> int:
        """A thread that is no task has a clock at the real rate, never behind its rank's."""
        real, state = monotonic_ns(), self._helper_state
        advanced = state.reading + real - state.real if hasattr(state, "real") else 0
        state.reading, state.real = max(advanced, self._rank.now + self.skew), real
        return int(state.reading)


class ClockRecorder:
    """Records a rank's clock readings for an exploration, and replays those of an earlier run."""

    def __init__(self, rank: Rank) -> None:
        assert rank.job.instrumentation is not None
        self._rank = rank
        self._attempt_and_rank = rank.job.attempt, rank.index
        self._earlier = rank.job.instrumentation.readings
        self._reads: Counter[tuple[Frame, ...]] = Counter()

    def read_clock(self, time: int) -> int:
        """Returns the earlier run's reading for this location and count, if it made one."""
        location = capture_site().frames
        count = self._reads[location]
        self._reads[location] += 1
        if count < len(earlier := self._earlier.get((*self._attempt_and_rank, location), ())):
            return earlier[count]
        if count < _MOST_READINGS:
            # Sent straight to the engine, since `Rank.tell` would change the rank's turns.
            self._rank.line.tell(ClockRead(location, time))
        return time


def _virtual_rank(caller: FrameType) -> Rank | None:
    """Returns the rank whose clock this caller reads, or None for the real clock."""
    rank, package = current(), _package_of(caller)
    if rank is None or rank.is_in_a_fork or package in _OF_REAL_WAITS:
        return None
    if package in _OF_THREAD_WAITS and ((task := this_thread.task) is None or task.is_outside):
        return None
    return rank


def _package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", "")).partition(".")[0]


def _reading(rank: Rank, kind: int, caller: FrameType) -> int:
    clocks = rank.job.resources.clocks
    return (clocks.wall if kind == _WALL else clocks.monotonic) + rank.part(RankClock).read(caller)


def _reader(kind: int, in_seconds: bool) -> Callable[..., float]:
    def read(real: Callable[[], float]) -> float:
        caller = sys._getframe(2)
        if (rank := _virtual_rank(caller)) is None:
            return real()
        now = _reading(rank, kind, caller)
        return now / SECOND if in_seconds else now

    return read


def _wall_time(caller: FrameType) -> float | None:
    rank = _virtual_rank(caller)
    return None if rank is None else _reading(rank, _WALL, caller) / SECOND


def _convert(real: Callable[[float | None], object], seconds: float | None = None) -> object:
    return real(_wall_time(sys._getframe(2)) if seconds is None else seconds)


_localtime = time.localtime


def _strftime(real: Callable[..., str], format: str, *moment: object) -> str:
    return real(format, *(moment or [_localtime(_wall_time(sys._getframe(2)))]))


def _sleep(real: Callable[[float], None], seconds: float) -> None:
    if not hasattr(seconds, "__float__") or not 0 <= seconds < _LONGEST_SLEEP:
        real(seconds)  # raises the usual error
        return
    if seconds and (early := early_threads.around_this_thread()):
        early.wait(real, seconds)
        if this_thread.task is None:
            return
    if (rank := _virtual_rank(sys._getframe(2)) and driving()) is None:
        real(seconds)
        return
    externals = rank.thread.part(ExternalWaits)
    duration = max(from_seconds(float(seconds)), MICROSECOND)
    externals.sleep(duration)
    if duration < _SHORT_SLEEP and driving():
        externals.charge_failed_poll()  # such a sleep only yields, so the loop around it is busy


ALIASES = [
    (real, StandIn(real, around))
    for real, around in (
        (time.sleep, _sleep),
        (time.time, _reader(_WALL, in_seconds=True)),
        (time.time_ns, _reader(_WALL, in_seconds=False)),
        (time.monotonic, _reader(_MONOTONIC, in_seconds=True)),
        (time.monotonic_ns, _reader(_MONOTONIC, in_seconds=False)),
        (time.perf_counter, _reader(_MONOTONIC, in_seconds=True)),
        (time.perf_counter_ns, _reader(_MONOTONIC, in_seconds=False)),
        (time.localtime, _convert),
        (time.gmtime, _convert),
        (time.ctime, _convert),
        (time.strftime, _strftime),
    )
]

_REAL_NOW = {name: vars(datetime.datetime)[name] for name in ("now", "utcnow")}


def _now(cls: type[datetime.datetime], tz: datetime.tzinfo | None = None) -> Any:
    seconds = _wall_time(sys._getframe(1))
    return _REAL_NOW["now"](cls, tz) if seconds is None else cls.fromtimestamp(seconds, tz)


def _utcnow(cls: type[datetime.datetime]) -> Any:
    seconds = _wall_time(sys._getframe(1))
    if seconds is None:
        return _REAL_NOW["utcnow"](cls)
    return cls.fromtimestamp(seconds, datetime.timezone.utc).replace(tzinfo=None)


def install(patches: Patches) -> None:
    patches.set_on_built_in(datetime.datetime, "now", classmethod(_now))
    patches.set_on_built_in(datetime.datetime, "utcnow", classmethod(_utcnow))

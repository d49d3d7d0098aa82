"""`time` and `datetime` in virtual time."""

from __future__ import annotations

import ctypes
import datetime
import gc
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from time import monotonic_ns
from types import FrameType
from typing import Any

from emulator.intercept import loops
from emulator.intercept.helpers import Helpers
from emulator.intercept.patches import Patches, StandIn
from emulator.intercept.polling import Backoff
from emulator.intercept.rank import Rank, current, driving
from emulator.intercept.survey import Surveyor
from emulator.trace.source import Origin, origin
from emulator.trace.units import MICROSECOND, SECOND, from_seconds

# Every run starts at 2026-01-01 00:00 UTC, on a machine that has been up for a while.
_EPOCH = 1_767_225_600 * SECOND
_UPTIME = 1000 * SECOND
_WALL, _MONOTONIC = range(2)
_FREE_READS = 10_000
_LONG_LOOP = 2 * SECOND  # real
_LONG_LOOP_READS = 20
_HURRIED = 100 * MICROSECOND
_LONGEST_SLEEP = 2**63 / SECOND

# These time real waits, and would hang or give up early on a virtual clock.
REAL_TIME_PACKAGES = frozenset(
    [
        "_pytest",
        "asyncio",
        "concurrent",
        "multiprocessing",
        "psutil",
        "queue",
        "selectors",
        "socket",
        "ssl",
        "subprocess",
        "threading",
    ]
)


class Clock:
    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        # Time that the rank sees pass and the engine does not. Readings must differ, for one,
        # or throughput meters divide by zero.
        self.skew = 0
        self._activity = self._reads = self._last_now = 0
        self._loop = Backoff(rank, MICROSECOND, _FREE_READS)
        self._reads_at: Counter[tuple[str, int]] = Counter()
        self._real_start = self._real_last = monotonic_ns()
        self._helpers = threading.local()

    def read(self, caller: FrameType) -> int:
        rank = self._rank
        if driving() is None:
            return self._read_on_a_helper()
        if self._activity != rank.activity:
            self._activity, self._reads, self._real_start = rank.activity, 0, monotonic_ns()
            self._reads_at.clear()
        place = caller.f_code.co_filename, caller.f_lineno
        self._follow_a_long_loop(place)
        if origin(place[0]) in (Origin.USER, Origin.LIBRARY):
            self._tick(caller)
        if rank.job.survey:
            return rank.part(Surveyor).read_clock(rank.now + self.skew)
        return rank.now + self.skew

    def _tick(self, caller: FrameType) -> None:
        rank = self._rank
        rank.clock_reads += 1
        self._reads += 1
        # A loop that runs until the clock says so may be hurried; one that only logs it may not.
        if loops.is_at_a_condition(caller) and not rank.part(Helpers).any_alive():
            rank.sleep(self._loop.next_cost())
        elif self._reads <= _FREE_READS:
            self.skew += MICROSECOND
        else:
            rank.sleep(MICROSECOND)

    def _follow_a_long_loop(self, place: tuple[str, int]) -> None:
        """Computing until a given time would never end if computation took none."""
        real, before = monotonic_ns(), self._real_last
        self._real_last = real
        self._reads_at[place] += 1
        if self._rank.now - self._last_now > _HURRIED:
            self._real_start = real  # virtual time is moving, so there is no need
        self._last_now = self._rank.now
        if self._reads_at[place] > _LONG_LOOP_READS and real - self._real_start > _LONG_LOOP:
            self.skew += real - before

    def _read_on_a_helper(self) -> int:
        """It runs at the real rate, and never lags its rank's."""
        real, own = monotonic_ns(), self._helpers
        carried = own.reading + real - own.real if hasattr(own, "real") else 0
        own.reading, own.real = max(carried, self._rank.now + self.skew), real
        return int(own.reading)


def _virtual(caller: FrameType) -> Rank | None:
    rank = current()
    package = caller.f_globals.get("__name__", "").partition(".")[0]
    return None if rank is None or rank.is_in_a_fork or package in REAL_TIME_PACKAGES else rank


def _reading(rank: Rank, kind: int, caller: FrameType) -> int:
    starts = (rank.job.spawning and rank.job.spawning.clocks) or (_EPOCH, _UPTIME)
    return starts[kind] + rank.part(Clock).read(caller)


def _reader(kind: int, in_seconds: bool) -> Callable[..., float]:
    def read(real: Callable[[], float]) -> float:
        caller = sys._getframe(2)
        if (rank := _virtual(caller)) is None:
            return real()
        now = _reading(rank, kind, caller)
        return now / SECOND if in_seconds else now

    return read


def _wall_time(caller: FrameType) -> float | None:
    rank = _virtual(caller)
    return None if rank is None else _reading(rank, _WALL, caller) / SECOND


def _convert(real: Callable[[float | None], object], seconds: float | None = None) -> object:
    return real(_wall_time(sys._getframe(2)) if seconds is None else seconds)


_localtime = time.localtime


def _strftime(real: Callable[..., str], format: str, *moment: object) -> str:
    return real(format, *(moment or [_localtime(_wall_time(sys._getframe(2)))]))


def _sleep(real: Callable[[float], None], seconds: float) -> None:
    rank = _virtual(sys._getframe(2)) and driving()
    if rank is None or not hasattr(seconds, "__float__") or not 0 <= seconds < _LONGEST_SLEEP:
        real(seconds)  # which also raises the errors for bad lengths
        return
    rank.part(Helpers).give_time(float(seconds))
    rank.sleep(max(from_seconds(float(seconds)), MICROSECOND))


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

_DATETIME: dict[str, Any] = gc.get_referents(vars(datetime.datetime))[0]
_REAL_NOW = {name: _DATETIME[name] for name in ("now", "utcnow")}


def _now(cls: type[datetime.datetime], tz: datetime.tzinfo | None = None) -> Any:
    seconds = _wall_time(sys._getframe(1))
    return _REAL_NOW["now"](cls, tz) if seconds is None else cls.fromtimestamp(seconds, tz)


def _utcnow(cls: type[datetime.datetime]) -> Any:
    seconds = _wall_time(sys._getframe(1))
    if seconds is None:
        return _REAL_NOW["utcnow"](cls)
    return cls.fromtimestamp(seconds, datetime.timezone.utc).replace(tzinfo=None)


def _put_in_datetime(methods: dict[str, Any]) -> None:
    """The class is immutable, and a subclass in its place would break isinstance and pickle."""
    _DATETIME.update(methods)
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(datetime.datetime))


def install(patches: Patches) -> None:
    _put_in_datetime({"now": classmethod(_now), "utcnow": classmethod(_utcnow)})
    patches.callback(_put_in_datetime, _REAL_NOW)

"""Reading the times of the files that a run has written on the ranks' clock.

The files keep their real times. Whenever virtual time has moved on, a rank notes both times in a
log that all the ranks share, and `os.stat` looks a file's real time up there.
"""

from __future__ import annotations

import bisect
import math
import os
import struct
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import clock_gettime_ns, monotonic, sleep
from typing import Any, BinaryIO

from emulator.dates import FILE_CLOCK_TICK
from emulator.intercept.clock import Clock
from emulator.intercept.patches import Patches
from emulator.intercept.rank import Rank, current
from emulator.trace.units import MILLISECOND, SECOND

_ENTRY = struct.Struct("qq")  # real time, and the run's own
_AS_GIVEN = -1  # in place of the latter, for a time that the program has put on a file itself
_STEP = 100 * MILLISECOND  # of virtual time between entries
_SPREAD = FILE_CLOCK_TICK  # over which the files of one entry keep their order
_MOST_WAITS = 25
_LONGEST_WAIT = 0.02  # real seconds
# Linux stamps files with CLOCK_REALTIME_COARSE, which ticks every few milliseconds.
_FILE_CLOCK = 5 if sys.platform == "linux" else time.CLOCK_REALTIME


class FileTimes:
    def __init__(self, rank: Rank) -> None:
        self._rank, clocks = rank, rank.job.clocks
        # If the clocks start in the past, older files that would be ahead of them go just before.
        self._real = [min(clocks.wall - _SPREAD, clocks.real), clocks.real]
        self._virtual = [-_SPREAD, 0]
        self._as_given: set[int] = set()
        self._entries_read = self._newest_seen = 0
        self._waits_left = _MOST_WAITS

    def watch_the_clock(self) -> None:
        self._rank.alarm = _STEP, self._note_the_time
        self._rank.check_the_alarm()

    def _note_the_time(self) -> None:
        rank = self._rank
        rank.alarm = rank.now + _STEP, self._note_the_time
        now = rank.now + rank.part(Clock).skew
        with self._log() as log:
            self._read(log)
            if now >= self._virtual[-1] + _STEP:
                log.write(_ENTRY.pack(self._next_tick(), now))

    def _next_tick(self) -> int:
        """Sets what was written before apart from what comes after, while anyone seems to care."""
        before = clock_gettime_ns(time.CLOCK_REALTIME)
        until = monotonic() + _LONGEST_WAIT * (self._waits_left > 0)
        self._waits_left -= 1
        while (now := clock_gettime_ns(_FILE_CLOCK)) <= before and monotonic() < until:
            sleep(0.0005)
        return now

    def keep_as_given(self, *times: int) -> None:
        with self._log() as log:
            log.seek(0, os.SEEK_END)
            log.write(b"".join(_ENTRY.pack(each, _AS_GIVEN) for each in times))

    def translate(self, status: os.stat_result) -> os.stat_result:
        times = status.st_atime_ns, status.st_mtime_ns, status.st_ctime_ns
        if max(times) < self._real[0]:
            return status
        if status.st_mtime_ns > self._newest_seen:
            self._newest_seen, self._waits_left = status.st_mtime_ns, _MOST_WAITS
        with self._log() as log:
            self._read(log)
        reduced: Any = status.__reduce__()
        fields, named = list(reduced[1][0]), reduced[1][1]
        for index, (letter, real) in enumerate(zip("amc", times, strict=True), start=7):
            if (virtual := self._on_the_ranks_clock(real)) != real:
                fields[index] = virtual // SECOND
                named |= {f"st_{letter}time": virtual / SECOND, f"st_{letter}time_ns": virtual}
        return os.stat_result(fields, named)

    def _on_the_ranks_clock(self, real: int) -> int:
        """In the order of the real times, and never ahead of the clock."""
        is_of_the_run = self._real[0] <= real <= clock_gettime_ns(time.CLOCK_REALTIME)
        if not is_of_the_run or real in self._as_given:
            return real
        entry = bisect.bisect_right(self._real, real) - 1
        since = math.log1p((real - self._real[entry]) / SECOND) / math.log(2**31)  # from 0 to 1
        return self._rank.job.clocks.wall + self._virtual[entry] - round(_SPREAD * (1 - since))

    @contextmanager
    def _log(self) -> Iterator[BinaryIO]:
        job = self._rank.job
        if job.folder is None:  # so the ranks are threads
            yield job.clocks.file_log
        else:
            with open(os.path.join(job.folder, "clock"), "a+b", buffering=0) as log:
                yield log

    def _read(self, log: BinaryIO) -> None:
        log.seek(self._entries_read * _ENTRY.size)
        for real, virtual in _ENTRY.iter_unpack(log.read()):
            self._entries_read += 1
            if virtual == _AS_GIVEN:
                self._as_given.add(real)
            elif real == self._real[-1]:
                self._virtual[-1] = max(virtual, self._virtual[-1])
            elif real > self._real[-1] and virtual >= self._virtual[-1] + _SPREAD:
                self._real.append(real)
                self._virtual.append(virtual)


def _file_times() -> FileTimes | None:
    """A rank's child processes have the real clock."""
    rank = current()
    return None if rank is None or rank.is_in_a_fork else rank.part(FileTimes)


def _stat(real: Callable[..., os.stat_result], /, *args: Any, **kwargs: Any) -> os.stat_result:
    status = real(*args, **kwargs)
    return times.translate(status) if (times := _file_times()) else status


def _utime(real: Callable[..., None], path: Any, times: Any = None, **kwargs: Any) -> None:
    real(path, times, **kwargs)
    if (times or "ns" in kwargs) and (own := _file_times()):
        status = _REAL_STAT(path, **{k: v for k, v in kwargs.items() if k != "ns"})
        own.keep_as_given(status.st_atime_ns, status.st_mtime_ns)


_REAL_STAT, _STAT_OF_AN_ENTRY = os.stat, os.DirEntry.stat


def _stat_of_an_entry(entry: os.DirEntry[Any], **kwargs: Any) -> os.stat_result:
    return _stat(_STAT_OF_AN_ENTRY, entry, **kwargs)


def install(patches: Patches) -> None:
    for name in ("stat", "lstat", "fstat"):
        patches.stand_in(os, name, _stat)
    patches.stand_in(os, "utime", _utime)
    patches.set_on_built_in(os.DirEntry, "stat", _stat_of_an_entry)

"""Between the real times of a run's files, and the ranks' clock.

All the ranks share a log of moments, each known in both times. A file's time is interpolated
between the moments before and after it, which keeps files in their real order.
"""

from __future__ import annotations

import bisect
import enum
import io
import os
import struct
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from time import clock_gettime_ns, monotonic, sleep
from typing import BinaryIO

from emulator.model.dates import FILE_CLOCK_TICK
from emulator.model.units import MICROSECOND, MILLISECOND, SECOND, to_seconds
from emulator.runtime.clock import Clock
from emulator.runtime.rank import Rank

_ENTRY = struct.Struct("qqB")
_STEP = 100 * MILLISECOND  # of virtual time, after which there is a new moment
_SPREAD = 10 * MILLISECOND  # at most, of the files between two moments
_LEAST_GAP = MICROSECOND // 4  # which a float of seconds can still tell
# Linux stamps files with CLOCK_REALTIME_COARSE, which ticks every few milliseconds.
_FILE_CLOCK = 5 if sys.platform == "linux" else time.CLOCK_REALTIME
_lock = threading.RLock()  # any thread of a rank may look at a file


class _Entry(enum.IntEnum):
    PASSING = enum.auto()  # virtual time has moved on
    WRITING = enum.auto()  # a rank is about to write a file
    READING = enum.auto()  # a rank asks for the time of a file that is newer than any moment
    GIVEN = enum.auto()  # no moment, but a time that the program has put on a file


class FileClock:
    def __init__(self, rank: Rank) -> None:
        self._rank, clocks = rank, rank.job.clocks
        # If the clocks start in the past, older files that would be ahead of them go just before.
        self._real = [min(clocks.wall - FILE_CLOCK_TICK, clocks.real), clocks.real]
        self._virtual = [clocks.wall - FILE_CLOCK_TICK, clocks.wall]
        self._given: dict[int, int] = {}
        self._entries_read = 0
        self._last = _Entry.PASSING
        self._waited_at = rank.job.start

    def follow_the_rank(self) -> None:
        self._rank.alarm = _STEP, self._note_passing_time
        self._rank.check_the_alarm()

    def _note_passing_time(self) -> None:
        rank = self._rank
        rank.alarm = rank.now + _STEP, self._note_passing_time
        with self._log() as log:
            if self._now() < self._virtual[-1] + _STEP:
                return
            # A file from this tick of the file clock would seem new. Waiting for the next is too
            # slow for every sleep, but native code writes unseen, so it is done now and then.
            if self._last is not _Entry.PASSING or rank.now - self._waited_at > rank.now // 10:
                self._waited_at = rank.now
                _wait_for_a_tick(after=clock_gettime_ns(time.CLOCK_REALTIME))
            self._add(log, _Entry.PASSING)

    def note_a_write(self) -> None:
        """It costs what a reading of the clock does, so that each file has a time of its own."""
        self._rank.part(Clock).skew += MICROSECOND
        with self._log() as log:
            self._add(log, _Entry.WRITING)

    def is_of_the_run(self, real: int) -> bool:
        return self._real[0] <= real <= clock_gettime_ns(time.CLOCK_REALTIME)

    def to_virtual(self, real: int) -> int:
        if not self.is_of_the_run(real):
            return real
        with self._log() as log:
            if real in self._given:
                return self._given[real]
            if real >= self._real[-1]:  # a moment after it settles its time for good
                _wait_for_a_tick(after=real)
                self._add(log, _Entry.READING, least=real + 1)
        after = bisect.bisect_right(self._real, real)
        (start, end), (first, last) = (
            it[after - 1 : after + 1] for it in (self._real, self._virtual)
        )
        return first + min(last - first, _SPREAD) * (real - start) // (end - start)

    def to_real(self, virtual: int) -> int:
        """For a time that the program puts on a file. A virtual one must not reach the disk."""
        with self._log():
            if not self._virtual[0] <= virtual <= self._now() + SECOND:
                return virtual
        after = bisect.bisect_right(self._virtual, virtual)
        if after == len(self._virtual):
            return clock_gettime_ns(time.CLOCK_REALTIME)
        (start, end), (first, last) = (
            it[after - 1 : after + 1] for it in (self._real, self._virtual)
        )
        spread = min(last - first, _SPREAD)
        # Less 1 ns, so that a file which has just that time is not taken for this one.
        real = start + (end - start) * min(virtual - first, spread) // spread - 1
        while self._given.get(real, virtual) != virtual:  # it stands for another time already
            real -= 1
        self._given[real] = virtual
        return real

    def note_given(self, real: int, virtual: int) -> None:
        with self._log() as log:
            log.write(_ENTRY.pack(real, virtual, _Entry.GIVEN))

    def _now(self) -> int:
        rank = self._rank
        return rank.job.clocks.wall + rank.now + rank.part(Clock).skew

    def _add(self, log: BinaryIO, kind: _Entry, least: int = 0) -> None:
        log.write(_ENTRY.pack(max(clock_gettime_ns(_FILE_CLOCK), least), self._now(), kind))
        self._read(log)

    @contextmanager
    def _log(self) -> Iterator[BinaryIO]:
        """Read up to its end."""
        job = self._rank.job
        with _lock, ExitStack() as stack:
            log: BinaryIO = job.clocks.file_log  # for ranks that are threads
            if job.folder is not None:  # not with `open`, which leads here
                log = stack.enter_context(io.FileIO(os.path.join(job.folder, "clock"), "a+"))
            self._read(log)
            yield log

    def _read(self, log: BinaryIO) -> None:
        log.seek(self._entries_read * _ENTRY.size)
        for real, virtual, kind in _ENTRY.iter_unpack(log.read()):
            self._entries_read += 1
            if kind == _Entry.GIVEN:
                self._given[real] = virtual
                continue
            # A file that was written unseen must still be later than the one before it.
            gap = _LEAST_GAP * (kind == _Entry.READING and self._last is not _Entry.WRITING)
            self._last = _Entry(kind)
            self._real.append(max(real, self._real[-1]))
            self._virtual.append(max(virtual, self._virtual[-1] + gap))


def _renew_the_lock() -> None:
    """A fork lacks the thread that may have held it."""
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_the_lock)


def _wait_for_a_tick(after: int) -> None:
    until = monotonic() + 2 * to_seconds(FILE_CLOCK_TICK)
    while clock_gettime_ns(_FILE_CLOCK) <= after and monotonic() < until:
        sleep(0.0005)

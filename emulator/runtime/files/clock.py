"""Converting between the real timestamps of a run's files and the ranks' virtual clock.

The ranks share a log of sync points, each known in both real and virtual time. A file's time is
interpolated between the points before and after it, which keeps files in their real order.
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
from emulator.runtime.clock import RankClock
from emulator.runtime.rank import Rank

_ENTRY = struct.Struct("qqB")
_STEP = 100 * MILLISECOND  # each such step of virtual time in which a rank runs has a sync point
_MOST_SPREAD = 10 * MILLISECOND  # of the virtual times of files between two points
_LEAST_GAP = MICROSECOND // 4  # the least that a float of seconds can resolve
# Linux stamps files with CLOCK_REALTIME_COARSE, which ticks every few milliseconds.
_FILE_CLOCK = 5 if sys.platform == "linux" else time.CLOCK_REALTIME
_lock = threading.RLock()  # any thread of a rank may look at a file


class _EntryKind(enum.IntEnum):
    TIME_PASSED = enum.auto()  # virtual time has moved on
    WRITING = enum.auto()  # a rank is about to write a file
    READING = enum.auto()  # a rank reads a file that is newer than every sync point
    SET_BY_PROGRAM = enum.auto()  # not a sync point, but a time given to `os.utime`


class FileClock:
    def __init__(self, rank: Rank) -> None:
        self._rank, clocks = rank, rank.job.resources.clocks
        # If the clock starts in the past, files from before the run that would seem to be in the
        # future are placed just before its start. The microsecond is room for `to_real`.
        self._real = [min(clocks.wall - FILE_CLOCK_TICK, clocks.real - MICROSECOND), clocks.real]
        self._virtual = [clocks.wall - FILE_CLOCK_TICK, clocks.wall]
        self._set_by_program: dict[int, int] = {}
        self._entries_read = 0
        self._last_kind = _EntryKind.TIME_PASSED
        self._waited_at = rank.job.start

    def start(self) -> None:
        """Starts adding sync points as the rank's virtual time passes."""
        self._rank.alarm = _STEP, self._note_passing_time
        self._rank.check_the_alarm()

    def _note_passing_time(self) -> None:
        rank, wall = self._rank, self._rank.job.resources.clocks.wall
        rank.alarm = (rank.now // _STEP + 1) * _STEP, self._note_passing_time
        step = (self._now() - wall) // _STEP
        if rank.has_started_early and step == rank.now // _STEP:
            return  # the rank that has the turn sees to this step
        with self._log() as log:
            if step <= (self._virtual[-1] - wall) // _STEP:
                return
            # A file written in the current tick of the file system's clock would seem newer than
            # this point. Waiting for the next tick is too slow for every sleep, but is done now and
            # then because native code writes files unnoticed.
            is_due = rank.now - self._waited_at > rank.now // 10
            if is_due or self._last_kind is not _EntryKind.TIME_PASSED:
                self._waited_at = rank.now
                _wait_for_a_tick(after=clock_gettime_ns(time.CLOCK_REALTIME))
            self._add(log, _EntryKind.TIME_PASSED)

    def note_a_write(self) -> None:
        """Advances the clock as a reading does, so that each file gets a distinct time."""
        self._rank.part(RankClock).skew += MICROSECOND
        with self._log() as log:
            self._add(log, _EntryKind.WRITING)

    def is_within_run(self, real: int) -> bool:
        return self._real[0] <= real <= clock_gettime_ns(time.CLOCK_REALTIME)

    def to_virtual(self, real: int) -> int:
        if not self.is_within_run(real):
            return real
        with self._log() as log:
            if real in self._set_by_program:
                return self._set_by_program[real]
            if real >= self._real[-1]:  # a later sync point fixes its virtual time for good
                _wait_for_a_tick(after=real)
                self._add(log, _EntryKind.READING, least=real + 1)
        start, end, first, last = self._interval_before(bisect.bisect_right(self._real, real))
        return first + min(last - first, _MOST_SPREAD) * (real - start) // (end - start)

    def to_real(self, virtual: int) -> int:
        """Converts a time that the program sets on a file. No virtual time may reach the disk."""
        with self._log():
            if not self._virtual[0] <= virtual <= self._now() + SECOND:
                return virtual
        after = bisect.bisect_right(self._virtual, virtual)
        if after == len(self._virtual):
            return clock_gettime_ns(time.CLOCK_REALTIME)
        start, end, first, last = self._interval_before(after)
        spread = min(last - first, _MOST_SPREAD)
        # Subtract 1 ns, so that a file with exactly that timestamp is not mistaken for this one.
        real = start + (end - start) * min(virtual - first, spread) // spread - 1
        while self._set_by_program.get(real, virtual) != virtual:  # this timestamp is already taken
            real -= 1
        self._set_by_program[real] = virtual
        return real

    def _interval_before(self, point: int) -> list[int]:
        """Returns the real times of the previous sync point and this one, then the virtual ones."""
        return self._real[point - 1 : point + 1] + self._virtual[point - 1 : point + 1]

    def note_set_by_program(self, real: int, virtual: int) -> None:
        with self._log() as log:
            log.write(_ENTRY.pack(real, virtual, _EntryKind.SET_BY_PROGRAM))

    def _now(self) -> int:
        rank = self._rank
        return rank.job.resources.clocks.wall + rank.now + rank.part(RankClock).skew

    def _add(self, log: BinaryIO, kind: _EntryKind, least: int = 0) -> None:
        log.write(_ENTRY.pack(max(clock_gettime_ns(_FILE_CLOCK), least), self._now(), kind))
        self._read(log)

    @contextmanager
    def _log(self) -> Iterator[BinaryIO]:
        """Yields the shared log, with all its entries read."""
        resources = self._rank.job.resources
        with _lock, ExitStack() as stack:
            log: BinaryIO = resources.clocks.file_log  # for ranks that are threads
            if resources.folder is not None:  # the patched `open` would call back into this class
                log = stack.enter_context(io.FileIO(os.path.join(resources.folder, "clock"), "a+"))
            self._read(log)
            yield log

    def _read(self, log: BinaryIO) -> None:
        log.seek(self._entries_read * _ENTRY.size)
        for real, virtual, kind in _ENTRY.iter_unpack(log.read()):
            self._entries_read += 1
            if kind == _EntryKind.SET_BY_PROGRAM:
                self._set_by_program[real] = virtual
                continue
            # A file that was written unnoticed must still be later than the previous one.
            was_unnoticed = kind == _EntryKind.READING and self._last_kind is not _EntryKind.WRITING
            gap = _LEAST_GAP if was_unnoticed else 0
            self._last_kind = _EntryKind(kind)
            self._real.append(max(real, self._real[-1]))
            self._virtual.append(max(virtual, self._virtual[-1] + gap))


def _reset_lock() -> None:
    """The thread that may have held the lock does not exist in a fork."""
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_reset_lock)


def _wait_for_a_tick(after: int) -> None:
    until = monotonic() + 2 * to_seconds(FILE_CLOCK_TICK)
    while clock_gettime_ns(_FILE_CLOCK) <= after and monotonic() < until:
        sleep(0.0005)

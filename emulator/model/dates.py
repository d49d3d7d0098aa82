"""The date at which a run's clocks start."""

from __future__ import annotations

import io
from dataclasses import dataclass, field
from datetime import datetime, timedelta, timezone
from time import time_ns

from emulator.errors import InputError
from emulator.model.units import MICROSECOND, MILLISECOND, SECOND

# Start times are multiples of this, which a float holds exactly. The difference of two clock
# readings then does not depend on the start time.
_GRAIN = SECOND // 64
_UPTIME = 1000 * SECOND
_EPOCH = datetime(1970, 1, 1, tzinfo=timezone.utc)
_LATEST = datetime(2200, 1, 1, tzinfo=timezone.utc)
FILE_CLOCK_TICK = 10 * MILLISECOND  # the coarsest resolution of a file system's timestamps


def now() -> int:
    """Returns a start time that is later than the timestamp of any existing file."""
    return -(-(time_ns() + FILE_CLOCK_TICK) // _GRAIN) * _GRAIN


@dataclass(frozen=True)
class Clocks:
    """What the clocks read when a run begins, in nanoseconds."""

    wall: int
    real: int  # the machine's own wall clock
    monotonic: int = _UPTIME
    file_log: io.BytesIO = field(default_factory=io.BytesIO)  # of file times, for ranks on threads

    @classmethod
    def starting(cls, start_time: int | None = None) -> Clocks:
        if start_time is None:
            return cls(now(), time_ns())
        return cls(start_time, time_ns() - FILE_CLOCK_TICK)


def read_start_time(value: object) -> int | None:
    """Parses a user's start time. A date with no time zone is local, as in Python."""
    if value is None:
        return None
    try:
        text = value.strip().upper().replace("Z", "+00:00") if isinstance(value, str) else None
        moment = value if isinstance(value, datetime) else datetime.fromisoformat(text or "")
        if _EPOCH <= (moment := moment.astimezone(timezone.utc)) < _LATEST:
            return (moment - _EPOCH) // timedelta(microseconds=1) * MICROSECOND // _GRAIN * _GRAIN
    except (ValueError, OverflowError, OSError):
        pass
    raise InputError(
        "the start time must be a date and time from 1970 to 2199, such as "
        f"2026-03-01T09:30:00Z, not {value!r}"
    )


def write_start_time(start_time: int) -> str:
    return (_EPOCH + timedelta(microseconds=start_time // MICROSECOND)).isoformat()

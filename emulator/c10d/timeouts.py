"""Timeouts as torch's bindings take them."""

from __future__ import annotations

from datetime import timedelta

from emulator.model.units import from_seconds

Timeout = timedelta | float  # a float is seconds

NO_TIMEOUT = timedelta()
_MILLISECOND = timedelta(milliseconds=1)


def as_timedelta(timeout: object) -> timedelta:
    """C++ keeps whole milliseconds, and pybind11 converts a float but not an int."""
    if isinstance(timeout, float):
        timeout = timedelta(seconds=timeout)
    if not isinstance(timeout, timedelta):
        raise TypeError(
            f"incompatible function arguments: a timeout is a timedelta or a float, not {timeout!r}"
        )
    return timeout // _MILLISECOND * _MILLISECOND


def nanoseconds(timeout: object) -> int:
    return 0 if timeout == NO_TIMEOUT else from_seconds(as_timedelta(timeout).total_seconds())

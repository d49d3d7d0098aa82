"""Real time, without the time that the user has spent at a debugger's prompt."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from time import monotonic as _monotonic

_stopped_for = 0.0


def monotonic() -> float:
    return _monotonic() - _stopped_for


@contextlib.contextmanager
def stopped() -> Iterator[None]:
    """The time spent in this block does not count."""
    global _stopped_for
    began = _monotonic()
    try:
        yield
    finally:
        _stopped_for += _monotonic() - began

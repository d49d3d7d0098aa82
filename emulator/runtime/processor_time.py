"""The processor time of a rank's own code, for which a real rank would keep the others waiting."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from threading import get_ident
from time import monotonic_ns, process_time_ns, thread_time_ns

from emulator.model.units import MILLISECOND, from_seconds

_REPORT_THRESHOLD = 50 * MILLISECOND


class ProcessorTime:
    """Counts one thread of a rank, and the rank's helpers while it waits for them."""

    def __init__(self) -> None:
        self._thread: int | None = None
        self._depth = self._since = self._used = 0

    def start(self) -> None:
        self._thread, self._since = get_ident(), thread_time_ns()

    def paused(self) -> ProcessorTime:
        """Returns a context manager inside which time is not counted."""
        return self

    def __enter__(self) -> None:
        if self._thread == get_ident():
            if not self._depth:
                self._used += thread_time_ns() - self._since
            self._depth += 1

    def __exit__(self, *error: object) -> None:
        if self._depth and self._thread == get_ident():
            self._depth -= 1
            if not self._depth:
                self._since = thread_time_ns()

    @contextlib.contextmanager
    def waiting_for_helpers(self, is_counted: bool = True) -> Iterator[None]:
        began, before = monotonic_ns(), _used_by_helpers()
        try:
            yield
        finally:
            if is_counted and self._thread is not None and not self._depth:
                self._used += min(_used_by_helpers() - before, monotonic_ns() - began)

    def discount(self, duration: int) -> None:
        """Discounts a polling loop's work: with slower rounds it would only make fewer."""
        self._used -= duration

    def collect(self) -> int:
        """Returns the time used since it was last reported, or 0 while that is short."""
        if self._depth and 0 <= self._used < _REPORT_THRESHOLD:
            return 0
        with self:
            used = max(self._used, 0)
            self._used = used if used < _REPORT_THRESHOLD else 0
            return used - self._used


def _used_by_helpers() -> int:
    """Returns the time of the process's other threads, and of its children that have exited."""
    times = os.times()
    children = from_seconds(times.children_user + times.children_system)
    return process_time_ns() - thread_time_ns() + children

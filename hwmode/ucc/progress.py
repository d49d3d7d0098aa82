"""The thread that drives all groups' requests, and reports them in the order of posting."""

from __future__ import annotations

import ctypes
import functools
import os
import threading
from collections import deque
from collections.abc import Callable
from ctypes import c_void_p
from time import monotonic, sleep

from hwmode.ucc import library

# torch's threads spin. Ranks often outnumber the cores, so these sleep once a wait is long.
_SPIN_SECONDS, _PAUSE_SECONDS = 0.002, 0.0005


def pause(since: float) -> None:
    sleep(_PAUSE_SECONDS) if monotonic() > since + _SPIN_SECONDS else os.sched_yield()


class Request:
    def __init__(self, handle: c_void_p, context: int, when_ended: Callable[[int], None]) -> None:
        self.handle, self.context, self.when_ended = handle, context, when_ended
        self._own_status = ctypes.cast(handle, ctypes.POINTER(ctypes.c_int)).contents
        self.error = 0  # as the progress call gave it

    @property
    def status(self) -> int:
        return self.error or self._own_status.value


class ProgressThread:
    def __init__(self) -> None:
        self._requests: deque[Request] = deque()
        self._has_requests = threading.Event()
        self._thread = threading.Thread(target=self._serve, name="ucc-progress", daemon=True)
        self._thread.start()

    def add(self, request: Request) -> None:
        self._requests.append(request)
        self._has_requests.set()

    def _serve(self) -> None:
        while self._has_requests.wait():
            self._has_requests.clear()
            self.drive_until(lambda: not self._requests)

    def drive_until(self, is_done: Callable[[], bool]) -> None:
        """Does nothing on other threads. On this one, a future's callback may wait for more."""
        since = monotonic()
        while threading.current_thread() is self._thread and not is_done():
            if self._requests and self._requests[0].status <= 0:
                self._end(self._requests.popleft())
                since = monotonic()
            else:
                self._progress()
                pause(since)

    def _progress(self) -> None:
        """A reduction that times out reports success, and only the progress call has the error."""
        running = [request for request in self._requests.copy() if request.status > 0]
        for context in {request.context for request in running}:
            if (error := library.load().ucc_context_progress(c_void_p(context))) < 0:
                own = [request for request in running if request.context == context]
                next((request for request in own if request.status <= 0), own[0]).error = error

    @staticmethod
    def _end(request: Request) -> None:
        if (status := request.status) >= 0:  # otherwise a late message may still be written to it
            library.load().ucc_collective_finalize(request.handle)
        request.when_ended(status)


_starting = threading.Lock()
_only_thread = functools.cache(ProgressThread)


def progress_thread() -> ProgressThread:
    with _starting:
        return _only_thread()


def keep_going_until(is_done: Callable[[], bool]) -> None:
    if _only_thread.cache_info().currsize:
        _only_thread().drive_until(is_done)

"""A process's UCC context, and the thread that drives its requests."""

from __future__ import annotations

import collections
import ctypes
import functools
import os
import threading
from collections.abc import Callable
from ctypes import byref, c_uint, c_void_p
from time import monotonic, sleep

from emulator.backends.ucc.errors import failed_to
from hwmode.ucc import abi, library

# torch's threads spin. Ranks often outnumber the cores, so these sleep once a wait is long.
_SPIN_SECONDS, _PAUSE_SECONDS = 0.002, 0.0005

WhenEnded = Callable[[int], None]  # takes the status


def check(status: int, action: str) -> None:
    if status < 0:
        raise RuntimeError(failed_to(action, status, library.describe(status)))


class Context:
    """All groups share it, as under torch. It has no out-of-band exchange of its own, unlike
    torch's, so each team exchanges its addresses and any group may be the first.
    """

    def __init__(self) -> None:
        ucc = self._ucc = library.load()
        config, lib, self.handle = c_void_p(), c_void_p(), c_void_p()
        major, minor = c_uint(), c_uint()
        ucc.ucc_get_version(byref(major), byref(minor), byref(c_uint()))
        check(ucc.ucc_lib_config_read(b"TORCH", None, byref(config)), "read UCC lib config")
        threads = abi.LibParams(abi.LIB_THREAD_MODE, abi.THREAD_MULTIPLE)
        status = ucc.ucc_init_version(major, minor, byref(threads), config, byref(lib))
        ucc.ucc_lib_config_release(config)
        check(status, "init UCC lib")
        check(ucc.ucc_context_config_read(lib, None, byref(config)), "read UCC context config")
        shared = abi.ContextParams(abi.CONTEXT_TYPE, abi.SHARED_CONTEXT)
        status = ucc.ucc_context_create(lib, byref(shared), config, byref(self.handle))
        ucc.ucc_context_config_release(config)
        check(status, "create UCC context")
        self._requests: collections.deque[tuple[c_void_p, WhenEnded]] = collections.deque()
        self._posted = threading.Semaphore(0)
        threading.Thread(target=self._end_requests, name="ucc-progress", daemon=True).start()

    def progress_until(self, test: Callable[[], int]) -> int:
        """Returns the first status that is not "in progress"."""
        patience = monotonic() + _SPIN_SECONDS
        while (status := test()) > 0:
            self._ucc.ucc_context_progress(self.handle)
            sleep(_PAUSE_SECONDS) if monotonic() > patience else os.sched_yield()
        return status

    def post(self, team: c_void_p, args: abi.CollectiveArgs, when_ended: WhenEnded) -> None:
        ucc, request = self._ucc, c_void_p()
        check(ucc.ucc_collective_init(byref(args), byref(request), team), "init collective")
        check(ucc.ucc_collective_post(request), "post collective")
        self._requests.append((request, when_ended))
        self._posted.release()

    def _end_requests(self) -> None:
        """As in torch, requests are reported in the order of posting, whatever their group."""
        while self._posted.acquire():
            self._end(*self._requests.popleft())

    def _end(self, request: c_void_p, when_ended: WhenEnded) -> None:
        field = ctypes.cast(request, ctypes.POINTER(ctypes.c_int)).contents
        status = self.progress_until(lambda: field.value)
        self._ucc.ucc_collective_finalize(request)
        when_ended(status)


_making = threading.Lock()
_only_context = functools.cache(Context)


def shared_context() -> Context:
    with _making:
        return _only_context()

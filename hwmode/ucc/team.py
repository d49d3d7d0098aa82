"""The UCC library's objects for one group."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from ctypes import byref, c_uint, c_void_p
from time import monotonic

from emulator.backends.ucc.errors import failed_to
from hwmode.ucc import abi, library
from hwmode.ucc.out_of_band import StoreAllGather
from hwmode.ucc.progress import Request, pause, progress_thread


def _check(status: int, action: str) -> None:
    if status < 0:
        raise RuntimeError(failed_to(action, status, library.describe(status)))


@functools.cache
def _initialised_library() -> c_void_p:
    ucc, config, lib, major, minor = library.load(), c_void_p(), c_void_p(), c_uint(), c_uint()
    ucc.ucc_get_version(byref(major), byref(minor), byref(c_uint()))
    _check(ucc.ucc_lib_config_read(b"TORCH", None, byref(config)), "read UCC lib config")
    threads = abi.LibParams(abi.LIB_THREAD_MODE, abi.THREAD_MULTIPLE)
    status = ucc.ucc_init_version(major, minor, byref(threads), config, byref(lib))
    ucc.ucc_lib_config_release(config)
    _check(status, "init UCC lib")
    return lib


class Team:
    """Making one blocks until all members have come.

    Each has a context of its own. torch shares the first group's, which knows only the members of
    that group.
    """

    def __init__(self, exchange: StoreAllGather) -> None:
        self._ucc, self._exchange = library.load(), exchange  # the library keeps its callbacks
        self._context = self._create_context()
        self._handle = self._create_team(self._context)
        self._unfinished: set[object] = set()  # the requests in flight, and those that failed

    def _create_context(self) -> c_void_p:
        ucc, lib, oob = self._ucc, _initialised_library(), self._exchange.callbacks
        config, context = c_void_p(), c_void_p()
        _check(ucc.ucc_context_config_read(lib, None, byref(config)), "read UCC context config")
        ucc.ucc_context_config_modify(config, None, b"ESTIMATED_NUM_EPS", b"%d" % oob.n_oob_eps)
        params = abi.ContextParams(abi.CONTEXT_TYPE | abi.CONTEXT_OOB, abi.SHARED_CONTEXT, oob=oob)
        status = ucc.ucc_context_create(lib, byref(params), config, byref(context))
        ucc.ucc_context_config_release(config)
        self._exchange.raise_any_error()
        _check(status, "create UCC context")
        return context

    def _create_team(self, context: c_void_p) -> c_void_p:
        ucc, oob, team, since = self._ucc, self._exchange.callbacks, c_void_p(), monotonic()
        mask = abi.TEAM_EP | abi.TEAM_EP_RANGE | abi.TEAM_OOB
        params = abi.TeamParams(mask, ep=oob.oob_ep, oob=oob)
        status = ucc.ucc_team_create_post(byref(context), 1, byref(params), byref(team))
        _check(status, "post team create")
        while (status := ucc.ucc_team_create_test(team)) == abi.IN_PROGRESS:
            self._exchange.check_the_deadline()
            ucc.ucc_context_progress(context)
            pause(since)
        self._exchange.raise_any_error()
        _check(status, "create UCC team")
        return team

    def post(self, args: abi.CollectiveArgs, when_ended: Callable[[int], None]) -> None:
        def end(status: int) -> None:
            if status >= 0:
                self._unfinished.remove(request)
            when_ended(status)

        ucc, handle = self._ucc, c_void_p()
        _check(ucc.ucc_collective_init(byref(args), byref(handle), self._handle), "init collective")
        _check(ucc.ucc_collective_post(handle), "post collective")
        self._unfinished.add(request := Request(handle, self._context.value or 0, end))
        progress_thread().add(request)

    def close(self) -> None:
        """Frees its sockets and shared memory on another thread, as a dead peer may hold that up.

        With a request that is in flight or has failed, they stay until the process ends.
        """
        if not self._unfinished:
            self._exchange.stop_waiting()
            threading.Thread(target=self._destroy, name="ucc-close", daemon=True).start()

    def _destroy(self) -> None:
        while self._ucc.ucc_team_destroy(self._handle) == abi.IN_PROGRESS:
            pause(0)
        self._ucc.ucc_context_destroy(self._context)

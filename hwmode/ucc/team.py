"""The UCC library's objects for one group, and the thread that drives all groups' requests."""

from __future__ import annotations

import ctypes
import functools
import os
import queue
import threading
from collections.abc import Callable
from ctypes import byref, c_uint, c_void_p
from time import monotonic, sleep

from emulator.backends.ucc.errors import failed_to
from hwmode.ucc import abi, library
from hwmode.ucc.out_of_band import StoreAllGather

# torch's threads spin. Ranks often outnumber the cores, so these sleep once a wait is long.
_SPIN_SECONDS, _PAUSE_SECONDS = 0.002, 0.0005

WhenEnded = Callable[[int], None]  # takes the status


def _check(status: int, action: str) -> None:
    if status < 0:
        raise RuntimeError(failed_to(action, status, library.describe(status)))


def _pause(since: float) -> None:
    sleep(_PAUSE_SECONDS) if monotonic() > since + _SPIN_SECONDS else os.sched_yield()


class _Process:
    """What all groups share. As in torch, requests are reported in the order of posting."""

    def __init__(self) -> None:
        ucc, config, major, minor = library.load(), c_void_p(), c_uint(), c_uint()
        ucc.ucc_get_version(byref(major), byref(minor), byref(c_uint()))
        _check(ucc.ucc_lib_config_read(b"TORCH", None, byref(config)), "read UCC lib config")
        self.lib, threads = c_void_p(), abi.LibParams(abi.LIB_THREAD_MODE, abi.THREAD_MULTIPLE)
        status = ucc.ucc_init_version(major, minor, byref(threads), config, byref(self.lib))
        ucc.ucc_lib_config_release(config)
        _check(status, "init UCC lib")
        self.contexts: list[c_void_p] = []
        self.requests: queue.SimpleQueue[tuple[c_void_p, WhenEnded]] = queue.SimpleQueue()
        self._failed: list[WhenEnded] = []
        threading.Thread(target=self._end_requests, name="ucc-progress", daemon=True).start()

    def progress(self) -> int:
        """Returns the error of any request that has just failed."""
        return min(int(library.load().ucc_context_progress(each)) for each in self.contexts)

    def _end_requests(self) -> None:
        while True:
            self._end(*self.requests.get())

    def _end(self, request: c_void_p, when_ended: WhenEnded) -> None:
        """torch heeds the progress call too, and a reduction's timeout shows nowhere else."""
        own, since = ctypes.cast(request, ctypes.POINTER(ctypes.c_int)).contents, monotonic()
        while (status := own.value) > 0 and (status := self.progress()) >= 0:
            _pause(since)
        if status >= 0:
            library.load().ucc_collective_finalize(request)
        else:  # a late message may still be written to the request and to its tensors
            self._failed.append(when_ended)
        when_ended(status)


_starting = threading.Lock()
_the_process = functools.cache(_Process)


class Team:
    """Making one blocks until all members have come. It lasts until the process ends.

    Each has a context of its own. torch shares the first group's, which knows only the members of
    that group.
    """

    def __init__(self, exchange: StoreAllGather) -> None:
        self._ucc, self._exchange = library.load(), exchange  # the library keeps its callbacks
        with _starting:
            self._process = _the_process()
        context = self._create_context()
        self._process.contexts.append(context)
        self._handle = self._create_team(context)

    def _create_context(self) -> c_void_p:
        ucc, lib, oob = self._ucc, self._process.lib, self._exchange.callbacks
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
            ucc.ucc_context_progress(context)
            _pause(since)
        self._exchange.raise_any_error()
        _check(status, "create UCC team")
        return team

    def post(self, args: abi.CollectiveArgs, when_ended: WhenEnded) -> None:
        ucc, request = self._ucc, c_void_p()
        _check(
            ucc.ucc_collective_init(byref(args), byref(request), self._handle), "init collective"
        )
        _check(ucc.ucc_collective_post(request), "post collective")
        self._process.requests.put((request, when_ended))

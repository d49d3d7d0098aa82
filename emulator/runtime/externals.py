"""Noticing what a rank may be waiting for outside the job: a child, a path or a port."""

from __future__ import annotations

import builtins
import contextlib
import errno
import io
import os
import socket
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from emulator.comm.protocol import External, ExternalKind
from emulator.model.source import Origin, origin
from emulator.runtime.children.helpers import Helpers
from emulator.runtime.current_rank import driving
from emulator.runtime.patches import Patches
from emulator.runtime.polling import BusyLoop
from emulator.runtime.rank import Rank
from emulator.runtime.thread_order import Ordering

_MOST_MISSES = 16
_NOBODY_LISTENS = (errno.ECONNREFUSED, errno.ENOENT)


class _Miss(NamedTuple):
    activity: int  # the rank's activity count at the time
    counts_immediately: bool


class ExternalWaits:
    """The paths and ports that a thread has failed to find, and may be sleeping to wait for."""

    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self._helpers = rank.part(Helpers)
        self._loop = BusyLoop(rank)
        self._missing: dict[External, _Miss] = {}  # since the last sleep
        self._missing_before: dict[External, _Miss] = {}

    def record_miss(self, external: External, counts_immediately: bool) -> bool:
        """Returns whether the miss is a repeat. Most misses are incidental, and count only then."""
        is_repeated = external in self._missing
        self._missing[external] = _Miss(self._rank.activity, counts_immediately)
        if len(self._missing) > _MOST_MISSES:
            del self._missing[next(iter(self._missing))]
        return is_repeated

    def charge_failed_poll(self) -> None:
        """Lets virtual time pass, and other ranks run, in a loop that polls without sleeping."""
        if self._loop.charge() and (due := self._loop.collect()):
            self.sleep(due)

    def sleep(self, duration: int) -> None:
        """Carries out a program's sleep, which may be waiting for something in real time."""
        self._rank.sleep(duration, self.awaited())
        if self._rank.has_had_threads:
            self._rank.thread.part(Ordering).may_have_polled()

    def awaited(self) -> list[External]:
        """Returns what the sleep that now begins may be waiting for."""
        missing = list(filter(self._is_awaited, self._missing))
        self._missing, self._missing_before = {}, self._missing
        return missing + self._helpers.children()

    def _is_awaited(self, external: External) -> bool:
        miss, before = self._missing[external], self._missing_before.get(external)
        if before is None:
            return miss.counts_immediately and miss.activity == self._rank.activity
        # A program that lists a folder between its collectives is more likely tidying up.
        return external.kind is not ExternalKind.FOLDER or before.activity == self._rank.activity


def _record_missing_path(path: object, kind: ExternalKind = ExternalKind.PATH) -> None:
    if not isinstance(path, str | bytes | os.PathLike) or (rank := driving()) is None:
        return
    frame: Any = sys._getframe(3)  # skips the watcher below and its StandIn
    while frame and (source := origin(frame.f_code.co_filename)) is Origin.STDLIB:
        frame = frame.f_back
    if frame and source is not Origin.DRYRANK:
        is_likely_awaited = source is Origin.USER and kind is ExternalKind.PATH
        externals = rank.thread.part(ExternalWaits)
        is_repeated = externals.record_miss(External(kind, _absolute(path)), is_likely_awaited)
        if is_repeated and source is not Origin.TORCH:  # torch's lookups vary with its caches
            externals.charge_failed_poll()


def _absolute(path: str | bytes | os.PathLike[Any]) -> str:
    """The engine may have a different working folder."""
    with contextlib.suppress(OSError):
        path = os.path.abspath(path)
    return os.fsdecode(path)


def _watch_path(real: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    try:
        result = real(*args, **kwargs)
    except FileNotFoundError as error:
        _record_missing_path(error.filename)
        raise
    if result is False and args:  # from os.access
        _record_missing_path(args[0])
    return result


def _watch_folder(real: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    _record_missing_path(args[0] if args else os.curdir, ExternalKind.FOLDER)
    return real(*args, **kwargs)


def _record_closed_port(address: object) -> None:
    if rank := driving():
        name = ":".join(map(str, address[:2])) if isinstance(address, tuple) else str(address)
        externals = rank.thread.part(ExternalWaits)
        if externals.record_miss(External(ExternalKind.PORT, name), counts_immediately=True):
            externals.charge_failed_poll()


def _connect(real: Callable[..., int | None], connection: object, address: object) -> int | None:
    try:
        code = real(connection, address)
    except OSError as error:
        if error.errno in _NOBODY_LISTENS:
            _record_closed_port(address)
        raise
    if code in _NOBODY_LISTENS:  # from connect_ex
        _record_closed_port(address)
    return code


def install(patches: Patches) -> None:
    for name in ("stat", "lstat", "access"):
        patches.stand_in(os, name, _watch_path)
    for owner in (builtins, io, os):
        patches.stand_in(owner, "open", _watch_path)
    for name in ("listdir", "scandir"):
        patches.stand_in(os, name, _watch_folder)
    for name in ("connect", "connect_ex"):
        patches.wrap(socket.socket, name, _connect)

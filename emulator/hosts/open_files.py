"""The files that the caller has open for writing. A fork copies their buffers."""

from __future__ import annotations

import builtins
import contextlib
import fcntl
import gc
import io
import os
import stat
import weakref
from collections.abc import Iterator
from typing import Any

Identity = tuple[int, int]  # a file's device and inode

_BUFFERED = (io.BufferedWriter, io.BufferedRandom)
_KINDS = (io.TextIOWrapper, *_BUFFERED)

_files: list[weakref.ref[Any]] = []
_searched: set[tuple[int, ...]] = set()  # the descriptors that were open at the last search


def find() -> None:
    """To search all objects takes tens of milliseconds, so it waits until a file is opened."""
    descriptors = _writable_descriptors()
    if descriptors <= _searched and all(_descriptor_of(it()) is not None for it in _files):
        return
    numbers = {number for number, *_ in descriptors}
    kinds = {each for kind in _KINDS for each in (kind, *kind.__subclasses__())}
    found = (it for it in gc.get_objects() if type(it) in kinds)
    _files[:] = [weakref.ref(it) for it in found if _descriptor_of(it) in numbers]
    _searched.clear()
    _searched.update(descriptors)


def flush() -> None:
    for reference in _files:
        if (file := reference()) is not None:
            with contextlib.suppress(OSError, ValueError):
                file.flush()


def identities() -> frozenset[Identity]:
    return frozenset((device, inode) for _, device, inode in _writable_descriptors())


@contextlib.contextmanager
def appending_to(files: frozenset[Identity]) -> Iterator[None]:
    """For importing a module again, which would truncate the log that it opened for the caller."""
    real_open = builtins.open

    def open_(file: Any, mode: str = "r", *args: Any, **options: Any) -> Any:
        with contextlib.suppress(OSError, TypeError, ValueError):
            if "w" in mode and ((status := os.stat(file)).st_dev, status.st_ino) in files:
                mode = mode.replace("w", "a")
        return real_open(file, mode, *args, **options)

    saved = [(owner, owner.open) for owner in (builtins, io)]
    for owner, _ in saved:
        vars(owner)["open"] = open_
    try:
        yield
    finally:
        files = frozenset()  # a module may have kept the function
        for owner, original in saved:
            vars(owner)["open"] = original


def _writable_descriptors() -> set[tuple[int, ...]]:
    """Of regular files only: to flush a pipe could block."""
    found: set[tuple[int, ...]] = set()
    for number in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):
            status, access = os.fstat(number), fcntl.fcntl(number, fcntl.F_GETFL) & os.O_ACCMODE
            if stat.S_ISREG(status.st_mode) and access != os.O_RDONLY:
                found.add((number, status.st_dev, status.st_ino))
    return found


def _descriptor_of(file: Any) -> int | None:
    """None if it is closed, or compresses: several processes cannot add to one such stream."""
    with contextlib.suppress(OSError, ValueError, AttributeError):
        binary = file.buffer if isinstance(file, io.TextIOWrapper) else file
        raw = binary.raw if isinstance(binary, _BUFFERED) else binary
        return raw.fileno() if isinstance(raw, io.FileIO) else None
    return None

"""The files that the caller has open for writing, whose buffers a fork would duplicate."""

from __future__ import annotations

import builtins
import contextlib
import fcntl
import gc
import io
import os
import stat
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from emulator.runtime.patches import Patches

Identity = tuple[int, int]  # a file's device and inode

_BUFFERED = (io.BufferedWriter, io.BufferedRandom)
_KINDS = (io.TextIOWrapper, *_BUFFERED)

_files: list[weakref.ref[Any]] = []
_searched: set[tuple[int, ...]] = set()  # the descriptors that were open at the last search


def find() -> None:
    """Finds the file objects. Searching takes tens of milliseconds, so only changes trigger it."""
    descriptors = _writable_descriptors()
    if descriptors <= _searched and all(_descriptor_of(ref()) is not None for ref in _files):
        return
    numbers = {number for number, *_ in descriptors}
    kinds = {subclass for kind in _KINDS for subclass in (kind, *kind.__subclasses__())}
    found = (file for file in gc.get_objects() if type(file) in kinds)
    _files[:] = [weakref.ref(file) for file in found if _descriptor_of(file) in numbers]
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
    """Opens these files for appending, so that a module's second import keeps its log intact."""

    def open_(
        real: Callable[..., Any], /, file: Any, mode: str = "r", *args: Any, **kw: Any
    ) -> Any:
        with contextlib.suppress(OSError, TypeError, ValueError):
            if "w" in mode and ((status := os.stat(file)).st_dev, status.st_ino) in files:
                mode = mode.replace("w", "a")
        return real(file, mode, *args, **kw)

    with Patches() as patches:
        for owner in (builtins, io):
            patches.stand_in(owner, "open", open_)
        try:
            yield
        finally:
            files = frozenset()  # a module may keep `open_`, which must then change nothing


def _writable_descriptors() -> set[tuple[int, ...]]:
    """Returns the number, device and inode of each regular file. Flushing a pipe could block."""
    found: set[tuple[int, ...]] = set()
    for number in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):
            status, access = os.fstat(number), fcntl.fcntl(number, fcntl.F_GETFL) & os.O_ACCMODE
            if stat.S_ISREG(status.st_mode) and access != os.O_RDONLY:
                found.add((number, status.st_dev, status.st_ino))
    return found


def _descriptor_of(file: Any) -> int | None:
    """Returns None for a closed file, or a compressed one, which processes cannot share."""
    with contextlib.suppress(OSError, ValueError, AttributeError):
        binary = file.buffer if isinstance(file, io.TextIOWrapper) else file
        raw = binary.raw if isinstance(binary, _BUFFERED) else binary
        return raw.fileno() if isinstance(raw, io.FileIO) else None
    return None

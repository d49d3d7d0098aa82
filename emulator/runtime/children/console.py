"""Passing the command's own stdout and stderr to a child that may outlive the run.

A rank's streams go to files, which nobody reads once the run is over.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

from emulator.model.job import OpenFile

_shared: list[int] = []
_captured: dict[int, OpenFile] = {}  # in a rank: the capture file behind each descriptor


@contextlib.contextmanager
def sharing() -> Iterator[tuple[OpenFile, ...]]:
    """Yields duplicates of stdout and stderr, which interpreters started in the block inherit."""
    with contextlib.suppress(OSError):  # one may be closed
        _shared.extend(map(os.dup, (1, 2)))
    try:
        yield tuple(map(OpenFile.of, _shared)) if len(_shared) == 2 else ()
    finally:
        while _shared:
            os.close(_shared.pop())


def shared_descriptors() -> list[int]:
    return list(_shared)


def keep_from_children(console: tuple[OpenFile, ...]) -> None:
    """Stops children inheriting the duplicates, which would keep the command's pipe open."""
    for file in filter(OpenFile.is_still_open, console):
        os.set_inheritable(file.fd, False)


def record_capture_file(fd: int) -> None:
    _captured[fd] = OpenFile.of(fd)


def descriptor_for(fd: int, console: tuple[OpenFile, ...]) -> int | None:
    """Returns the console's descriptor for a stream, or None if the rank has redirected it."""
    own, shared = _captured.get(fd), console[fd - 1]
    return shared.fd if own and own.is_still_open() and shared.is_still_open() else None

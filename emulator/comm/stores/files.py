"""The real file of a FileStore. It holds no keys, but one byte for each time that it was opened."""

from __future__ import annotations

import contextlib
import os

from emulator.backends.stores import ErrorReply


def open_file(path: str) -> ErrorReply | None:
    """The file keeps its time, which tells it from a new file of that name."""
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
    except OSError as error:
        return ErrorReply("DistStoreError", f"open({path}): {error.strerror}")
    with contextlib.suppress(OSError), open(descriptor, "wb", buffering=0) as file:
        before = os.fstat(descriptor)
        file.write(b"\0")
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    return None


def times_opened(path: str) -> int:
    with contextlib.suppress(OSError):
        return os.path.getsize(path)
    return 0


def remove(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)


def mark_abandoned(path: str) -> None:
    os.utime(path, (0, 0))


def is_abandoned(path: str) -> bool:
    return os.path.exists(path) and os.path.getmtime(path) == 0

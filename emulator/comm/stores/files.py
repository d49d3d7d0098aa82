"""The real file of a FileStore. It holds no keys, but one line for each time that it was opened."""

from __future__ import annotations

import contextlib
import io
import os

from emulator.backends.stores import ErrorReply

_MARK = b"dryrank\n"


def open_file(path: str) -> ErrorReply | None:
    """The file keeps its time, which tells it from a new file of that name."""
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
    except OSError as error:
        return ErrorReply("DistStoreError", f"open({path}): {error.strerror}")
    with contextlib.suppress(OSError), open(descriptor, "wb", buffering=0) as file:
        before = os.fstat(descriptor)
        file.write(_MARK)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    return None


def times_opened(path: str) -> int:
    with contextlib.suppress(OSError):
        return os.path.getsize(path) // len(_MARK)
    return 0


def is_intact(path: str) -> bool:
    """Whether a store wrote the file last, and the program has not emptied or replaced it."""
    with contextlib.suppress(OSError), io.FileIO(path) as file:
        file.seek(-len(_MARK), os.SEEK_END)
        return file.read() == _MARK
    return False


def remove(path: str) -> None:
    """A store's end may be reported late, when the program has put a file of its own there."""
    with contextlib.suppress(OSError):
        if is_intact(path):
            os.unlink(path)

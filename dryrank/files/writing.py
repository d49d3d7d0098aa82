"""Writing files so that a reader sees the old one or the new one, never a part."""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Iterable
from pathlib import Path

from emulator.errors import InputError

Content = bytes | Iterable[bytes]


def standard_stream_of(status: os.stat_result) -> int | None:
    """Returns the descriptor of stdout or stderr, if the shell has redirected it to this file."""
    for fd in (1, 2):
        with contextlib.suppress(OSError):
            if os.path.samestat(status, os.fstat(fd)):
                return fd
    return None


def write_atomically(path: str | os.PathLike[str], data: Content) -> None:
    """A file that is replaced keeps its mode, and its owner where that is allowed."""
    pieces = [data] if isinstance(data, bytes) else data
    old = os.stat(path) if os.path.exists(path) else None
    stream = old and standard_stream_of(old)
    if stream or (old and not stat.S_ISREG(old.st_mode)):
        with open(os.dup(stream) if stream else path, "wb") as file:
            file.writelines(pieces)
        return
    target = Path(path).resolve()
    temporary = target.with_name(f".{target.name[:40]}.{os.getpid()}.tmp")
    try:
        with temporary.open("wb") as file:
            if old is not None:
                with contextlib.suppress(OSError):
                    os.fchown(file.fileno(), old.st_uid, old.st_gid)
                with contextlib.suppress(OSError):  # some file systems have no modes
                    os.fchmod(file.fileno(), stat.S_IMODE(old.st_mode))
            file.writelines(pieces)
        temporary.replace(target)
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


def write_output(file: str | Path, data: Content) -> None:
    """Writes a file that the user named, so a failure is an InputError."""
    try:
        write_atomically(file, data)
    except OSError as error:
        raise InputError(f"{file}: {error.strerror}") from None

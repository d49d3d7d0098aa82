"""Writing files so that a reader sees the old one or the new one, never a part."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path

from emulator.errors import InputError

Content = bytes | Iterable[bytes]


def _write(path: Path, data: Content) -> None:
    with path.open("wb") as file:
        file.writelines([data] if isinstance(data, bytes) else data)


def write_atomically(path: str | os.PathLike[str], data: Content) -> None:
    target = Path(path)
    if target.exists() and not target.is_file():
        _write(target, data)  # /dev/stdout, or a pipe
        return
    target = target.resolve()
    draft = target.with_name(f".{target.name[:40]}.{os.getpid()}.tmp")
    try:
        _write(draft, data)
        draft.replace(target)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def write_for_the_user(file: str | Path, data: Content) -> None:
    try:
        write_atomically(file, data)
    except OSError as error:
        raise InputError(f"{file}: {error.strerror}") from None


def check_writable(file: str, flag: str) -> None:
    """Before the run, so that its result is not lost."""
    path = Path(file)
    try:
        is_folder = path.is_dir()
    except OSError as error:
        raise InputError(f"{file}: {error.strerror}") from None
    if is_folder:
        raise InputError(f"{file}: is a folder; {flag} takes a file's name")
    if not path.parent.is_dir():
        raise InputError(f"{file}: there is no folder {path.parent}")
    if not os.access(path if path.exists() and not path.is_file() else path.parent, os.W_OK):
        raise InputError(f"{file}: permission denied")

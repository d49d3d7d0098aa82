"""The code of modules that each rank must run itself, read or compiled once for all of them."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Mapping
from importlib.machinery import SourceFileLoader
from types import CodeType

from emulator.runtime.patches import hide_own_frames

_read = SourceFileLoader.get_code
_kept: dict[str, tuple[tuple[int, int], CodeType | None]] = {}  # by path, with the file's version


def keep(sources: Mapping[str, str]) -> None:
    """Takes each module's path, and serves its code to this process and its forks from now on."""
    for name, path in sources.items():
        if name not in sys.modules:
            with contextlib.suppress(Exception):  # the rank will raise it
                _kept[path] = _version(path), SourceFileLoader(name, path).get_code(name)
    if _kept:
        SourceFileLoader.get_code = _get_code  # type: ignore[assignment]


def _version(path: str) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_mtime_ns, status.st_size


def _get_code(loader: SourceFileLoader, fullname: str) -> CodeType | None:
    try:
        # A subclass may compile the source in its own way.
        if type(loader) is SourceFileLoader and loader.path in _kept:
            version, code = _kept[loader.path]
            if version == _version(loader.path):
                return code
        return _read(loader, fullname)
    except Exception as error:
        hide_own_frames(error)
        raise

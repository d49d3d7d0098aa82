"""Having the system deny a thread, and all that it starts, any change outside some folders.

Python's functions are turned to the run's tree. This stops native code and commands.
"""

from __future__ import annotations

import ctypes
import errno
import json
import os
import struct
import sys
from collections.abc import Sequence
from posix import open as open_descriptor
from typing import Any

_libc = ctypes.CDLL(None)

# Landlock's system calls have these numbers on every architecture.
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION = _PATH_BENEATH = 1
_PR_SET_NO_NEW_PRIVS = 38
_WRITE_FILE, _REMOVE_DIR, _REMOVE_FILE, _MAKE_DIR, _MAKE_REG = 2, 1 << 4, 1 << 5, 1 << 7, 1 << 8
_MAKE_FIFO, _MAKE_SYM, _REFER, _TRUNCATE = 1 << 10, 1 << 12, 1 << 13, 1 << 14
_CHANGES = _WRITE_FILE | _REMOVE_DIR | _REMOVE_FILE | _MAKE_DIR | _MAKE_REG | _MAKE_FIFO | _MAKE_SYM

# Audit events, with the arguments that are the paths which they change.
_FOLLOW_LINKS = dict.fromkeys(("open", "os.truncate", "os.chmod"), slice(1))
_EVENTS = (
    _FOLLOW_LINKS | dict.fromkeys(("os.remove", "os.rmdir"), slice(1)) | {"os.rename": slice(2)}
)
_LONGEST_PATH = 4096


def confine_to(folders: Sequence[str]) -> bool:
    """It cannot be undone. Returns False if the system has no way to do it."""
    if sys.platform == "darwin":
        return _enter_sandbox(folders)
    return sys.platform == "linux" and _enter_landlock(folders)


def watch_python(folders: Sequence[str]) -> None:
    """Where the system can't confine, this stops the built-in functions that no patch reaches."""
    allowed = tuple(f"{folder}/" for folder in folders)

    def audit(event: str, args: tuple[Any, ...]) -> None:
        if event in _EVENTS and (event != "open" or args[2] & (os.O_WRONLY | os.O_RDWR)):
            for path in (it for it in args[_EVENTS[event]] if not isinstance(it, int)):
                folder, name = os.path.split(os.fsdecode(path))
                place = f"{_resolved(folder or os.curdir)}/{name}"
                if not (_resolved(place) if event in _FOLLOW_LINKS else place).startswith(allowed):
                    raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), path)

    sys.addaudithook(audit)


def _resolved(path: str) -> str:
    """Python's own function would see the overlay."""
    buffer = ctypes.create_string_buffer(_LONGEST_PATH)
    return os.fsdecode(buffer.value) if _libc.realpath(os.fsencode(path), buffer) else path


def _enter_sandbox(folders: Sequence[str]) -> bool:
    allowed = " ".join(f"(subpath {json.dumps(it, ensure_ascii=False)})" for it in folders)
    profile = f"(version 1) (allow default) (deny file-write*) (allow file-write* {allowed})"
    error = ctypes.c_char_p()
    return not _libc.sandbox_init(os.fsencode(profile), ctypes.c_uint64(), ctypes.byref(error))


def _call(*args: int | bytes | None) -> int:
    return int(_libc.syscall(*(ctypes.c_long(it) if type(it) is int else it for it in args)))


def _enter_landlock(folders: Sequence[str]) -> bool:
    # The first version forbids every move from one folder to another, within the tree too.
    if (version := _call(_CREATE_RULESET, None, 0, _ASK_VERSION)) < 2:
        return False
    rights = _CHANGES | _REFER | (_TRUNCATE if version > 2 else 0)
    if (ruleset := _call(_CREATE_RULESET, struct.pack("Q", rights), 8, 0)) < 0:
        return False
    for folder in folders:
        try:
            opened = open_descriptor(folder, os.O_PATH)
        except OSError:
            continue  # another run has ended
        _call(_ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", rights, opened), 0)
        os.close(opened)
    _libc.prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    has_succeeded = _call(_RESTRICT_SELF, ruleset, 0) == 0
    os.close(ruleset)
    return has_succeeded

"""Which of Python's audit events would change something outside the process."""

from __future__ import annotations

import os
from typing import Any

from emulator.model import open_flags

_CHANGES = frozenset(
    {f"os.{name}" for name in ("remove", "rename", "rmdir", "link", "symlink", "truncate")}
    | {f"os.{name}" for name in ("chmod", "chown", "utime", "setxattr", "removexattr", "lockf")}
    | {f"os.{name}" for name in ("fork", "forkpty", "exec", "posix_spawn", "system", "kill")}
    | {f"socket.{name}" for name in ("connect", "sendto", "sendmsg", "getaddrinfo")}
    | {"os.killpg", "subprocess.Popen", "fcntl.flock", "fcntl.lockf", "sqlite3.connect"}
)


def reaches_outside(event: str, args: tuple[Any, ...]) -> bool:
    if event == "open":
        path, _, flags = args
        return bool(flags & open_flags.WRITING) and not isinstance(path, int) and path != os.devnull
    if event == "os.mkdir":
        return not os.path.isdir(args[0])
    if event == "socket.bind":  # a port is free again when the process ends
        return not isinstance(args[1], tuple)
    return event in _CHANGES

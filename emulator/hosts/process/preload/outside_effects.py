"""Which of Python's audit events would change something outside the process."""

from __future__ import annotations

import os
from typing import Any

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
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
        return bool(flags & _WRITING) and not isinstance(path, int) and path != os.devnull
    if event == "os.mkdir":
        return not os.path.isdir(args[0])
    if event == "socket.bind":  # a port is free again when the process ends
        return not isinstance(args[1], tuple)
    return event in _CHANGES

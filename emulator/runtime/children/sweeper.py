"""The sweeper: a process that ends a run's processes if dryrank is killed before it can do so.

No signal handler can do that, and a rank that is stuck in native code notices nothing. So a shell
reads the list of the processes from a pipe. A run that ends in order kills the shell. If the pipe
closes first, the shell gives the list to `descendants.end_abandoned`.
"""

from __future__ import annotations

import contextlib
import json
import os
import signal
import sys
from _thread import RLock
from collections.abc import Iterator
from os import kill, posix_spawn, waitpid  # the originals, which no seam sees

# Only built-in commands, so that the shell has no child of its own while it waits.
_SHELL = """trap '' HUP INT TERM; list=
while read -r line; do list="$list$line,"; done
printf '[%snull]' "$list" | "$@"
"""
_BOOT = (
    "import json, sys; sys.path[:] = sys.argv[1:]; "
    "from emulator.runtime.children.descendants import end_abandoned; "
    "end_abandoned(json.load(sys.stdin)[:-1])"
)


class Sweeper:
    """Its process starts with the first entry, so a run without processes has none."""

    def __init__(self) -> None:
        self._lock = RLock()
        self._owner: int | None = os.getpid()  # None once closed
        self._pid = self._pipe = 0

    def tell(self, *entry: object) -> None:
        if os.getpid() != self._owner:
            return
        with self._lock, contextlib.suppress(OSError):  # the run itself does not need the sweeper
            if not self._pid:
                self._start()
            os.write(self._pipe, json.dumps(entry).encode() + b"\n")

    def _start(self) -> None:
        reader, writer = os.pipe()
        command = ["sh", "-c", _SHELL, "dryrank-sweeper", sys.executable, "-c", _BOOT]
        command += (os.path.abspath(entry) for entry in sys.path)
        streams = [
            (os.POSIX_SPAWN_DUP2, reader, 0),
            *((os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_WRONLY, 0) for fd in (1, 2)),
        ]
        try:
            # In a process group of its own, since `timeout` and Ctrl-C signal the whole of ours.
            pid = posix_spawn("/bin/sh", command, os.environ, file_actions=streams, setpgroup=0)
        except OSError:
            os.close(writer)
            raise
        finally:
            os.close(reader)
        self._pid, self._pipe = pid, writer
        _started.add(self)

    def close(self) -> None:
        self._owner = None
        if self._pid:
            with contextlib.suppress(OSError):
                kill(self._pid, signal.SIGKILL)
                waitpid(self._pid, 0)
            self.disconnect()

    def disconnect(self) -> None:
        _started.discard(self)
        os.close(self._pipe)
        self._pid = self._pipe = 0


_started: set[Sweeper] = set()
_of_runs: list[Sweeper] = []  # a test that has spawned ranks may make a further run


@contextlib.contextmanager
def for_a_run() -> Iterator[None]:
    _of_runs.append(sweeper := Sweeper())
    try:
        yield
    finally:
        _of_runs[:] = [other for other in _of_runs if other is not sweeper]
        sweeper.close()


def current() -> Sweeper | None:
    return _of_runs[-1] if _of_runs else None


def _after_fork() -> None:
    """A fork that held the pipe open would hide its parent's death."""
    _of_runs.clear()
    for sweeper in list(_started):
        sweeper.disconnect()


os.register_at_fork(after_in_child=_after_fork)

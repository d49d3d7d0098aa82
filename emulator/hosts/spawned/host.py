"""Ranks that a parent has started, and that come to the engine through a socket."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
from collections.abc import Callable
from pathlib import Path

from emulator.comm.host import RankEnded
from emulator.comm.protocol import Message, Spawn
from emulator.errors import MachineError
from emulator.hosts.process.channel import Channel
from emulator.hosts.process.host import Child, ProcessHost, file_of
from emulator.runtime.output import Echo


def door_in(folder: str) -> str:
    return os.path.join(folder, "door")


def semaphore_prefix(folder: str) -> str:
    """For a script's: multiprocessing's tracker, which would remove them, is killed with it."""
    return f"/{os.path.basename(folder)}"


class _AdoptedHost(ProcessHost):
    is_abandoned: Callable[[], bool]

    def receive(self, seconds: float) -> list[Message]:
        if self.is_abandoned():
            raise RankEnded
        return super().receive(seconds)


class RankListener:
    def __init__(self, folder: str, echo: Echo | None) -> None:
        self._folder = folder
        self._echo = echo
        self.hosts: list[ProcessHost] = []
        self._is_abandoned = False
        self._socket = socket.socket(socket.AF_UNIX)
        try:
            self._socket.bind(door_in(folder))
        except OSError as error:
            self._socket.close()
            raise MachineError(f"cannot open a socket in {folder}: {error}") from None
        self._socket.listen(socket.SOMAXCONN)

    def adopt(self, spawn: Spawn) -> ProcessHost:
        """The parent has connected for each rank, in the order in which it tells of them."""
        host = _AdoptedHost(spawn.op, self._folder, self._echo)
        host.is_abandoned = lambda: self._is_abandoned
        host.channel.close()
        fd = self._socket.accept()[0].detach()
        host.channel = Channel(fd, fd)
        host.adopt(Child(spawn.pid, lambda: -self._fatal_signal(spawn)))
        self.hosts = [*(other for other in self.hosts if _has_processes(other)), host]
        return host

    def _fatal_signal(self, spawn: Spawn) -> int:
        """Only the parent can ask the system, but the rank has said so in its last dump."""
        with contextlib.suppress(OSError):
            dump = file_of(self._folder, spawn.op, "stack").read_text(errors="replace")
            for text, number in _FATAL_ERRORS.items():
                if f"Fatal Python error: {text}" in dump:
                    return number
        return signal.SIGKILL

    def abandon(self) -> None:
        """From another thread than the engine's, which gets Ended when it next hears a rank."""
        self._is_abandoned = True

    def close(self) -> None:
        for host in self.hosts:
            host.signal_to_end()
        for host in self.hosts:
            host.close()
        self._socket.close()
        for file in Path("/dev/shm").glob(f"sem.{semaphore_prefix(self._folder)[1:]}-*"):
            file.unlink(missing_ok=True)


def _has_processes(host: ProcessHost) -> bool:
    return host.child is not None or host.descendants.are_possible


_FATAL_ERRORS = {
    "Aborted": signal.SIGABRT,
    "Bus error": signal.SIGBUS,
    "Floating": signal.SIGFPE,
    "Illegal": signal.SIGILL,
    "Segmentation": signal.SIGSEGV,
}

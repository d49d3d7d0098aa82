"""The engine's side of ranks that a parent has spawned, which connect through a Unix socket."""

from __future__ import annotations

import os
import socket
from collections.abc import Callable
from pathlib import Path

from emulator.comm.host import RankEnded
from emulator.comm.protocol import Message, Spawn
from emulator.errors import MachineError
from emulator.hosts.process.host import ProcessHost, RankProcess, close_hosts, dumped_signal
from emulator.runtime.output import Echo


def socket_path(folder: str) -> str:
    return os.path.join(folder, "sock")


def semaphore_prefix(folder: str) -> str:
    """Names a script's semaphores so that the run can remove them.

    multiprocessing's resource tracker would do that, but it is killed with the script.
    """
    return f"/{os.path.basename(folder)}"


class _SpawnedHost(ProcessHost):
    is_aborted: Callable[[], bool]

    def receive(self, seconds: float) -> list[Message]:
        if self.is_aborted():
            raise RankEnded
        return super().receive(seconds)


class RankListener:
    """Accepts the connection of each spawned rank, and gives the engine a host for it."""

    def __init__(self, folder: str, echo: Echo | None) -> None:
        self._folder = folder
        self._echo = echo
        self.hosts: list[ProcessHost] = []
        self._is_aborted = False
        self._socket = socket.socket(socket.AF_UNIX)
        try:
            self._socket.bind(socket_path(folder))
        except OSError as error:
            self._socket.close()
            raise MachineError(f"cannot open a socket in {folder}: {error}") from None
        self._socket.listen(socket.SOMAXCONN)

    def accept(self, spawn: Spawn) -> ProcessHost:
        """The parent connects on behalf of each rank, in the order in which it reports them."""
        host = _SpawnedHost(spawn.op, self._folder, self._echo)
        host.is_aborted = lambda: self._is_aborted
        host.use_socket(self._socket.accept()[0].detach())
        host.attach(RankProcess(spawn.pid, lambda: -dumped_signal(self._folder, spawn.op)))
        self.hosts = [*(other for other in self.hosts if _has_processes(other)), host]
        return host

    def abort(self) -> None:
        """Makes the engine's thread raise RankEnded when it next waits for a rank."""
        self._is_aborted = True

    def close(self) -> None:
        close_hosts(self.hosts)
        self._socket.close()
        for file in Path("/dev/shm").glob(f"sem.{semaphore_prefix(self._folder)[1:]}-*"):
            file.unlink(missing_ok=True)


def _has_processes(host: ProcessHost) -> bool:
    return host.child is not None or host.descendants.are_possible

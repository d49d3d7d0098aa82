"""Starting, using and keeping the interpreters that ranks are made from."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator

from emulator.errors import MachineError
from emulator.hosts.process.channel import Channel
from emulator.hosts.process.host import Child
from emulator.hosts.process.servers.server import Prepare, Reap, Spawn, Twin
from emulator.model.job import ENVIRONMENT_DEFAULTS
from emulator.runtime.children import console

Variables = tuple[tuple[str, str], ...]

_TIME_TO_LEAVE = 0.5
_BOOT = (  # the collector stays off until the server has made its imports
    "import gc, sys; gc.disable(); sys.path[:] = sys.argv[2:]; "
    "from emulator.launch.worker import main; main()"
)


def can_fork() -> bool:
    """macOS's system libraries do not survive a fork."""
    return os.environ.get("DRYRANK_FORK", str(int(sys.platform == "linux"))) != "0"


def import_path() -> list[str]:
    return [os.path.abspath(entry) for entry in sys.path]


class Server:
    """The string-hash seed, and what torch reads on import, are fixed for an interpreter."""

    def __init__(self, variables: Variables) -> None:
        self._socket, theirs = socket.socketpair()  # only a socket can carry a rank's pipes
        self._control = Channel(self._socket.fileno(), self._socket.fileno())
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self.variables = variables
        environment = {**ENVIRONMENT_DEFAULTS, **os.environ, **dict(variables)}
        with theirs, tempfile.TemporaryFile() as printed:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-c", _BOOT, str(theirs.fileno()), *import_path()],
                stdout=printed,
                stderr=self._log,
                env=environment,
                pass_fds=[theirs.fileno(), *console.shared_descriptors()],
                start_new_session=True,
            )

    def prepare(self, command: Prepare) -> None:
        with self._talking():
            self._control.send(command)

    def spawn(self, command: Spawn, pipes: Channel) -> Child:
        with self._talking():
            self._control.send(command)
            socket.send_fds(self._socket, [b"."], pipes.fds)
            pid = self._control.receive()
        return Child(pid, (lambda: self._reap(pid)) if command.fork else self._process.wait)

    def twin(self) -> Server:
        """A fork of this one, which has its imports. It serves one other process."""
        twin = _Twin(self)
        with self._talking(), twin.far_end:
            self._control.send(Twin())
            socket.send_fds(self._socket, [b"."], [twin.far_end.fileno()])
        return twin

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def kill(self) -> None:
        if self.is_alive():
            os.killpg(self._process.pid, signal.SIGKILL)
        self.close()

    def let_go(self) -> None:
        """For a copy that a fork has made, while another process goes on using the server."""
        self._socket.close()

    def _reap(self, pid: int) -> int:
        try:
            self._control.send(Reap(pid))
            return int(self._control.receive())
        except (EOFError, OSError):
            return -signal.SIGKILL  # the server is gone, and its ranks with it

    @contextlib.contextmanager
    def _talking(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, ConnectionError):
            self._log.seek(0)
            last = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise MachineError(f"a Python process for the ranks did not start: {last}") from None

    def close(self) -> None:
        self._log.close()
        self._socket.close()  # which an idle server takes as the order to leave
        try:
            self._process.wait(_TIME_TO_LEAVE)
        except subprocess.TimeoutExpired:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()


class _Twin(Server):
    def __init__(self, original: Server) -> None:
        self._socket, self.far_end = socket.socketpair()
        self._control = Channel(self._socket.fileno(), self._socket.fileno())
        self._log, self._process = original._log, original._process

    def close(self) -> None:
        self._socket.close()


class Pool:
    """Interpreters by the variables that they started with. It keeps the most recently used."""

    _MOST = 8
    _MOST_IDLE = 16  # unless the last run had more ranks

    def __init__(self) -> None:
        self._servers: dict[Variables, Server] = {}
        self._idle: list[Server] = []  # where there is no fork, each is one rank at a time

    def get(self, variables: Variables) -> Server:
        server = self._servers.pop(variables, None) or Server(variables)
        self._servers[variables] = server
        return server

    def take(self, variables: Variables) -> Server:
        """For the caller alone, who may give it back."""
        for server in self._idle:
            if server.variables == variables and server.is_alive():
                self._idle.remove(server)
                return server
        return Server(variables)

    def give_back(self, servers: list[Server]) -> None:
        self._idle[:0] = servers
        while len(self._idle) > max(self._MOST_IDLE, len(servers)):
            self._idle.pop().kill()

    def trim(self, keep: int = _MOST) -> None:
        while len(self._servers) > keep:
            self._servers.pop(next(iter(self._servers))).close()
        while self._idle and not keep:
            self._idle.pop().kill()


_kept: list[Pool] = []


@contextlib.contextmanager
def keep_warm() -> Iterator[None]:
    """Let the runs in this block share interpreters, and so import torch only once.

    The interpreters end with the block.
    """
    _kept.append(Pool())
    try:
        yield
    finally:
        _kept.pop().trim(keep=0)


def is_keeping_warm() -> bool:
    return bool(_kept)


def fork_with_warm_servers() -> int:
    """As `os.fork`. The child has twins of the kept servers, until `close_warm_servers`."""
    own, twins = _kept[0]._servers if _kept else {}, Pool()
    twins._servers = {variables: server.twin() for variables, server in own.items()}
    if (pid := os.fork()) == 0:
        _kept[:] = [twins]
    for server in (own if pid == 0 else twins._servers).values():
        server.let_go()
    return pid


def close_warm_servers() -> None:
    for pool in _kept:
        pool.trim(keep=0)


@contextlib.contextmanager
def lending(pool: Pool) -> Iterator[None]:
    """The runs in this block use the caller's pool, which outlives the block."""
    _kept.insert(0, pool)
    try:
        yield
    finally:
        _kept.remove(pool)


@contextlib.contextmanager
def pool_for_a_run() -> Iterator[Pool]:
    pool = _kept[0] if _kept else Pool()
    try:
        yield pool
    except BaseException:
        pool.trim(keep=0)  # a server may have been left in the middle of an answer
        raise
    pool.trim() if _kept else pool.trim(keep=0)

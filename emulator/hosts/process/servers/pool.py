"""The engine's side of the servers: starting them, sending them commands, and keeping them warm."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from emulator.errors import MachineError
from emulator.hosts.process.channel import Channel
from emulator.hosts.process.host import RankProcess
from emulator.hosts.process.preload.modules import Preloads
from emulator.model.job import ENVIRONMENT_DEFAULTS
from emulator.runtime.children import console, sweeper

Variables = tuple[tuple[str, str], ...]

_EXIT_TIMEOUT = 0.5
_MOST_SERVERS = 8
_MOST_IDLE = 16  # unless the last run had more ranks
_BOOT = (  # the garbage collector stays off until the server has made its imports
    "import gc, sys; gc.disable(); sys.path[:] = sys.argv[2:]; "
    "from emulator.launch.server import RankServer; RankServer(int(sys.argv[1])).serve()"
)


class PrepareCommand(NamedTuple):
    """Import these modules, ahead of the ranks that need them."""

    preloads: Preloads
    job: bytes  # for the trial of a script's libraries
    path: list[str]
    fork: bool = True
    is_reused: bool = False  # without a fork: whether the server runs one rank after another
    is_without_data: bool = False


class StartRankCommand(NamedTuple):
    """Start one rank. The descriptor of its socket follows."""

    rank: int
    folder: str
    job: bytes  # unpickled in the rank, since a function imports its modules
    cwd: str
    path: list[str]
    environment: dict[str, str]
    fork: bool  # if False, the server itself becomes the rank


class ReapCommand(NamedTuple):
    """Wait for a rank's process, and answer with its exit code."""

    pid: int


class CloneCommand(NamedTuple):
    """Fork another server with the same imports. The descriptor of its socket follows."""


def can_fork() -> bool:
    """macOS's system libraries do not survive a fork."""
    return os.environ.get("DRYRANK_FORK", str(int(sys.platform == "linux"))) != "0"


def import_path() -> list[str]:
    return [os.path.abspath(entry) for entry in sys.path]


def _surroundings() -> Hashable:
    """Returns what a library's import may depend on. pytest names each test in a variable."""
    variables = {it for it in os.environ.items() if it[0] != "PYTEST_CURRENT_TEST"}
    return tuple(import_path()), frozenset(variables)


class ServerProcess:
    """A handle on one server. Its `variables`, such as PYTHONHASHSEED, are fixed when it starts."""

    def __init__(self, variables: Variables) -> None:
        self._socket, servers_end = socket.socketpair()
        self._control = Channel(self._socket.fileno())
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self.variables = variables
        environment = {**ENVIRONMENT_DEFAULTS, **os.environ, **dict(variables)}
        with servers_end, tempfile.TemporaryFile() as stdout:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-c", _BOOT, str(servers_end.fileno()), *import_path()],
                stdout=stdout,
                stderr=self._log,
                env=environment,
                pass_fds=[servers_end.fileno(), *console.shared_descriptors()],
                start_new_session=True,
            )

    def prepare(self, command: PrepareCommand) -> None:
        # While a server imports, it does not notice that the engine is gone.
        if (runs_sweeper := sweeper.current()) and not isinstance(self, _ServerClone):
            runs_sweeper.tell("group", self._process.pid)
        with self._reporting_failure():
            self._control.send(command)

    def spawn(self, command: StartRankCommand, rank_end: Channel) -> RankProcess:
        with self._reporting_failure():
            self._control.send(command)
            socket.send_fds(self._socket, [b"."], [rank_end.fd])
            pid = self._control.receive()
        return RankProcess(pid, (lambda: self._reap(pid)) if command.fork else self._process.wait)

    def clone(self) -> ServerProcess:
        """Returns a fork of this server, with its imports, for another process to use."""
        clone = _ServerClone(self)
        with self._reporting_failure(), clone.clones_end:
            self._control.send(CloneCommand())
            socket.send_fds(self._socket, [b"."], [clone.clones_end.fileno()])
        return clone

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def kill(self) -> None:
        if self.is_alive():
            os.killpg(self._process.pid, signal.SIGKILL)
        self.close()

    def disconnect(self) -> None:
        """Closes this process's copy of the socket. Another process goes on using the server."""
        self._socket.close()

    def _reap(self, pid: int) -> int:
        try:
            self._control.send(ReapCommand(pid))
            return int(self._control.receive())
        except (EOFError, OSError):
            return -signal.SIGKILL  # the server is gone, and its ranks with it

    @contextlib.contextmanager
    def _reporting_failure(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, ConnectionError):
            self._log.seek(0)
            last_line = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise MachineError(
                f"a Python process for the ranks did not start: {last_line}"
            ) from None

    def close(self) -> None:
        self._log.close()
        self._socket.close()  # an idle server exits at that
        try:
            self._process.wait(_EXIT_TIMEOUT)
        except subprocess.TimeoutExpired:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()


class _ServerClone(ServerProcess):
    def __init__(self, original: ServerProcess) -> None:
        self._socket, self.clones_end = socket.socketpair()
        self._control = Channel(self._socket.fileno())
        self._log, self._process = original._log, original._process

    def close(self) -> None:
        self._socket.close()


class Pool:
    """Servers by their variables and libraries. It keeps the most recently used ones."""

    def __init__(self) -> None:
        self._servers: dict[Hashable, ServerProcess] = {}
        self._idle: list[ServerProcess] = []  # without a fork, each runs one rank at a time

    def get(self, variables: Variables, libraries: tuple[str, ...]) -> ServerProcess:
        key = variables, libraries, _surroundings() if libraries else None
        server = self._servers.pop(key, None) or ServerProcess(variables)
        self._servers[key] = server
        return server

    def acquire(self, variables: Variables) -> ServerProcess:
        """Returns a server for one rank alone, which `release` puts back."""
        for server in self._idle:
            if server.variables == variables and server.is_alive():
                self._idle.remove(server)
                return server
        return ServerProcess(variables)

    def release(self, servers: list[ServerProcess]) -> None:
        self._idle[:0] = servers
        while len(self._idle) > max(_MOST_IDLE, len(servers)):
            self._idle.pop().kill()

    def trim(self, keep: int = _MOST_SERVERS) -> None:
        while len(self._servers) > keep:
            self._servers.pop(next(iter(self._servers))).close()
        while self._idle and not keep:
            self._idle.pop().kill()


_warm_pools: list[Pool] = []


@contextlib.contextmanager
def keep_warm() -> Iterator[None]:
    """Lets the runs in this block share interpreters, and so import torch only once.

    The interpreters end with the block.
    """
    _warm_pools.append(Pool())
    try:
        yield
    finally:
        _warm_pools.pop().trim(keep=0)


def is_keeping_warm() -> bool:
    return bool(_warm_pools)


def fork_with_warm_servers() -> int:
    """Like `os.fork`. The child gets clones of the warm servers, until `close_warm_servers`."""
    own, clones = _warm_pools[0]._servers if _warm_pools else {}, Pool()
    clones._servers = {key: server.clone() for key, server in own.items()}
    if (pid := os.fork()) == 0:
        _warm_pools[:] = [clones]
    for server in (own if pid == 0 else clones._servers).values():
        server.disconnect()
    return pid


def close_warm_servers() -> None:
    for pool in _warm_pools:
        pool.trim(keep=0)


@contextlib.contextmanager
def using_pool(pool: Pool) -> Iterator[None]:
    """Lets the runs in this block use the caller's pool, which outlives the block."""
    _warm_pools.insert(0, pool)
    try:
        yield
    finally:
        _warm_pools.remove(pool)


@contextlib.contextmanager
def pool_for_a_run() -> Iterator[Pool]:
    pool = _warm_pools[0] if _warm_pools else Pool()
    try:
        yield pool
    except BaseException:
        pool.trim(keep=0)  # a server may have been left in the middle of an answer
        raise
    pool.trim(_MOST_SERVERS if _warm_pools else 0)

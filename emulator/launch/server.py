"""A server: an interpreter that has imported torch, and starts ranks on request."""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import pickle
import signal
import socket
import sys
import time
from functools import partial
from os import _exit
from typing import NoReturn

from emulator.comm.host import EngineConnection
from emulator.comm.protocol import Exit
from emulator.hosts.process import child
from emulator.hosts.process.channel import Channel
from emulator.hosts.process.preload.modules import import_quietly
from emulator.hosts.process.servers import settings
from emulator.hosts.process.servers.libraries import import_for_ranks
from emulator.hosts.process.servers.pool import (
    CloneCommand,
    PrepareCommand,
    ReapCommand,
    StartRankCommand,
)
from emulator.hosts.process.servers.reuse import ReusedInterpreter
from emulator.hosts.seams import open_seams, prepare_forks_without_data
from emulator.launch.worker import rank_main, set_up_rank
from emulator.runtime.current_rank import disown_this_thread
from emulator.runtime.patches import Patches


class RankServer:
    def __init__(self, fd: int) -> None:
        self._fd, self._control = fd, Channel(fd)
        self._seams = open_seams()  # a forked rank inherits them
        self._reused: ReusedInterpreter | None = None
        self._rank_pids: set[int] = set()
        self._clone_pids: set[int] = set()
        self._has_libraries = False  # it is given only one list of them

    def serve(self) -> NoReturn:
        """Carries out commands until the engine's process closes the socket."""
        with contextlib.suppress(EOFError, ConnectionError):
            while True:
                match command := self._control.receive():
                    case PrepareCommand():
                        self._prepare(command)
                    case StartRankCommand():
                        self._start_rank(command)
                    case CloneCommand():
                        self._clone()
                    case ReapCommand(pid):
                        self._rank_pids.discard(pid)
                        self._control.send(child.wait_for_exit(pid))
        for pid in self._rank_pids:  # the engine died without stopping them
            with contextlib.suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGKILL)
        for pid in self._clone_pids:
            with contextlib.suppress(OSError):
                os.waitpid(pid, 0)
        _exit(0)

    def _prepare(self, command: PrepareCommand) -> None:
        gc.disable()  # imports leave little garbage, and collecting takes a fifth of their time
        sys.path[:] = command.path
        importlib.invalidate_caches()
        for module in command.preloads.torch:
            import_quietly(module)
        if command.preloads.libraries and not self._has_libraries:
            self._has_libraries = True
            import_for_ranks(command.preloads.libraries, pickle.loads(command.job))
        if command.is_without_data:
            prepare_forks_without_data()
        self._seams.close()  # some seams depend on which modules have been imported
        self._seams = open_seams() if command.fork else Patches()
        child.record_inherited_modules()
        gc.freeze()
        gc.enable()
        if command.is_reused:
            self._reused = self._reused or ReusedInterpreter(self._fd)
            self._reused.keep_imports()

    def _start_rank(self, command: StartRankCommand) -> None:
        channel = Channel(self._receive_descriptor())
        if not command.fork:
            self._control.send(os.getpid())  # early, or start-up would count as the rank's work
        elif pid := os.fork():
            channel.close()
            self._rank_pids.add(pid)
            self._control.send(pid)
            return
        child.die_with_parent()
        _take_callers_environment(command, channel)
        arguments = command.rank, command.folder, channel, partial(_run_rank, command)
        if self._reused:
            self._reused.run_rank(*arguments)
        else:
            self._control.close()
            child.run_and_exit(*arguments)

    def _clone(self) -> None:
        self._clone_pids = set(filter(_is_running, self._clone_pids))
        clones_socket = self._receive_descriptor()
        if pid := os.fork():
            self._clone_pids.add(pid)
        else:
            os.dup2(clones_socket, self._fd)
            self._rank_pids, self._clone_pids = set(), set()
        os.close(clones_socket)

    def _receive_descriptor(self) -> int:
        with socket.socket(fileno=os.dup(self._fd)) as connection:
            return socket.recv_fds(connection, 1, 1)[1][0]


def _run_rank(command: StartRankCommand, connection: EngineConnection) -> Exit:
    with Patches() as patches:
        if not command.fork:  # the interpreter may be reused, and so must be left clean
            patches.enter_context(open_seams())
            patches.callback(settings.unregister_groups)
            patches.callback(disown_this_thread)
        job = pickle.loads(command.job)
        set_up_rank(job, command.rank)
        return rank_main(job, command.rank, connection)


def _is_running(pid: int) -> bool:
    return os.waitpid(pid, os.WNOHANG)[0] == 0


def _take_callers_environment(command: StartRankCommand, channel: Channel) -> None:
    os.set_inheritable(channel.fd, False)
    os.chdir(command.cwd)
    os.environ.clear()
    os.environ.update(command.environment)
    time.tzset()  # an earlier rank may have chosen another zone
    sys.path[:] = command.path

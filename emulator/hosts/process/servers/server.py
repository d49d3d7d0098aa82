"""An interpreter that has imported torch, and makes ranks on request."""

from __future__ import annotations

import contextlib
import gc
import importlib
import itertools
import os
import signal
import socket
import sys
import time
from collections.abc import Callable, Sequence
from os import _exit
from typing import NamedTuple, NoReturn

from emulator.hosts.process import child
from emulator.hosts.process.channel import Channel
from emulator.hosts.process.preload.modules import Preloads, import_quietly
from emulator.hosts.process.preload.shareable import first_unshareable
from emulator.hosts.process.servers.reuse import Interpreter, Setting

_unshareable: set[str] = set()


class Prepare(NamedTuple):
    preloads: Preloads
    rank_variables: tuple[str, ...]
    path: list[str]
    fork: bool = True
    stays: bool = False  # without a fork: to be one rank after another


class Spawn(NamedTuple):
    """The rank's two pipes follow it on the socket."""

    rank: int
    folder: str
    job: bytes  # unpickled in the rank, since a function brings its module's imports along
    cwd: str
    path: list[str]
    environment: dict[str, str]
    fork: bool  # or else the server itself becomes the rank


class Reap(NamedTuple):
    pid: int


class Twin(NamedTuple):
    """Fork a server like this one. Its socket follows."""


def serve(
    fd: int,
    set_seams: Callable[[bool], None],
    guest: Callable[[Spawn], child.Guest],
    settings: Sequence[Setting],
) -> None:
    """`set_seams` takes whether they are to be open: a fork inherits them."""
    control, interpreter = Channel(fd, fd), None
    children: set[int] = set()
    twins: set[int] = set()
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            match command := control.receive():
                case Prepare():
                    gc.disable()  # imports leave little garbage, and the search is a fifth of them
                    _prepare(command)
                    set_seams(command.fork)
                    child.note_the_inherited_modules()
                    gc.freeze()
                    gc.enable()
                    if command.stays:
                        interpreter = interpreter or Interpreter(fd, settings)
                        interpreter.note_the_imports()
                case Spawn():
                    with socket.socket(fileno=os.dup(fd)) as carrier:
                        channel = Channel(*socket.recv_fds(carrier, 1, 2)[1])
                    if not command.fork:
                        control.send(os.getpid())  # or its start would pass for the rank's work
                    if interpreter:
                        _move_in(command, channel)
                        interpreter.be_a_rank(command.rank, command.folder, channel, guest(command))
                        continue
                    pid = os.fork() if command.fork else os.getpid()
                    if pid == 0 or not command.fork:
                        control.close()
                        _become_rank(command, channel, guest(command))
                    channel.close()
                    children.add(pid)
                    control.send(pid)
                case Twin():
                    twins = {pid for pid in twins if _is_still_there(pid)}
                    if pid := _fork_a_twin(fd):
                        twins.add(pid)
                    else:
                        children, twins = set(), set()
                case Reap(pid):
                    children.discard(pid)
                    control.send(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    for pid in children:  # the engine is gone without a word
        with contextlib.suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)
    for pid in twins:
        with contextlib.suppress(OSError):
            os.waitpid(pid, 0)
    _exit(0)


def _fork_a_twin(fd: int) -> int:
    with socket.socket(fileno=os.dup(fd)) as carrier:
        (theirs,) = socket.recv_fds(carrier, 1, 1)[1]
    if (pid := os.fork()) == 0:
        os.dup2(theirs, fd)
    os.close(theirs)
    return pid


def _is_still_there(pid: int) -> bool:
    try:
        return os.waitpid(pid, os.WNOHANG)[0] == 0
    except ChildProcessError:  # it is a child of the process that served before an import
        return False


def _prepare(command: Prepare) -> None:
    """An import cannot be undone, so libraries are tried in a fork. If all is well, it serves."""
    sys.path[:] = command.path
    importlib.invalidate_caches()
    for module in command.preloads.torch:
        import_quietly(module)
    worth_a_try = itertools.takewhile(lambda it: it not in _unshareable, command.preloads.libraries)
    libraries = [name for name in worth_a_try if name not in sys.modules][:200]
    while libraries:
        if (trial := os.fork()) == 0:
            culprit = first_unshareable(libraries, command.rank_variables)
            if culprit is None:
                return
            _exit(culprit + 1)
        code = os.waitstatus_to_exitcode(os.waitpid(trial, 0)[1])
        if code == 0:
            _exit(0)
        _unshareable.add(libraries[culprit := max(code - 1, 0)])
        del libraries[culprit:]


def _become_rank(command: Spawn, channel: Channel, guest: child.Guest) -> NoReturn:
    _move_in(command, channel)
    child.live(command.rank, command.folder, channel, guest)


def _move_in(command: Spawn, channel: Channel) -> None:
    for fd in channel.fds:
        os.set_inheritable(fd, False)
    os.chdir(command.cwd)
    os.environ.clear()
    os.environ.update(command.environment)
    time.tzset()  # an earlier rank may have chosen another zone
    sys.path[:] = command.path

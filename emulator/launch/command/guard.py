"""The command's parent: a small process that ends all below it, however dryrank ends."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from itertools import filterfalse
from time import monotonic, sleep

import psutil

from emulator.errors import InputError, MachineError
from emulator.hosts.process.channel import Channel
from emulator.startup.sitecustomize import ORIGIN

_BOOT = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    "from emulator.launch.command.guard import main; main(int(sys.argv[1]))"
)
_PR_SET_CHILD_SUBREAPER = 36
_TIME_TO_TIDY = 1.0  # real seconds
_ADOPTS_ORPHANS = sys.platform == "linux"


class Guard:
    """Starts a command below a guard process."""

    def __init__(self, argv: Sequence[str], env: Mapping[str, str], is_quiet: bool) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            # In its own session, the guard outlives a signal to dryrank's whole process group.
            self._guard = subprocess.Popen(
                [sys.executable, "-c", _BOOT, str(theirs.fileno()), *sys.path],
                pass_fds=[theirs.fileno()],
                start_new_session=True,
                stdout=subprocess.DEVNULL if is_quiet else None,
                stderr=subprocess.DEVNULL if is_quiet else None,
            )
        self._channel = Channel(ours.detach())
        self._process, self._mark = psutil.Process(self._guard.pid), _mark_in(env)
        self._status: int | None = None
        self._channel.send((list(argv), dict(env)))

    def status(self) -> int | None:
        """Returns the command's exit status, or its negated signal, once it has ended."""
        if self._status is None and self._channel.poll(0):
            try:
                answer = self._channel.receive()
            except (EOFError, ConnectionError):
                raise MachineError("the process that guards the command has died") from None
            if isinstance(answer, str):
                raise InputError(answer)
            self._status = answer
        return self._status

    def processes(self) -> list[psutil.Process]:
        return _below(self._process, None if _ADOPTS_ORPHANS else self._mark)

    def release(self) -> None:
        """Lets the processes that are left outlive the run."""
        self._channel.send(None)

    def close(self) -> None:
        self._channel.close()
        if self._guard.wait() != 0:
            _kill_all(self._process, self._mark)


def main(fd: int) -> None:
    os.set_inheritable(fd, False)
    channel = Channel(fd)
    if _ADOPTS_ORPHANS:
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
    mark = None
    with contextlib.suppress(EOFError, ConnectionError):
        argv, env = channel.receive()
        mark = None if _ADOPTS_ORPHANS else _mark_in(env)
        try:
            command = _start(argv, env)
        except OSError as error:
            channel.send(f"{argv[0]}: cannot be run: {(error.strerror or '').lower()}")
        else:
            threading.Thread(target=_reap, args=(command, channel), daemon=True).start()
        channel.receive()
        return
    _kill_all(psutil.Process(), mark)


def _start(argv: list[str], env: dict[str, str]) -> subprocess.Popen[bytes]:
    """The command gets a process group of its own, which a script may end with `kill 0`."""
    try:
        return subprocess.Popen(argv, env=env, start_new_session=True)
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise
    return _start(["/bin/sh", *argv], env)  # as a shell does for a script with no #! line


def _reap(command: subprocess.Popen[bytes], channel: Channel) -> None:
    with contextlib.suppress(OSError):
        while True:
            pid, status = os.wait()
            if pid == command.pid:
                command.returncode = os.waitstatus_to_exitcode(status)
                channel.send(command.returncode)


def _mark_in(env: Mapping[str, str]) -> str:
    """The start of the hook's variable, which names the run's inbox in every process below it."""
    return env[ORIGIN].partition('"rank"')[0]


def _below(guard: psutil.Process, mark: str | None) -> list[psutil.Process]:
    """With a mark, also finds processes that have lost their parents and are not the guard's."""
    found, running = set[psutil.Process](), []
    with contextlib.suppress(psutil.Error):
        found.update(guard.children(recursive=True))
    for process in psutil.process_iter() if mark else found.copy():
        with contextlib.suppress(psutil.Error, OSError):
            is_below = process in found or process.environ().get(ORIGIN, "").startswith(mark or "")
            if is_below and process.status() != psutil.STATUS_ZOMBIE:
                running.append(process)
    return running


def _is_tracker(process: psutil.Process) -> bool:
    """multiprocessing's resource tracker removes the semaphores of those that are killed."""
    with contextlib.suppress(psutil.Error):
        return "multiprocessing.resource_tracker" in " ".join(process.cmdline())
    return False


def _kill_all(guard: psutil.Process, mark: str | None) -> None:
    """Stops them all first, or a launcher would report its workers' deaths, or start new ones."""
    until = monotonic() + _TIME_TO_TIDY
    while processes := _below(guard, mark):
        if monotonic() < until and not (processes := list(filterfalse(_is_tracker, processes))):
            sleep(0.005)
            continue
        killed = 0
        for process in processes:
            with contextlib.suppress(psutil.Error):
                process.suspend()
        for process in processes:
            with contextlib.suppress(psutil.Error):
                process.kill()
                killed += 1
        if not killed and set(processes) == set(_below(guard, mark)):
            return  # they are another user's
        sleep(0.005)

"""Tracking the processes that a rank starts, which it may wait for or leave running."""

from __future__ import annotations

import multiprocessing.process
import os
import subprocess
import sys
from collections.abc import Callable
from time import sleep
from typing import Any

from emulator.comm.protocol import ChildStarted
from emulator.model.job import OpenFile
from emulator.runtime.call_sites import is_on_stack
from emulator.runtime.children import console
from emulator.runtime.children.forks import record_fork
from emulator.runtime.children.helpers import DATA_LOADER, Helpers
from emulator.runtime.current_rank import current
from emulator.runtime.patches import Patches
from emulator.runtime.rank import Rank

_STDOUT_POSITION = 4
# In real seconds. It lets what the rank has printed reach the console before the child's output.
_TIME_TO_ECHO = 0.05


def _rank() -> Rank | None:
    rank = current()
    return None if rank is None or rank.is_in_a_fork else rank


def _start(start: Callable[[Any], None], process: Any) -> None:
    """Tracks a multiprocessing child, which multiprocessing itself joins or ends at exit."""
    start(process)
    if rank := _rank():
        helpers = rank.part(Helpers)
        helpers.add_process(process.pid, process.name)
        helpers.to_kill.add(process._popen)
        if not process.daemon:
            helpers.join_at_exit(process._popen)
        if not is_on_stack(DATA_LOADER):  # the child's own children may be left running
            rank.line.tell(ChildStarted(process.pid, rank.mark_of_children))


def _console_streams(rank: Rank, options: dict[str, Any]) -> dict[str, int]:
    """Returns the console's descriptor for each stream that a child would inherit."""
    streams = {}
    for fd, name in enumerate(("stdout", "stderr"), start=1):
        is_inherited = options.get(name) in (None, fd, getattr(sys, f"__{name}__"))
        shared = console.descriptor_for(fd, rank.job.resources.console) if is_inherited else None
        if shared is not None:
            streams[name] = shared
    if streams:
        sleep(_TIME_TO_ECHO)
    return streams


def _popen_init(init: Callable[..., None], child: Any, /, *args: Any, **kwargs: Any) -> None:
    rank = _rank()
    # subprocess's own functions wait for the child, so its output can be captured.
    may_outlive = rank and rank.job.resources.console and not is_on_stack(subprocess.__file__)
    if rank and may_outlive and len(args) <= _STDOUT_POSITION:
        kwargs |= _console_streams(rank, kwargs)
    init(child, *args, **kwargs)
    if rank:
        _track(rank, child.pid, _program_of(child.args))
        rank.part(Helpers).to_kill.add(child)


def _program_of(command: Any) -> str:
    """Returns only the program's name, since its arguments may be secrets."""
    first = command if isinstance(command, str | bytes | os.PathLike) else next(iter(command), "")
    return os.path.basename(os.fsdecode(first).strip().partition(" ")[0])


def _system(system: Callable[..., int], /, *args: Any, **kwargs: Any) -> int:
    if rank := _rank():
        rank.line.tell(ChildStarted(None, rank.mark_of_children))
        rank.part(Helpers).may_have_orphans = True
    return system(*args, **kwargs)


def _track(rank: Rank, pid: int, name: str | None = None) -> None:
    rank.line.tell(ChildStarted(pid, rank.mark_of_children))
    rank.part(Helpers).add_process(pid, name)


def _spawn(spawn: Callable[..., int], /, *args: Any, **kwargs: Any) -> int:
    pid = spawn(*args, **kwargs)
    if (rank := _rank()) and not is_on_stack(subprocess.__file__):
        _track(rank, pid)
    return pid


def _fork(fork: Callable[[], int]) -> int:
    caller = sys._getframe(2).f_globals.get("__name__", "")
    rank = None if caller.startswith(("multiprocessing.", "emulator.")) else _rank()
    streams = _console_streams(rank, {}) if rank and rank.job.resources.console else {}
    if (pid := fork()) == 0:
        for name, shared in streams.items():
            os.dup2(shared, 1 if name == "stdout" else 2)
        for file in filter(OpenFile.is_still_open, rank.job.resources.console if rank else ()):
            os.close(file.fd)  # or a daemon would keep the command's pipe open
    elif rank:
        _track(rank, pid)
    elif (owner := current()) and owner.is_in_a_fork:
        record_fork(owner.mark_of_children, pid)
    return pid


def install(patches: Patches) -> None:
    patches.wrap(multiprocessing.process.BaseProcess, "start", _start)
    patches.wrap(subprocess.Popen, "__init__", _popen_init)
    patches.wrap(os, "system", _system)
    patches.wrap(os, "fork", _fork)
    for name in ("posix_spawn", "posix_spawnp"):
        patches.wrap(os, name, _spawn)

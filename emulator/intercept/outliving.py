"""Children that a rank may leave running, such as an upload."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Callable
from time import sleep
from typing import Any

from emulator.engine.messages import Started
from emulator.hosts import console
from emulator.intercept.patches import Patches
from emulator.intercept.rank import Rank, current
from emulator.intercept.sites import is_on_stack

_STDOUT_POSITION = 4
_TIME_TO_ECHO = 0.05  # real seconds, in which what the rank has printed gets to the console first


def _rank() -> Rank | None:
    rank = current()
    return None if rank is None or rank.is_in_a_fork else rank


def _on_the_console(rank: Rank, options: dict[str, Any]) -> dict[str, int]:
    streams = {}
    for fd, name in enumerate(("stdout", "stderr"), start=1):
        is_inherited = options.get(name) in (None, fd, getattr(sys, f"__{name}__"))
        if is_inherited and (shared := console.in_place_of(fd, rank.job.console)) is not None:
            streams[name] = shared
    return streams


def _open(init: Callable[..., None], child: Any, /, *args: Any, **kwargs: Any) -> None:
    rank = _rank()
    # subprocess's own functions wait for the child, so its output can be captured.
    may_outlive = rank and rank.job.console and not is_on_stack(subprocess.__file__)
    if rank and may_outlive and len(args) <= _STDOUT_POSITION:
        kwargs |= (streams := _on_the_console(rank, kwargs))
        sleep(_TIME_TO_ECHO * bool(streams))
    init(child, *args, **kwargs)
    if rank:
        rank.line.tell(Started(child.pid))


def _system(system: Callable[..., int], /, *args: Any, **kwargs: Any) -> int:
    if rank := _rank():
        rank.line.tell(Started(0))
    return system(*args, **kwargs)


def _spawn(spawn: Callable[..., int], /, *args: Any, **kwargs: Any) -> int:
    pid = spawn(*args, **kwargs)
    if rank := _rank():
        rank.line.tell(Started(pid))
    return pid


def _fork(fork: Callable[[], int]) -> int:
    """multiprocessing sees to its own children when the rank exits."""
    caller = sys._getframe(2).f_globals.get("__name__", "")
    pid = fork()
    if pid and (rank := _rank()) and not caller.startswith(("multiprocessing.", "emulator.")):
        rank.line.tell(Started(pid))
    return pid


def install(patches: Patches) -> None:
    patches.wrap(subprocess.Popen, "__init__", _open)
    patches.wrap(os, "system", _system)
    patches.wrap(os, "fork", _fork)
    for name in ("posix_spawn", "posix_spawnp"):
        patches.wrap(os, name, _spawn)

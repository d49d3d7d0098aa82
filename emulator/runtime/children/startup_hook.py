"""Noticing ranks that run as real processes, by giving a rank's children the start-up hook."""

from __future__ import annotations

import multiprocessing.process
import multiprocessing.util
import os
import shlex
import subprocess
import sys
from collections.abc import Callable, Mapping
from typing import Any

from torch.distributed import distributed_c10d

from emulator.model.trace.rank_events import Hazard
from emulator.model.trace.waits import PARENT
from emulator.runtime import current_rank
from emulator.runtime.call_sites import capture_site
from emulator.runtime.current_rank import current, driving
from emulator.runtime.patches import Patches
from emulator.runtime.rank import Rank
from emulator.startup import sitecustomize as hook

Call = Callable[..., Any]

_processes: Any = multiprocessing.process
_subprocesses: list[subprocess.Popen[Any]] = []
_workers: dict[int, str] = {}  # by pid, the origin of each child that was given a RANK variable


def forget_earlier_children() -> None:
    _subprocesses.clear()
    _workers.clear()


def _starting_rank() -> Rank | None:
    return current_rank.nearest() if current_rank.is_ready_to_emulate() else None


def _origin() -> str | None:
    rank = _starting_rank()
    return rank.origin(capture_site()) if rank else None


def _names_another_rank(env: Mapping[Any, Any]) -> bool:
    given = ((name, os.fsdecode(env.get(name, ""))) for name in ("RANK", "LOCAL_RANK"))
    return any(value.isdecimal() and value != os.environ.get(name) for name, value in given)


def _popen_init(init: Call, child: Any, /, *args: Any, **kwargs: Any) -> None:
    if (origin := _origin()) is None:
        init(child, *args, **kwargs)
        return
    hook.open_with_hook(origin, init, child, *args, **kwargs)
    if _names_another_rank(kwargs.get("env") or {}):  # it might join a group only after the run
        _workers[child.pid] = origin
        hook.report(origin, worker=child.pid)
    _subprocesses[:] = [*(child for child in _subprocesses if child.returncode is None), child]


def _wait(wait: Call, child: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Reports that a child has exited, after which only what its hook has reported counts."""
    status = wait(child, *args, **kwargs)
    if status is not None and (origin := _workers.pop(child.pid, None)):
        hook.report(origin, ended=child.pid)
    return status


def _system(system: Call, command: Any) -> Any:
    if (origin := _origin()) is None:
        return system(command)
    variables = hook.variables(origin, os.environ.get("PYTHONPATH"))
    exports = " ".join(f"{name}={shlex.quote(value)}" for name, value in variables.items())
    # Use a new shell, since other processes can see only the variables that a process started with.
    return system(f"export {exports}; exec /bin/sh -c {shlex.quote(os.fsdecode(command))}")


def _spawn(spawn: Call, path: Any, argv: Any, env: Any, /, **kwargs: Any) -> Any:
    origin = _origin()
    return spawn(path, argv, env if origin is None else hook.with_hook(env, origin), **kwargs)


def _with_hook_in_environment(start: Call, /, *args: Any) -> Any:
    """Sets the hook's variables around a call that passes on the process's own environment."""
    origin = _origin()
    variables = {} if origin is None else hook.variables(origin, os.environ.get("PYTHONPATH"))
    for name, value in variables.items():
        os.putenv(name, value)
    try:
        return start(*args)
    finally:
        for name in variables:
            if name in os.environ:
                os.putenv(name, os.environ[name])
            else:
                os.unsetenv(name)


def _refuse_exec_in_rank() -> None:
    if (rank := current()) and not rank.is_in_a_fork:
        rank.refuse("replacing its own process with another program (os.exec)")


def _execv(execv: Call, /, *args: Any) -> Any:
    _refuse_exec_in_rank()
    return _with_hook_in_environment(execv, *args)


def _execve(execve: Call, path: Any, argv: Any, env: Any) -> Any:
    _refuse_exec_in_rank()
    return _spawn(execve, path, argv, env)


def _check_for_real_members(rank: Rank, size: int) -> None:
    """Reports a group that needs real children, which would otherwise show only as a timeout."""
    children = [child._popen for child in _processes._children if child._popen is not None]
    real = [child for child in (*children, *_subprocesses) if not hasattr(child, "is_a_rank")]
    if not real or (rank.job.spawning and rank.index != PARENT):
        return
    emulated = (
        1 + len(children) + len(_subprocesses) - len(real) if rank.job.spawning else rank.job.world
    )
    if size > emulated and any(child.poll() is None for child in real):
        what = f"a group of {size}, of which only real children can be the other members"
        rank.line.tell(Hazard("unseen-ranks", what, capture_site()))


def _new_store(create: Call, /, *args: Any, **kwargs: Any) -> Any:
    if current_rank.summon() and (member := driving()):
        _check_for_real_members(member, args[3] if len(args) > 3 else kwargs["world_size"])
    return create(*args, **kwargs)


def _new_group(create: Call, /, *args: Any, **kwargs: Any) -> Any:
    """Runs inside the wrapper that emulates groups, so a call without a rank makes a real group."""
    size, backend = args[0], args[3]
    if backend != "fake" and (rank := _starting_rank()):
        if current() is None:
            hook.report(rank.origin(), size=size)
        elif not distributed_c10d.is_initialized():
            _check_for_real_members(rank, size)
    return create(*args, **kwargs)


def install(patches: Patches) -> None:
    patches.callback(forget_earlier_children)
    patches.wrap(subprocess.Popen, "__init__", _popen_init)
    for name in ("wait", "poll"):
        patches.wrap(subprocess.Popen, name, _wait)
    patches.wrap(multiprocessing.util, "spawnv_passfds", _with_hook_in_environment)
    patches.wrap(os, "system", _system)
    patches.wrap(os, "execv", _execv)
    patches.wrap(os, "execve", _execve)
    for name in ("posix_spawn", "posix_spawnp"):
        patches.wrap(os, name, _spawn)
    patches.wrap(sys.modules["torch.distributed.rendezvous"], "_create_c10d_store", _new_store)
    patches.wrap(distributed_c10d, "_new_process_group_helper", _new_group)

"""`dryrank.run`."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Collection, Iterable, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING

from dryrank import options
from dryrank.report import render_interruption
from dryrank.result import Result, build_result
from dryrank.targets import find_script
from emulator.errors import InputError
from emulator.job import DEFAULT_HASH_SEEDS, DEFAULT_WALL_LIMIT, Function, Job, Script

if TYPE_CHECKING:
    from emulator.hosts.output import Echo


def run(
    target: Callable[..., object] | str | os.PathLike[str],
    world: int = 4,
    backend: str | None = None,
    seed: int = 0,
    faults: Sequence[object] = (),
    isolation: str | None = None,
    args: Sequence[object] = (),
    *,
    timeout: float | timedelta | None = None,
    ignore: Iterable[str] = (),
    wall_limit: float = DEFAULT_WALL_LIMIT,
    hash_seeds: int = DEFAULT_HASH_SEEDS,
) -> Result:
    """Run a function or a script on `world` emulated ranks.

    A run that fails is a result. This raises only `InputError`, for bad arguments, and
    `MachineError`, when the machine falls short.

    Args:
        target: A function, called as `target(rank, *args)`, or the path of a script.
        backend: For a function, sets up the default process group; without it the function
            calls `init_process_group` itself. For a script, overrides the script's.
        seed: Decides the schedule and each rank's random state. 0 is the plain schedule.
        faults: Reserved; must be empty.
        isolation: "thread" (the default for functions) or "process" (for scripts).
        timeout: Of the default group that `backend` sets up for a function, in seconds.
        ignore: Codes of findings to silence.
        wall_limit: Real seconds for which a rank may run without communicating.
        hash_seeds: How many different string-hash seeds a script's ranks get.
    """
    if faults:
        raise InputError("this version of dryrank does not inject faults")
    program = _program(target, args)
    if timeout is not None and (backend is None or isinstance(program, Script)):
        raise InputError("`timeout` is for the default group that `backend` sets up for a function")
    job = Job(
        program,
        world,
        options.isolation_for(program, isolation),
        seed=seed,
        backend=backend,
        timeout=timeout.total_seconds() if isinstance(timeout, timedelta) else timeout,
        wall_limit=wall_limit,
        hash_seeds=hash_seeds,
    )
    return run_job(options.check(job), options.silenced_codes(ignore))


def _program(target: object, args: Sequence[object]) -> Script | Function:
    if isinstance(args, str | bytes) or not isinstance(args, Iterable):
        raise InputError(f"`args` must be a tuple or a list, not {args!r}")
    if isinstance(target, str | os.PathLike):
        return find_script(os.fspath(target), [str(arg) for arg in args])
    if not callable(target):
        raise InputError(f"the target must be a function or a script's path, not {target!r}")
    if inspect.iscoroutinefunction(target) or inspect.isgeneratorfunction(target):
        raise InputError("the target must be a plain function: calling this one would run nothing")
    return Function(target, tuple(args))


def run_job(job: Job, silenced: Collection[str], echo: Echo | None = None) -> Result:
    # Late, so that `import dryrank` and `dryrank --help` stay quick.
    from emulator.diagnosis.diagnose import diagnose
    from emulator.launch import Interrupted, emulate

    try:
        emulation = emulate(job, echo)
    except Interrupted as interrupted:
        raise KeyboardInterrupt(render_interruption(interrupted.whereabouts)) from None
    return build_result(job, emulation, diagnose(emulation.trace, silenced))

"""`dryrank.run`, `dryrank.explore`, `dryrank.replay` and `dryrank.import_dumps`."""

from __future__ import annotations

import contextlib
import inspect
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from dryrank.exploration.result import Exploration, exploration_of
from dryrank.files.kinds import FileKind
from dryrank.files.outputs import YAML, OutputFile, check_outputs, files_read_by
from dryrank.inputs import options, trials
from dryrank.inputs.targets import find_script, is_scenario_or_folder
from dryrank.result import Result
from dryrank.running.execution import run_trial
from emulator.errors import InputError
from emulator.hosts.process.servers import pool
from emulator.model.dates import read_start_time
from emulator.model.job import (
    DEFAULT_HASH_SEEDS,
    DEFAULT_OUTSIDE_WAIT,
    DEFAULT_WALL_LIMIT,
    Function,
    JobOptions,
    Script,
)
from hwmode.settings import DEFAULT_DEADLINE, Hardware, torchrun_rank

if TYPE_CHECKING:
    import networkx as nx

_DEFAULT_WORLD = 4
_HARDWARE_ARGUMENTS = {"hardware", "deadline", "time_scale", "share_gpus"}


def run(
    target: Callable[..., object] | str | os.PathLike[str] | Mapping[str, Any],
    world: int | None = None,
    backend: str | None = None,
    seed: int | None = None,
    faults: Sequence[object] = (),
    isolation: str | None = None,
    args: Sequence[object] = (),
    *,
    nodes: int | str | tuple[int, int] | None = None,
    cluster: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    gpus: int | None = None,
    gpu_memory: int | str | None = None,
    data: bool | None = None,
    max_steps: int | None = None,
    timeout: float | timedelta | None = None,
    teardown: bool | None = None,
    spawns: bool | None = None,
    max_restarts: int | None = None,
    ignore: Iterable[str] = (),
    wall_limit: float = DEFAULT_WALL_LIMIT,
    outside_wait: float = DEFAULT_OUTSIDE_WAIT,
    start_time: datetime | str | None = None,
    hash_seeds: int = DEFAULT_HASH_SEEDS,
    hardware: bool = False,
    deadline: float | timedelta = DEFAULT_DEADLINE,
    time_scale: float | None = None,
    share_gpus: bool = False,
) -> Result:
    """Run a function, a script or a scenario on emulated ranks, or on real ones.

    A run that fails is a result. This raises only `InputError`, for bad arguments, and
    `MachineError`, when the machine falls short. What is given here overrides a scenario's own.

    Args:
        target: A function, called as `target(rank, *args)`; the path of a script or of a
            scenario; or a scenario as a dict.
        world: The number of ranks: 4, or the scenario's.
        backend: For a function, sets up the default process group; without it the function
            calls `init_process_group` itself. For a script, overrides the script's.
        seed: Decides the schedule and each rank's random state. 0 is the plain schedule.
        faults: Each as a scenario would write it: a dict, or YAML text.
        isolation: "process", or "thread" (the default for steps), whose ranks share globals.
        nodes: How many nodes the ranks are spread over. With "MIN:MAX" or (MIN, MAX), the job
            starts on MAX nodes, and a restart goes on without those that are lost.
        cluster: A preset such as "dgx-h100", a file, or the keys of a scenario's `cluster`.
            With no `world`, the ranks fill it.
        gpus: Virtual GPUs on each node. Default: one for each rank, and none with gloo.
        gpu_memory: Of each, in bytes or as in "16GiB". Default: that of the cluster's GPU.
        data: With False, large tensors have shapes and no values, and no file is changed.
        max_steps: Each rank ends after this many optimizer steps.
        timeout: Of the default group, in seconds.
        teardown: Whether one rank's failure ends the others. Default: only for scripts, and
            with restarts.
        spawns: Whether a script starts its own ranks. Default: judged from its source.
        max_restarts: How often all ranks are started anew after a failure, as by torchrun.
        ignore: Codes of findings to silence.
        wall_limit: Real seconds for which a rank may run without communicating.
        outside_wait: Real seconds for which a sleeping rank waits for a child, a path or a port.
        start_time: The date and time at which the clocks start. Default: now.
        hash_seeds: How many different string-hash seeds a script's ranks get. With 1, `explore`
            does not vary them.
        hardware: Run on real process groups. The rest apply only then.
        deadline: Real seconds after which the run is ended.
        time_scale: Shortens timeouts and sleeps to this much of their length.
        share_gpus: Put several ranks on a GPU where there are too few.
    """
    trial = _trial(SimpleNamespace(**locals()))
    return run_trial(trial, _hardware(hardware, deadline, time_scale, share_gpus))


def explore(
    target: Callable[..., object] | str | os.PathLike[str] | Mapping[str, Any],
    world: int | None = None,
    backend: str | None = None,
    seed: int | None = None,
    faults: Sequence[object] = (),
    isolation: str | None = None,
    args: Sequence[object] = (),
    *,
    runs: int | None = None,
    budget: float | timedelta | None = None,
    strategy: str = "mixed",
    lag: float | timedelta | None = None,
    sweep: bool = False,
    expect: str | Mapping[str, Any] | None = None,
    check: Callable[[Result], object] | None = None,
    varies: Iterable[str] = (),
    compare: Callable[[Result, Result], object] | None = None,
    workers: int | None = None,
    ray: str | None = None,
    save: str | os.PathLike[str] | None = None,
    **as_for_run: Any,
) -> Exploration:
    """Run a program under many schedules, and with faults, and shrink the first run that fails.

    It takes the arguments of `run`, but for those of hardware, and raises as that does. After
    Ctrl-C, what was found is saved, and the KeyboardInterrupt carries the report.

    Args:
        seed: Decides the ranks' random state, which is the same in all runs, and what is drawn.
        faults: Those written in full are in every run. A bare kind, such as "crash", is drawn.
        runs: The most runs to make. Default: 100, and no limit with `budget` or `sweep`.
        budget: Real seconds after which no more runs are made.
        strategy: "mixed", "pct", "random" or "complete".
        lag: How far a rank may fall behind, in virtual seconds. Default: 0.01.
        sweep: Try one fault at every operation of every rank.
        expect: What every run must meet, as a scenario's `expect`.
        check: Takes each run's result, and asserts or answers whether it is good.
        varies: Which of "values", "stdout" and "stderr" may differ between schedules.
        compare: Takes the results of two schedules, and asserts or answers whether they agree.
        workers: How many runs are made at once. Default: one for each core.
        ray: The address of a Ray cluster to make them on.
        save: Where to write the failing run as a replay file.
    """
    from dryrank.exploration.runs.harness import make_harness
    from dryrank.exploration.schedules.fault_points import split_faults
    from dryrank.exploration.search import config, driver

    given, templates = split_faults(options.listed_faults(faults), "the fault")
    signature = inspect.signature(run)
    for name in as_for_run:
        options.one_of("argument", name, signature.parameters.keys() - _HARDWARE_ARGUMENTS)
    bound = signature.bind(target, world, backend, seed, given, isolation, args, **as_for_run)
    bound.apply_defaults()
    trial = _trial(SimpleNamespace(**bound.arguments))
    harness = make_harness(trial, expect, check, compare, varies, _seconds(lag))
    search = config.make_config(runs, _seconds(budget), strategy, templates, sweep, workers, ray)
    check_outputs([OutputFile("`save`", save, FileKind.REPLAY)], files_read_by(trial))
    state = driver.search(harness, search)
    exploration = exploration_of(state)
    if save is not None and state.found:
        exploration.save(save)
    if state.was_interrupted:
        raise KeyboardInterrupt(f"interrupted\n\n{exploration}")
    return exploration


def replay(
    file: str | os.PathLike[str],
    target: Callable[..., object] | None = None,
    args: Sequence[object] | None = None,
    *,
    check: Callable[[Result], object] | None = None,
    compare: Callable[[Result, Result], object] | None = None,
    start_time: datetime | str | None = None,
    hardware: bool = False,
    deadline: float | timedelta = DEFAULT_DEADLINE,
    time_scale: float | None = None,
    share_gpus: bool = False,
) -> Result:
    """Make the run that a replay file holds. If it leaves the record, a notice says where.

    `target`, `args`, `check` and `compare` take the place of those that the file names. They are
    needed for what it cannot name, such as a lambda. The rest are as for `run`.
    """
    from dryrank.exploration.replay import Replay

    saved = Replay(os.fspath(file))
    real = _hardware(hardware, deadline, time_scale, share_gpus)
    args = saved.content.program.args if args is None else args
    program, start = None if target is None else _program(target, args), read_start_time(start_time)
    with saved.in_its_folder():
        harness = saved.harness(program, check, compare, start)
        return saved.run_on_hardware(harness, real) if real else saved.emulate(harness).result


def import_dumps(
    dumps: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
    *,
    scenario: str | os.PathLike[str] | None = None,
    ignore: Iterable[str] = (),
) -> Result:
    """Diagnose a real job from its dumps, its logs or both. If none can be read, raises InputError.

    Args:
        dumps: A folder, or files. A dump must have its rank in its name.
        scenario: Where to write a scenario that repeats the fault, if a log shows one.
        ignore: Codes of findings to silence.
    """
    from dryrank.running.incidents import diagnose_incident

    paths = options.as_list(dumps)
    if not all(isinstance(path, str | os.PathLike) for path in paths):
        raise InputError(f"`dumps` must be a path or a list of paths, not {dumps!r}")
    found = diagnose_incident([os.fspath(path) for path in paths], options.silenced_codes(ignore))
    if scenario is not None:
        check_outputs([OutputFile("`scenario`", scenario, FileKind.SCENARIO, YAML)], found.files)
        found.save_scenario(os.fspath(scenario))
    return found.result


def cluster_graph(cluster: str | os.PathLike[str] | Mapping[str, Any]) -> nx.Graph[str]:
    """The parts and links of a cluster, given as for `run`, under the names that faults use."""
    from emulator.network.graph import graph_of
    from emulator.scenario.cluster import build, read_cluster, shape

    nodes, gpus = shape(keys := read_cluster(cluster, "the cluster"), 1)
    return graph_of(build(keys, nodes * (gpus or 1), nodes))


def _hardware(
    is_wanted: bool, deadline: float | timedelta, time_scale: float | None, share_gpus: bool
) -> Hardware | None:
    """The options are checked even for an emulated run, so that one call suits both modes."""
    real = options.check_hardware(Hardware(_seconds(deadline), time_scale, share_gpus))
    if is_wanted and torchrun_rank() is not None:
        raise InputError("under torchrun, use the command: torchrun ... -m dryrank run --hardware")
    return real if is_wanted else None


def _trial(given: SimpleNamespace) -> trials.Trial:
    """`given` has every argument of `run`."""
    if isinstance(given.args, str | bytes) or not isinstance(given.args, Iterable):
        raise InputError(f"`args` must be a tuple or a list, not {given.args!r}")
    source = _scenario(given.target)
    has_no_world = (given.world, source, given.cluster) == (None, None, None)
    min_nodes, nodes = options.node_range(given.nodes)
    settings = trials.RunSettings(
        world=_DEFAULT_WORLD if has_no_world else given.world,
        nodes=nodes,
        min_nodes=min_nodes,
        cluster=given.cluster,
        default_world=_DEFAULT_WORLD,
        gpus=given.gpus,
        gpu_memory=options.parse_memory("gpu_memory", given.gpu_memory),
        backend=None if given.backend is None else options.backend_named(given.backend),
        seed=given.seed,
        isolation=given.isolation,
        data=given.data,
        max_steps=given.max_steps,
        timeout=_seconds(given.timeout),
        teardown=given.teardown,
        spawns=given.spawns,
        max_restarts=given.max_restarts,
        faults=options.listed_faults(given.faults),
        silenced=options.silenced_codes(given.ignore),
        job_options=JobOptions(
            wall_limit=given.wall_limit,
            outside_wait=given.outside_wait,
            start_time=read_start_time(given.start_time),
            hash_seeds=given.hash_seeds,
        ),
    )
    if source is None:
        return trials.trial_of_program(_program(given.target, given.args), settings)
    if given.args:
        raise InputError("a scenario's arguments go in its own `args`")
    return trials.trial_of_scenario(source, settings)


def _seconds(length: Any) -> Any:
    return length.total_seconds() if isinstance(length, timedelta) else length


def _scenario(target: object) -> str | Mapping[str, Any] | None:
    if isinstance(target, str | os.PathLike) and is_scenario_or_folder(path := os.fspath(target)):
        return str(path)
    return target if isinstance(target, Mapping) else None


def _program(target: object, args: Iterable[object]) -> Script | Function:
    if isinstance(target, str | os.PathLike):
        return find_script(os.fspath(target), [str(arg) for arg in args])
    if not callable(target):
        raise InputError(f"the target must be a function, a path or a scenario, not {target!r}")
    if inspect.iscoroutinefunction(target) or inspect.isgeneratorfunction(target):
        raise InputError("the target must be a plain function: calling this one would run nothing")
    return Function(target, tuple(args))


@contextlib.contextmanager
def keep_warm() -> Iterator[None]:
    """Let the runs in this block share interpreters, and so import torch only once.

    That serves scripts, functions that cannot be forked from the caller, and all hardware runs.
    The interpreters end with the block.
    """
    from hwmode.launch.worker_pool import keep_worker_pool

    with pool.keep_warm(), keep_worker_pool():
        yield

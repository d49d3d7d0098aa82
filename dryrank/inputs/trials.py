"""Building a `Trial`, a job with what is expected of it, from a program or a scenario."""

from __future__ import annotations

import dataclasses
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from dryrank.inputs import options
from dryrank.inputs.spawn_detection import starts_its_own_ranks
from dryrank.inputs.targets import find_entry, find_script
from emulator.backends import versions
from emulator.backends.registry import DEFAULT_BACKEND, name_among, traits_of
from emulator.errors import InputError, Skipped
from emulator.model.faults.fault import Fault
from emulator.model.job import (
    DEFAULT_COMMAND_GPUS,
    DEFAULT_SPAWNED,
    MOST_GPUS,
    Command,
    Function,
    Isolation,
    Job,
    JobOptions,
    Script,
    Spawning,
)
from emulator.model.units import from_seconds, to_seconds

if TYPE_CHECKING:
    from emulator.scenario.base import Scope
    from emulator.scenario.expectations import Expect
    from emulator.scenario.loading import LoadedScenario
    from emulator.scenario.model import Scenario

_TYPICAL_GPUS_PER_NODE = 8
_ANY_COMMAND = 4096, 64  # the ranks and nodes that its faults may name


@dataclass(frozen=True)
class RunSettings:
    """What the caller asks for. None leaves a setting to the scenario, or to the default."""

    world: int | None = None
    nodes: int | None = None
    min_nodes: int | None = None  # only with `nodes`
    cluster: object = None
    default_world: int = 1  # where neither `world` nor the cluster gives one
    gpus: int | None = None
    gpu_memory: int | None = None
    backend: str | None = None
    seed: int | None = None
    isolation: str | None = None
    timeout: float | None = None
    teardown: bool | None = None
    max_restarts: int | None = None
    data: bool | None = None
    max_steps: int | None = None
    spawns: bool | None = None
    faults: Sequence[object] = ()
    fault_flag: str = "the fault"  # how an error names a fault
    silenced: frozenset[str] = frozenset()
    job_options: JobOptions = field(default_factory=JobOptions)


@dataclass(frozen=True)
class Trial:
    job: Job
    name: str
    silenced: frozenset[str]
    loaded: LoadedScenario | None = None
    expect: Expect | None = None  # the scenario's, or a marked test's, for the job's backend
    expects_its_own: bool = True  # `expect` is the scenario's

    def with_job(self, **changes: Any) -> Trial:
        return dataclasses.replace(self, job=dataclasses.replace(self.job, **changes))

    def skip_unless_for_its_backend(self) -> None:
        meant_for = self.loaded.scenario.backends if self.loaded else None
        if meant_for and not name_among(self.job.backend, meant_for):
            raise Skipped(f"it is for {' and '.join(meant_for)}, and not for {self.job.backend}")

    def keeping_every_call(self) -> Trial:
        return self.with_job(keeps_every_call=True)


def trial_of_program(program: Script | Function, settings: RunSettings) -> Trial:
    _check_counts(settings)
    make_job = _job if settings.cluster is None else _job_on_a_cluster
    job = make_job(program, settings)
    if settings.faults:
        from emulator.scenario.base import Scope  # late, as it brings pydantic along

        scope = Scope(job.world, job.nodes, job.cluster)
        job = dataclasses.replace(job, faults=_faults((), settings, scope))
    name = program.path if isinstance(program, Script) else getattr(program.call, "__name__", "")
    return Trial(job, name, settings.silenced)


def trial_of_command(command: Command, settings: RunSettings) -> Trial:
    """The command decides how many ranks there are. The job's world is only the GPUs it sees."""
    if settings.isolation not in (None, Isolation.PROCESS.value):
        raise InputError("the ranks of a command are its own processes, and cannot be threads")
    if settings.data is False:
        raise InputError(
            "a command cannot run without data, since it could change files before it starts any "
            "rank; give its script to `dryrank run --no-data`"
        )
    is_chosen = (settings.gpus, settings.world, settings.cluster) != (None, None, None)
    command = dataclasses.replace(command, adjusts_gpus=not is_chosen)
    world = settings.world
    if world is None and settings.cluster is None:
        world = (settings.nodes or 1) * DEFAULT_COMMAND_GPUS
    plain = dataclasses.replace(
        settings, world=world, default_world=DEFAULT_COMMAND_GPUS, spawns=False, faults=()
    )
    trial = trial_of_program(command, plain)
    if not settings.faults:
        return trial
    from emulator.scenario.base import Scope  # late, as it brings pydantic along

    job = trial.job
    scope = Scope(job.world, job.nodes, job.cluster) if job.cluster else Scope(*_ANY_COMMAND)
    return trial.with_job(faults=_faults((), settings, scope))


def _check_counts(settings: RunSettings) -> None:
    for name in ("world", "nodes"):
        if (count := getattr(settings, name)) is not None:
            options.check_count(name, count)


def _job_on_a_cluster(program: Script | Function, settings: RunSettings) -> Job:
    """With no world given, the ranks fill the cluster."""
    from emulator.scenario import cluster  # late, as it brings pydantic along

    keys = cluster.read_cluster(settings.cluster, "the cluster")
    nodes, gpus = cluster.shape(keys, settings.world or 1)
    nodes = settings.nodes or nodes
    world = settings.world or nodes * gpus or (nodes if nodes > 1 else settings.default_world)
    if gpus and world > nodes * gpus:
        raise InputError(f"{world} ranks do not fit on the cluster's {nodes * gpus} GPUs")
    job = _job(program, dataclasses.replace(settings, world=world, nodes=nodes))
    return dataclasses.replace(job, cluster=cluster.build(keys, job.world, job.nodes))


def trial_of_scenario(source: str | Mapping[Any, Any], settings: RunSettings) -> Trial:
    from emulator.scenario.cluster import read_cluster
    from emulator.scenario.loading import load

    _check_counts(settings)
    options.check_timeout(settings.timeout)
    keys = None if settings.cluster is None else read_cluster(settings.cluster, "the cluster")
    loaded = load(source, settings.world, settings.nodes, keys)
    scenario, scope = loaded.scenario, loaded.scope
    own_backend = scenario.backend or _default_backend(scenario)
    if settings.backend is None and (missing := versions.lack_of(own_backend)):
        raise loaded.error(missing, "backend" if scenario.backend else "backends")
    from_scenario = RunSettings(
        backend=own_backend,
        gpus=scenario.gpus,
        gpu_memory=scenario.gpu_memory,
        seed=scenario.seed,
        isolation=scenario.isolation,
        timeout=scenario.timeout and to_seconds(scenario.timeout),
        teardown=scenario.teardown,
        max_restarts=scenario.max_restarts,
        data=scenario.data,
        max_steps=scenario.max_steps,
    )
    unset = {k: v for k, v in vars(from_scenario).items() if getattr(settings, k) is None}
    unset.update(world=scope.world, nodes=scope.nodes)
    if settings.nodes is None and scenario.nodes is not None:
        unset.update(min_nodes=scenario.nodes.least)
    settings = dataclasses.replace(settings, **unset)
    _check_that_steps_can_shrink(loaded, settings)
    if scenario.steps is not None and scope.cluster is None:
        settings = _spread_over_nodes(settings)
    job = dataclasses.replace(
        _job(_program(loaded, settings.timeout), settings),
        imposes_timeout=settings.timeout is not None,
        faults=_faults([entry.fault for entry in scenario.faults or ()], settings, scope),
        cluster=scope.cluster,
        variables=tuple((scenario.env or {}).items()),
    )
    silenced = settings.silenced.union(scenario.ignore or ())
    expect = scenario.expect and scenario.expect.on(job.backend)
    return Trial(job, scenario.name or loaded.file, silenced, loaded, expect)


def _default_backend(scenario: Scenario) -> str | None:
    """A script or an entry chooses its own, unless the scenario lists those that it is for."""
    default = DEFAULT_BACKEND.traits.name
    if scenario.backends:
        return default if default in scenario.backends else scenario.backends[0]
    return None if scenario.steps is None else default


def _check_that_steps_can_shrink(loaded: LoadedScenario, settings: RunSettings) -> None:
    from emulator.scenario.steps import every_step

    scenario, scope = loaded.scenario, loaded.scope
    if scenario.steps is None or settings.min_nodes in (None, scope.nodes):
        return
    named: dict[str, list[Sequence[int]]] = {
        "mesh": [range(scope.world)] if scenario.mesh else [],
        "groups": list((scenario.groups or {}).values()),
        "steps": [],
    }
    for step in every_step(scenario.steps):
        if step.action == "new_group":
            named["steps"].append(step.options.members)
        elif step.action == "init_process_group":
            named["steps"].append(step.ranks or step.options.ranks or (0,))
    fewest = scope.world // scope.nodes * (settings.min_nodes or 1)
    for key, groups in named.items():
        if (last := max(map(max, groups), default=0)) >= fewest:
            cause = f"a group needs rank {last}, and the world may shrink to {fewest}"
            raise loaded.error(f"{cause}; use a script, or a fixed number of nodes", key)


def _spread_over_nodes(settings: RunSettings) -> RunSettings:
    """Adds nodes if the backend needs a GPU for each rank, and one node can't have that many."""
    world = settings.world or 1
    needs_more_nodes = world > MOST_GPUS and settings.nodes == 1 and settings.gpus is None
    traits = traits_of(settings.backend)
    if not (traits and traits.needs_gpus and needs_more_nodes):
        return settings
    nodes = world // math.gcd(world, _TYPICAL_GPUS_PER_NODE)
    return dataclasses.replace(settings, nodes=nodes, min_nodes=None)


def with_expectation(trial: Trial, written: object) -> Trial:
    """Replaces the trial's expectations with an outcome, or with the keys of an `expect`."""
    from emulator.scenario import base, document  # late, as they bring pydantic along
    from emulator.scenario.expectations import Expect

    scope = trial.loaded.scope if trial.loaded else base.Scope(trial.job.world, trial.job.nodes)
    try:
        expect = base.check(Expect, document.from_python(written), scope)
    except document.DocumentError as error:
        raise InputError(f"expect: {error}") from None
    return dataclasses.replace(trial, expect=expect.on(trial.job.backend), expects_its_own=False)


def _job(program: Script | Function, settings: RunSettings) -> Job:
    if missing := versions.lack_of(settings.backend):
        raise InputError(missing)
    is_set_up = isinstance(program, Function) and settings.backend is not None
    job = Job(
        program,
        1 if settings.world is None else settings.world,
        options.isolation_for(program, settings.isolation),
        nodes=1 if settings.nodes is None else settings.nodes,
        min_nodes=None if settings.min_nodes == settings.nodes else settings.min_nodes,
        gpu_memory=settings.gpu_memory,
        seed=0 if settings.seed is None else settings.seed,
        backend=settings.backend,
        timeout=settings.timeout,
        imposes_timeout=settings.timeout is not None and not is_set_up,
        teardown=settings.teardown,
        max_restarts=0 if settings.max_restarts is None else settings.max_restarts,
        data=True if settings.data is None else settings.data,
        max_steps=settings.max_steps,
        options=settings.job_options,
    )
    if job.skips_large_tensors:  # only a whole process can be kept from changing files
        job = dataclasses.replace(job, isolation=Isolation.PROCESS)
    job = _with_spawning(options.check_job(job), settings)
    gpus = _gpus(job, settings)
    return job if gpus == job.gpus else dataclasses.replace(job, gpus=gpus)


def _with_spawning(job: Job, settings: RunSettings) -> Job:
    script = job.program
    if not isinstance(script, Script) or job.nodes > 1 or job.max_restarts:
        if settings.spawns:
            raise InputError("only a script can spawn its ranks, on one node and without restarts")
        return job
    if settings.spawns is False or not (settings.spawns or starts_its_own_ranks(script, job.world)):
        return job
    return dataclasses.replace(
        job,
        world=DEFAULT_SPAWNED if job.world == 1 else job.world,
        isolation=Isolation.PROCESS,
        teardown=False,  # the parent process decides when to end its ranks
        spawning=Spawning(adds_gpus=settings.gpus is None),
    )


def _gpus(job: Job, settings: RunSettings) -> int:
    if settings.gpus is not None:
        options.check_gpus(settings.gpus)
        return settings.gpus
    traits = traits_of(job.backend)
    return 0 if traits and not traits.uses_gpus else options.default_gpus(job.world // job.nodes)


def _faults(
    from_scenario: Sequence[Fault], settings: RunSettings, scope: Scope
) -> tuple[Fault, ...]:
    from emulator.scenario.loading import numbered, read_fault

    added = (read_fault(written, scope, settings.fault_flag) for written in settings.faults)
    return numbered([*from_scenario, *(fault for faults in added for fault in faults)])


def _program(loaded: LoadedScenario, timeout: float | None) -> Script | Function:
    from emulator.scenario.document import as_typed, plain
    from emulator.steps.program import Program

    scenario, args = loaded.scenario, loaded.scenario.args or []
    if scenario.steps is not None:
        timeout_ns = None if timeout is None else from_seconds(timeout)
        file = os.path.abspath(loaded.file) if loaded.is_a_file else loaded.file
        groups, mesh = scenario.groups or {}, loaded.scope.mesh
        steps = Program(scenario.steps, groups, timeout_ns, file, loaded.source, mesh)
        return Function(steps, takes_store=True, is_steps=True)
    words = [as_typed(args, index) for index in range(len(args))]
    for index, word in enumerate(words if scenario.script is not None else ()):
        if not isinstance(word, str) or "\0" in word:
            raise loaded.error("a script's arguments are words and numbers", "args", index)
    try:
        if scenario.script is not None:
            return find_script(str(loaded.folder / scenario.script), words)
        return Function(find_entry(scenario.entry or "", loaded.folder), tuple(plain(args)))
    except InputError as error:
        raise loaded.error(str(error), "entry" if scenario.script is None else "script") from None

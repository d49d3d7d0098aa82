"""Running a job: choosing its hosts, starting the engine, and leaving nothing behind."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import pickle
import resource
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, cast

from emulator.engine.engine import Engine
from emulator.engine.generation import Generation
from emulator.engine.spawning import SpawningEngine
from emulator.errors import InputError, MachineError
from emulator.hosts import open_files
from emulator.hosts.generator.host import GeneratorHost
from emulator.hosts.process import child
from emulator.hosts.process.coverage_data import measuring_ranks
from emulator.hosts.process.host import Child, ProcessHost
from emulator.hosts.process.preload import torch_imports
from emulator.hosts.process.preload.modules import Preloads, find_preloads
from emulator.hosts.process.servers.pool import (
    Pool,
    Server,
    can_fork,
    import_path,
    is_keeping_warm,
    keep_warm,
    pool_for_a_run,
)
from emulator.hosts.process.servers.server import Prepare, Spawn
from emulator.hosts.spawned.host import RankListener
from emulator.hosts.thread.host import ThreadHost
from emulator.hosts.thread.one_core import one_core
from emulator.kernel.choices import Choices
from emulator.launch.restarts import Execution as Execution
from emulator.launch.restarts import run_attempts, with_scratch
from emulator.model.dates import Clocks
from emulator.model.job import Function, Isolation, Job, Script
from emulator.model.trace.records import RankLocations, Status, Trace
from emulator.runtime.children.descendants import Descendants, release_or_report
from emulator.runtime.output import Echo
from emulator.temp_folders import temporary_folder

Hosts = Sequence[ThreadHost] | Sequence[ProcessHost] | Sequence[GeneratorHost]

_one_run_at_a_time = threading.Lock()
# Whoever keeps the seams open between runs sets this, to close them for the length of one.
make_way: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, with where each rank was."""

    def __init__(self, whereabouts: RankLocations) -> None:
        super().__init__()
        self.whereabouts = whereabouts


def emulate(job: Job, echo: Echo | None = None, choices: Choices | None = None) -> Execution:
    if not _one_run_at_a_time.acquire(blocking=False):
        raise InputError("a run is already under way in this process")
    try:
        with (
            make_way(),
            with_scratch(dataclasses.replace(job, clocks=Clocks.starting(job.start_time))) as job,
            keep_warm() if job.max_restarts else contextlib.nullcontext(),
        ):
            if job.spawning:
                return _with_a_parent(job, echo, choices or Choices(job.seed))
            attempt = functools.partial(_attempt, echo, choices or Choices(job.seed), [])
            return run_attempts(job, attempt)
    finally:
        _one_run_at_a_time.release()


def _attempt(echo: Echo | None, choices: Choices, earlier: list[Engine], job: Job) -> Execution:
    start = _threads if job.isolation is Isolation.THREAD else _processes
    with (_generators if job.on_shapes else start)(job, echo) as hosts:
        engine = Engine(job, hosts, choices)
        if earlier:
            engine.inherit(earlier.pop())
        earlier.append(engine)
        trace = _run(engine)
        if not job.runs_steps:
            has_succeeded = all(end.status is Status.FINISHED for end in trace.ends.values())
            release_or_report(job, trace, has_succeeded, _finished(hosts))
    for host in hosts:
        for name in host.left_behind if isinstance(host, ThreadHost) else ():
            trace.notices.append(
                f"The thread {name!r} is blocked in native code and could not be ended. "
                "Process isolation can end anything."
            )
    return Execution(trace, engine.values, [host.output for host in hosts])


def _finished(hosts: Hosts) -> list[Descendants]:
    own = (host for host in hosts if isinstance(host, ThreadHost | ProcessHost))
    return [host.descendants for host in own if host.has_finished]


def _run(engine: Engine) -> Trace:
    try:
        return engine.run()
    except KeyboardInterrupt:
        raise Interrupted(engine.whereabouts()) from None


def _with_a_parent(job: Job, echo: Echo | None, choices: Choices) -> Execution:
    assert job.spawning is not None
    with temporary_folder() as folder:
        spawning = dataclasses.replace(job.spawning, folder=folder)
        job = dataclasses.replace(job, spawning=spawning, world=1)
        with (
            measuring_ranks(folder),
            _processes(job, echo) as (parent,),
            contextlib.closing(RankListener(folder, echo)) as door,
        ):
            end = (trace := _run(family := SpawningEngine(job, parent, door.adopt, choices))).parent
            assert isinstance(parent, ProcessHost)
            release_or_report(job, trace, parent.has_finished, _finished([parent, *door.hosts]))
    *before, last = family.generations
    if not last.trace.world:
        last.count_the_parent_as_a_rank(parent)
    execution = execution_of(last, end is not None and end.status is not Status.FINISHED)
    earlier = tuple(execution_of(each, parent_failed=False) for each in before)
    return execution._replace(earlier=earlier, parents_output=parent.output)


def execution_of(generation: Generation, parent_failed: bool) -> Execution:
    outputs = [host.output for host in cast(Hosts, generation.hosts)]
    return Execution(generation.review(parent_failed), [None] * len(outputs), outputs)


def _namespaces(job: Job) -> list[dict[str, object]]:
    program = job.program
    return [program.namespace] if isinstance(program, Function) else []


def _generators(job: Job, echo: Echo | None) -> contextlib.AbstractContextManager[Hosts]:
    from emulator.shapes.cast import generators

    return generators(job, echo)


@contextlib.contextmanager
def _threads(job: Job, echo: Echo | None) -> Iterator[Hosts]:
    from emulator.hosts.seams import open_seams
    from emulator.hosts.thread.shared_process import SharedProcess

    hosts = [ThreadHost(index, echo) for index in range(job.world)]
    stage = SharedProcess(job, hosts, [host.output for host in hosts])
    with open_seams(*_namespaces(job)), stage, one_core(), contextlib.ExitStack() as stops:
        for host in reversed(hosts):
            host.stage = stage
            stops.callback(host.stop)
        yield hosts


@contextlib.contextmanager
def _processes(job: Job, echo: Echo | None) -> Iterator[Hosts]:
    hosts: list[ProcessHost] = []
    if isinstance(job.program, Function):
        open_files.find()  # before the run opens its own
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(temporary_folder())
        stack.enter_context(measuring_ranks(folder))
        servers = stack.enter_context(contextlib.ExitStack())
        stack.callback(_stop_all, hosts)
        try:
            _allow_open_files(4 * job.world)
            hosts.extend(ProcessHost(index, folder, echo) for index in range(job.world))
            has_the_callers_seed = isinstance(job.program, Function) and not job.rank_hash_seeds
            if has_the_callers_seed and can_fork() and _can_fork_the_caller():
                _fork_the_caller(job, hosts, folder)
            else:
                _spawn(job, hosts, folder, servers)
        except OSError as error:
            raise MachineError(f"cannot start {job.world} processes: {error.strerror}") from None
        yield hosts


def _stop_all(hosts: Sequence[ProcessHost]) -> None:
    for host in hosts:
        host.signal_to_end()  # first, so that they die side by side
    for host in hosts:
        host.close()


def _allow_open_files(more: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 < soft < 2 * more:
        with contextlib.suppress(ValueError, OSError):
            wanted = soft + more if hard == resource.RLIM_INFINITY else min(soft + more, hard)
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def can_fork_here() -> bool:
    """CUDA, which can spoil a fork, is not at work in a process that has not imported torch."""
    return can_fork() and ("torch" not in sys.modules or _can_fork_the_caller())


def _can_fork_the_caller() -> bool:
    from emulator.hosts.seams import can_fork_this_process

    return can_fork_this_process()


def _fork_the_caller(job: Job, hosts: Sequence[ProcessHost], folder: str) -> None:
    from emulator.hosts.seams import keep_to_one_thread, open_seams
    from emulator.launch.worker import guest, settle_in
    from emulator.runtime.children import callers_threads

    assert isinstance(job.program, Function)
    torch_imports.import_here(torch_imports.expected_of(job.program))
    for stream in (sys.stdout, sys.stderr):
        stream.flush()
    child.flush_inherited_files()
    with open_seams(*_namespaces(job)) as patches:
        keep_to_one_thread(patches)
        callers_threads.install(patches)
        if (index := _fork_for(hosts)) is not None:
            for host in hosts:
                host.channel.close()
                if host is not hosts[index]:
                    host.far_end.close()
            ahead = functools.partial(settle_in, job, index)
            child.live(index, folder, hosts[index].far_end, guest(lambda: job, index), ahead)


def _fork_for(hosts: Sequence[ProcessHost]) -> int | None:
    """In a child, its rank. Nothing is done between forks, where every write would fault."""
    pids: list[int] = []
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # of a fork beside threads
            for index in range(len(hosts)):
                pids.append(os.fork())
                if pids[-1] == 0:
                    return index
        return None
    finally:
        for host, pid in zip(hosts, pids if all(pids) else (), strict=False):
            host.adopt(Child(pid, functools.partial(_reap, pid)))


def _reap(pid: int) -> int:
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _spawn(
    job: Job, hosts: Sequence[ProcessHost], folder: str, stack: contextlib.ExitStack
) -> None:
    """From fork servers, or where there is no fork from an interpreter for each rank."""
    data, fork = pickled(job), can_fork()
    preloads = preloads_of(job.program)
    starts = [(*preloads.variables, ("PYTHONHASHSEED", seed)) for seed in _hash_seeds(job)]
    pool, stays = stack.enter_context(pool_for_a_run()), not fork and is_keeping_warm()
    if fork:
        servers = [pool.get(variables) for variables in starts]
    else:
        servers = []
        stack.callback(_release, pool if stays else None, servers, hosts)
        servers.extend(map(pool.take, starts))
        learned = torch_imports.for_a_reused_interpreter(job.program) if stays else ()
        preloads = Preloads((*preloads.torch, *learned))
    prepare = Prepare(preloads, tuple(job.environment(0)), import_path(), fork, stays)
    for server in dict.fromkeys(servers):
        server.prepare(prepare)
    surroundings = os.getcwd(), import_path(), dict(os.environ)
    for index, (host, server) in enumerate(zip(hosts, servers, strict=True)):
        spawn = Spawn(index, folder, data, *surroundings, fork)
        host.adopt(server.spawn(spawn, host.far_end))


def _release(pool: Pool | None, servers: list[Server], hosts: Sequence[ProcessHost]) -> None:
    """Those that have ended with their ranks are replaced at once, to be warm for the next run."""
    for place, (server, host) in enumerate(zip(servers, hosts, strict=False)):
        if not host.is_staying:
            server.close()
            servers[place] = server if pool is None else Server(server.variables)
    if pool is not None:
        pool.give_back(servers)


def preloads_of(program: Script | Function) -> Preloads:
    if isinstance(program, Script):
        return find_preloads(program)
    return Preloads((*program.preloads, *torch_imports.expected_of(program)))


def warm_up(job: Job, hash_seeds: Iterable[int]) -> None:
    """Has the fork servers that later runs will need make their imports side by side."""
    preloads = preloads_of(job.program)
    with pool_for_a_run() as pool:
        for seed in hash_seeds if can_fork() else ():
            server = pool.get((*preloads.variables, ("PYTHONHASHSEED", str(seed))))
            server.prepare(Prepare(preloads, tuple(job.environment(0)), import_path()))


def fixed_hash_seed() -> str | None:
    """A seed that the user has fixed holds for all ranks, as under torchrun."""
    fixed = os.environ.get("PYTHONHASHSEED", "")
    return None if fixed in ("random", "") else fixed


def _hash_seeds(job: Job) -> list[str]:
    """One for each rank. Those of a replay file may be for fewer."""
    if chosen := job.rank_hash_seeds:
        return [str(chosen[rank % len(chosen)]) for rank in range(job.world)]
    count = job.hash_seeds if job.is_script else 1
    return [fixed_hash_seed() or str(job.hash_seed(rank % count)) for rank in range(job.world)]


class _Pickled(NamedTuple):
    data: bytes

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self.data,)


def pickled(job: Job) -> bytes:
    if isinstance(job.program, Script):
        return pickle.dumps(job)
    from emulator.hosts.pickling import functions, module_state

    program = job.program
    needs_state = not (program.is_steps or program.packs_module_state)
    try:
        if not program.pickle:
            program.pickle.append((module_state if needs_state else functions).dumps(program))
        return functions.dumps(job, lambda it: _Pickled(*program.pickle) if it is program else None)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"the function cannot be sent to another process: {error}") from None

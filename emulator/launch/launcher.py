"""Running a job: choosing its hosts, running the engine, and collecting what came of it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import cast

from emulator.engine.engine import Engine
from emulator.engine.generation import Generation
from emulator.engine.spawning import SpawningEngine
from emulator.errors import InputError
from emulator.hosts.attached.helper_host import admitting_helpers
from emulator.hosts.generator.host import GeneratorHost
from emulator.hosts.process.coverage_data import collecting_coverage
from emulator.hosts.process.host import ProcessHost
from emulator.hosts.process.servers.pool import keep_warm
from emulator.hosts.spawned.host import RankListener
from emulator.hosts.thread.host import ThreadHost
from emulator.kernel.choices import Choices
from emulator.launch.interrupts import run_engine
from emulator.launch.process_ranks import process_hosts
from emulator.launch.restarts import Execution, run_attempts, with_scratch
from emulator.model.dates import Clocks
from emulator.model.job import Function, Isolation, Job
from emulator.model.trace.waits import Status
from emulator.runtime.children import sweeper
from emulator.runtime.children.descendants import Descendants, release_or_report
from emulator.runtime.files.overlay.changes import notices_of_changes
from emulator.runtime.output import Echo
from emulator.temp_folders import temporary_folder

Hosts = Sequence[ThreadHost] | Sequence[ProcessHost] | Sequence[GeneratorHost]

_one_run_at_a_time = threading.Lock()
# The pytest plugin keeps the seams open between runs, and sets this to close them during one.
suspend_seams: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext


def emulate(job: Job, echo: Echo | None = None, choices: Choices | None = None) -> Execution:
    """Runs a job to its end, restarts included."""
    if "emulator.hosts.hooked.below_command" in sys.modules:
        raise InputError("a run cannot start below `dryrank exec`; run it by itself")
    if not _one_run_at_a_time.acquire(blocking=False):
        raise InputError("a run is already under way in this process")
    try:
        with (
            suspend_seams(),
            sweeper.for_a_run(),
            with_scratch(job.with_resources(clocks=Clocks.starting(job.options.start_time))) as job,
            keep_warm() if job.max_restarts else contextlib.nullcontext(),
        ):
            if job.is_command:
                from emulator.launch.command.run import run_command  # late, as it imports psutil

                return run_command(job, echo, choices or Choices(job.seed))
            if job.spawning:
                execution = _run_spawning_script(job, echo, choices or Choices(job.seed))
            else:
                attempt = functools.partial(_run_attempt, echo, choices or Choices(job.seed), [])
                execution = run_attempts(job, attempt)
            if job.skips_large_tensors and job.resources.folder:
                execution.trace.notices += notices_of_changes(job.resources.folder)
            return execution
    finally:
        _one_run_at_a_time.release()


def _run_attempt(echo: Echo | None, choices: Choices, earlier: list[Engine], job: Job) -> Execution:
    """`earlier` holds the previous attempt's engine, whose store the ranks still use."""
    with _start_hosts(job, echo) as hosts:
        engine = Engine(job, hosts, choices)
        if earlier:
            engine.inherit(earlier.pop())
        earlier.append(engine)
        processes = [host for host in hosts if isinstance(host, ProcessHost)]
        with admitting_helpers(engine, job, processes):
            trace = run_engine(engine)
        if not job.runs_steps:
            has_succeeded = all(end.status is Status.FINISHED for end in trace.ends.values())
            release_or_report(job, trace, has_succeeded, _descendants_of_finished(hosts))
    for host in hosts:
        for name in host.left_behind if isinstance(host, ThreadHost) else ():
            trace.notices.append(
                f"The thread {name!r} is blocked in native code and could not be ended. "
                "Process isolation can end anything."
            )
    return Execution(trace, engine.values, [host.output for host in hosts])


def _descendants_of_finished(hosts: Hosts) -> list[Descendants]:
    own = (host for host in hosts if isinstance(host, ThreadHost | ProcessHost))
    return [host.descendants for host in own if host.has_finished]


def _run_spawning_script(job: Job, echo: Echo | None, choices: Choices) -> Execution:
    """Runs a script that starts its own ranks. The script's process is their parent."""
    assert job.spawning is not None
    with temporary_folder() as folder:
        spawning = dataclasses.replace(job.spawning, folder=folder)
        job = dataclasses.replace(job, spawning=spawning, world=1)
        with (
            collecting_coverage(folder),
            process_hosts(job, echo) as (parent,),
            contextlib.closing(RankListener(folder, echo)) as listener,
        ):
            engine = SpawningEngine(job, parent, listener.accept, choices)
            trace = run_engine(engine)
            descendants = _descendants_of_finished([parent, *listener.hosts])
            release_or_report(job, trace, parent.has_finished, descendants)
    *previous, last = engine.generations
    if not last.trace.world:
        last.count_parent_as_rank(parent)
    parent_failed = trace.parent is not None and trace.parent.status is not Status.FINISHED
    execution = execution_of(last, parent_failed)
    earlier = tuple(execution_of(generation, parent_failed=False) for generation in previous)
    return execution._replace(earlier=earlier, parents_output=parent.output)


def execution_of(generation: Generation, parent_failed: bool) -> Execution:
    outputs = [host.output for host in cast(Hosts, generation.hosts)]
    return Execution(generation.trace_to_diagnose(parent_failed), [None] * len(outputs), outputs)


def _start_hosts(job: Job, echo: Echo | None) -> contextlib.AbstractContextManager[Hosts]:
    if job.without_data:
        from emulator.hosts.generator.ranks import generator_hosts

        return generator_hosts(job, echo)
    return (_thread_hosts if job.isolation is Isolation.THREAD else process_hosts)(job, echo)


@contextlib.contextmanager
def _thread_hosts(job: Job, echo: Echo | None) -> Iterator[Hosts]:
    from emulator.hosts.seams import open_seams
    from emulator.hosts.thread.shared_process import SharedProcess

    namespaces = [job.program.namespace] if isinstance(job.program, Function) else []
    hosts = [ThreadHost(index, echo) for index in range(job.world)]
    shared = SharedProcess(job, hosts, [host.output for host in hosts])
    with open_seams(*namespaces), shared, contextlib.ExitStack() as stops:
        for host in reversed(hosts):
            host.process = shared
            stops.callback(host.stop)
        yield hosts

"""Restarting a job's ranks after a failure, as torchrun does, both emulated and on hardware."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from emulator.engine.inbox import with_inbox
from emulator.launch.elastic import NodePool, note_active_nodes
from emulator.model.active_nodes import ActiveNodes
from emulator.model.faults.fault import Fault, FaultKind
from emulator.model.job import EntryPoint, Function, Isolation, Job
from emulator.model.trace.rank_events import INVALIDATING_LIMITS, is_emulator_limit
from emulator.model.trace.trace import Trace
from emulator.model.trace.waits import Status
from emulator.runtime.output import Output
from emulator.temp_folders import temporary_folder


class Execution(NamedTuple):
    """The trace, return values and output of one generation of ranks."""

    trace: Trace
    values: list[object]
    outputs: list[Output]
    earlier: tuple[Execution, ...] = ()  # the run's generations before this one, in order
    parents_output: Output | None = None  # only for a script that starts its own ranks


def run_attempts(job: Job, run: Callable[[Job], Execution]) -> Execution:
    """Calls `run` for each attempt, with the job's nodes, start time and faults adjusted to it."""
    jobs = [_next_attempt(job, (), 0, None) if job.faults else job]
    if not job.max_restarts:
        return run(jobs[0])
    done, pool = [run(jobs[0])], NodePool(job)
    while _may_go_on(trace := done[-1].trace):
        has_failed = _has_failed(trace)
        if not (jobs[-1].is_restartable if has_failed else trace.ended_on_purpose):
            break
        if (start := pool.next_attempt(trace, has_failed)) is None:
            break
        earlier = [(each, attempt.trace) for each, attempt in zip(jobs, done, strict=True)]
        jobs.append(_next_attempt(job, earlier, start, pool.active_nodes))
        done.append(run(jobs[-1]))
        note_active_nodes(done[-1].trace, pool.active_nodes)
    return done[-1]._replace(earlier=tuple(done[:-1])) if len(done) > 1 else done[0]


def _next_attempt(
    job: Job, earlier: Sequence[tuple[Job, Trace]], start: int, active: ActiveNodes | None
) -> Job:
    faults = []
    for fault in job.faults:
        fired_on = [
            None if firing.rank is None else each.first_numbers([firing.rank])[0]
            for each, trace in earlier
            for firing in trace.firings(fault)
        ]
        faults.append(fault.for_attempt(len(earlier), start, fired_on))
    job = replace(job, attempt=len(earlier), start=start, faults=tuple(faults), active_nodes=active)
    return job if active is None or active.is_everyone else _shrunk(job, active)


def _shrunk(job: Job, active: ActiveNodes) -> Job:
    cluster, nodes = job.effective_cluster, len(active.nodes)
    return replace(
        job,
        world=nodes * active.ranks_per_node,
        nodes=nodes,
        cluster=cluster and replace(cluster, in_use=active.nodes),
        faults=tuple(_on_fewer_nodes(fault, active) for fault in job.faults),
    )


def _on_fewer_nodes(fault: Fault, active: ActiveNodes) -> Fault:
    """A fault that names its attempt uses that attempt's numbers. Any other keeps to its nodes."""
    moved = fault.renumbered(active.numbers_of)
    if fault.attempt is not None:
        return replace(fault, part=moved.part)
    return moved if moved.ranks else moved.disarmed()


def _has_failed(trace: Trace) -> bool:
    """torchrun notices a failure but not a hang."""
    failed = (end for end in trace.ends.values() if end.status is Status.FAILED)
    return any(not (end.fault and end.fault.silent) for end in failed)


def _may_go_on(trace: Trace) -> bool:
    """torchrun cannot restart once its store has crashed."""
    if any(is_emulator_limit(event.event, INVALIDATING_LIMITS) for event in trace.events):
        return False
    return not any(injection.fault.kind is FaultKind.STORE_CRASH for injection in trace.injections)


@contextlib.contextmanager
def with_scratch(job: Job) -> Iterator[Job]:
    """Yields the job with its inbox and its scratch folder, which are removed afterwards."""
    is_plain = isinstance(job.program, Function) and not isinstance(job.program.call, EntryPoint)
    needs_folder = job.max_restarts or job.mentions_scratch
    with with_inbox(job) as job:
        if is_plain and job.isolation is Isolation.THREAD and not needs_folder:
            yield job  # creating a folder would take much of a small run's time
            return
        with temporary_folder() as folder:
            os.mkdir(scratch := os.path.join(folder, "scratch"))
            yield job.with_scratch(scratch).with_resources(folder=folder)

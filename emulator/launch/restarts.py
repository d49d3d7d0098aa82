"""Restarting a job's ranks after a failure, as torchrun does, both emulated and on hardware."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from emulator.engine.inbox import with_inbox
from emulator.model.faults.fault import FaultKind
from emulator.model.job import RESTART_TIME, EntryPoint, Function, Isolation, Job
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
    """Calls `run` for each attempt, with the job's start time and faults adjusted to it."""
    done = [run(_next_attempt(job, ()) if job.faults else job)]
    while len(done) <= job.max_restarts and _needs_restart(done[-1].trace):
        done.append(run(_next_attempt(job, [attempt.trace for attempt in done])))
    return done[-1]._replace(earlier=tuple(done[:-1])) if len(done) > 1 else done[0]


def _next_attempt(job: Job, earlier: Sequence[Trace]) -> Job:
    start = earlier[-1].duration + RESTART_TIME if earlier else 0
    faults = []
    for fault in job.faults:
        fired_on = [firing.rank for trace in earlier for firing in trace.firings(fault)]
        faults.append(fault.for_attempt(len(earlier), start, fired_on))
    return dataclasses.replace(job, attempt=len(earlier), start=start, faults=tuple(faults))


def _needs_restart(trace: Trace) -> bool:
    """torchrun notices a failure but not a hang, and cannot restart once its store has crashed."""
    failed = [end for end in trace.ends.values() if end.status is Status.FAILED]
    if any(is_emulator_limit(event.event, INVALIDATING_LIMITS) for event in trace.events):
        return False
    if any(injection.fault.kind is FaultKind.STORE_CRASH for injection in trace.injections):
        return False
    return any(not (end.fault and end.fault.silent) for end in failed)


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

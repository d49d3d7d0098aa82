"""Starting a job's ranks anew after a failure, as torchrun does. Both modes go through here."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from emulator.engine.inbox import with_an_inbox
from emulator.model.faults.attempts import for_attempt
from emulator.model.faults.fault import FaultKind
from emulator.model.job import RESTART_TIME, Entry, Function, Isolation, Job
from emulator.model.trace.records import Status, Trace
from emulator.model.trace.unseen import DERAILING, is_unseen
from emulator.runtime.output import Output
from emulator.temp_folders import temporary_folder


class Execution(NamedTuple):
    """What came of one generation of ranks."""

    trace: Trace
    values: list[object]
    outputs: list[Output]
    earlier: tuple[Execution, ...] = ()  # the run's generations before this one, in order
    parents_output: Output | None = None  # of a script that starts its own ranks


def run_attempts(job: Job, run: Callable[[Job], Execution]) -> Execution:
    """`run` gets the job as it stands for each attempt."""
    done = [run(_next_attempt(job, ()) if job.faults else job)]
    while len(done) <= job.max_restarts and _calls_for_a_restart(done[-1].trace):
        done.append(run(_next_attempt(job, [each.trace for each in done])))
    return done[-1]._replace(earlier=tuple(done[:-1])) if len(done) > 1 else done[0]


def _next_attempt(job: Job, earlier: Sequence[Trace]) -> Job:
    start = earlier[-1].duration + RESTART_TIME if earlier else 0
    faults = tuple(
        for_attempt(
            fault, len(earlier), start, [it.rank for t in earlier for it in t.firings(fault)]
        )
        for fault in job.faults
    )
    return dataclasses.replace(job, attempt=len(earlier), start=start, faults=faults)


def _calls_for_a_restart(trace: Trace) -> bool:
    """The launcher notices a failure, but not a hang. Without its store it cannot go on."""
    failed = [end for end in trace.ends.values() if end.status is Status.FAILED]
    if any(is_unseen(it.remark, DERAILING) for it in trace.remarks):
        return False
    if any(it.fault.kind is FaultKind.STORE_CRASH for it in trace.injections):
        return False
    return any(not (end.fault and end.fault.silent) for end in failed)


@contextlib.contextmanager
def with_scratch(job: Job) -> Iterator[Job]:
    """The job with its temporary files."""
    with with_an_inbox(job) as job, _with_a_folder(job) as job:
        yield job


@contextlib.contextmanager
def _with_a_folder(job: Job) -> Iterator[Job]:
    """A plain function on threads gets no folder: making one would be much of a small run."""
    is_plain = isinstance(job.program, Function) and not isinstance(job.program.call, Entry)
    needs_one = job.max_restarts or job.mentions_scratch
    if is_plain and job.isolation is Isolation.THREAD and not needs_one:
        yield job
        return
    with temporary_folder() as folder:
        os.mkdir(scratch := os.path.join(folder, "scratch"))
        yield dataclasses.replace(job.with_scratch(scratch), folder=folder)

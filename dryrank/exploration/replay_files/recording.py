"""From runs to a replay file, and from its record to where a later run left it."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import xxhash

from dryrank.exploration.replay_files import naming, schema
from dryrank.exploration.replay_files.schema import (
    Options,
    Program,
    ReplayFile,
    SavedDeparture,
    SavedRun,
)
from dryrank.exploration.runs import schedule_diff
from dryrank.exploration.runs.run import Harness, Run, cause_of
from dryrank.exploration.schedules.event_log import LoggedEvent
from dryrank.inputs import trials
from dryrank.result import Result
from emulator.diagnosis import wording
from emulator.diagnosis.findings import Row
from emulator.model.job import Job
from emulator.model.units import to_seconds

SETTINGS = (
    "world",
    "nodes",
    "gpus",
    "seed",
    "backend",
    "isolation",
    "timeout",
    "teardown",
    "max_restarts",
)
OF_THE_JOB = (
    "wall_limit",
    "outside_wait",
    "hash_seeds",
    "master_addr",
    "master_port",
    "role",
    "run_id",
)

_MOST_EVENTS = 4000
_MOST_EXPLAINED = 20  # departures


def save(
    path: str | os.PathLike[str],
    subject: Harness,
    runs: Sequence[Run],
    result: Result,
    program: Program | None = None,
) -> list[str]:
    """Gives what the user should be told of the file."""
    home, operations = Path(path).resolve().parent, dict[str, int]()
    saved, cause = [_saved(run, operations) for run in runs], cause_of(result)
    content = ReplayFile(
        dryrank="replay",
        format=schema.FORMAT,
        finding=f"{cause.kind}: {cause.message}" if cause else "; ".join(result.unmet) or "none",
        program=program or naming.name_program(subject.trial, home),
        folder=naming.relative(os.curdir, home),
        start_time=result.start_time,
        options=_options(subject, home),
        faults=list(runs[-1].case.faults),
        runs=saved,
        operations=list(operations),
    )
    schema.write(path, content)
    advice = "Look for tokens and passwords in it before you commit or share it."
    return [f"{os.fspath(path)} holds {what}. {advice}" for what in _private(content.program)]


def _private(program: Program) -> Iterator[str]:
    if program.args:
        yield "the program's arguments"
    if program.test is not None and program.test.endswith("]"):
        yield "the test's id, which shows its arguments"
    if isinstance(program.scenario, dict) and any(map(program.scenario.get, ("args", "env"))):
        yield "the scenario, with its arguments and variables"


def _options(subject: Harness, home: Path) -> Options:
    """Only what is not the scenario's or the default, so that a mended scenario counts."""
    trial, job = subject.trial, subject.trial.job
    usual, silenced = Job(job.program, job.world, job.isolation), trial.silenced
    if (loaded := trial.loaded) is not None:
        source = loaded.file if loaded.is_a_file else loaded.data
        own = trials.of_scenario(source, trials.Settings(world=job.world, nodes=job.nodes))
        usual, silenced = own.job, silenced - own.silenced
    values: dict[str, Any] = {
        name: value
        for name in (*SETTINGS, *OF_THE_JOB)
        if (value := getattr(job, name)) != getattr(usual, name)
    }
    values.update(world=job.world, nodes=job.nodes, gpus=job.gpus, isolation=job.isolation.value)
    if job.cluster not in (None, usual.cluster):
        values["cluster"] = job.cluster and job.cluster.written
    if job.is_script:
        values["spawns"] = job.spawning is not None
    if job.spawning is not None and job.spawning.adds_gpus:
        del values["gpus"]
    return Options(
        **values,
        faults=[fault.text for fault in job.faults[len(usual.faults) :]],
        ignore=sorted(silenced),
        varies=sorted(subject.varies),
        expect=subject.expect,
        check=subject.check and naming.name_function(subject.check, home),
        compare=subject.compare and naming.name_function(subject.compare, home),
        lag=to_seconds(subject.lag),
    )


def _saved(run: Run, operations: dict[str, int]) -> SavedRun:
    is_short = len(run.case.schedule) <= _MOST_EXPLAINED
    meanings = schedule_diff.sentences(run) if is_short else itertools.repeat("")
    events = (
        f"{it.rank}:{operations.setdefault(it.what, len(operations))}:{_mark(it)}"
        for it in run.events[:_MOST_EVENTS]
    )
    return SavedRun(
        departures=[
            SavedDeparture(means=means, **departure._asdict())
            for departure, means in zip(run.case.schedule, meanings, strict=False)
        ],
        hash_seeds=list(run.case.hash_seeds),
        digest=run.result.digest,
        events=" ".join(events),
    )


def _mark(event: LoggedEvent) -> str:
    """Of its time and values. A change that one mark misses nearly always shows in the next."""
    return xxhash.xxh3_64_hexdigest(f"{event.time} {event.content}".encode())[:2]


def where_it_left(run: Run, saved: SavedRun, operations: Sequence[str]) -> str | None:
    """None if it is the run that was recorded."""
    if run.result.digest == saved.digest:
        return None
    recorded = [entry.split(":") for entry in saved.events.split()]
    pairs = itertools.zip_longest(run.events[:_MOST_EVENTS], recorded)
    for number, (event, entry) in enumerate(pairs, start=1):
        head = f"The run left the record at event {number}"
        if entry is None:
            return f"{head}, where the record ends\n\n{_row(event, 'get[s] to {}')}"
        rank, what = int(entry[0]), operations[int(entry[1])]
        then = f"where {wording.ranks([rank])} got to {what}"
        if event is None:
            return f"{head}, {then}. It has ended by then."
        if (event.rank, event.what) != (rank, what):
            return f"{head}, {then}\n\n{_row(event, 'get[s] to {} instead')}"
        if _mark(event) != entry[2]:
            return f"{head}\n\n{_row(event, 'get[s] to {} with other values, or at another time')}"
    return f"The run left the record after its first {len(recorded):,} events, as its digest shows."


def _row(event: LoggedEvent, text: str) -> str:
    return schedule_diff.table([Row((event.rank,), text.format(event.what), event.site)])

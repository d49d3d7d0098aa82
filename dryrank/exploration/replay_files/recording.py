"""Saving runs as a replay file, and finding where a later run diverges from the saved one."""

from __future__ import annotations

import itertools
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import xxhash

from dryrank.exploration.replay_files import schema
from dryrank.exploration.replay_files.schema import (
    SavedDeparture,
    SavedFunction,
    SavedOptions,
    SavedProgram,
    SavedReplay,
    SavedRun,
)
from dryrank.exploration.runs import schedule_diff
from dryrank.exploration.runs.harness import ExploredRun, Harness, main_finding
from dryrank.exploration.schedules.event_log import LoggedEvent
from dryrank.inputs import trials
from dryrank.result import Result
from emulator.diagnosis import wording
from emulator.diagnosis.findings import Row
from emulator.errors import InputError
from emulator.model.job import EntryPoint, Job, JobOptions, Script
from emulator.model.units import to_seconds

# Fields of Job and of JobOptions that are saved where they differ from the default.
# The start time is saved apart from the options.
_JOB_FIELDS = (
    *("seed", "backend", "timeout", "teardown", "max_restarts", "min_nodes", "gpu_memory"),
    *("data", "max_steps"),
)
_JOB_OPTIONS = [field.name for field in fields(JobOptions) if field.name != "start_time"]

_MAX_EVENTS = 4000
_MAX_EXPLAINED = 20  # the departures of a longer schedule are saved with an empty `means`


def save(
    path: str | os.PathLike[str],
    harness: Harness,
    runs: Sequence[ExploredRun],
    result: Result,
    program: SavedProgram | None = None,
) -> list[str]:
    """Returns notices about parts of the file that may hold secrets."""
    folder, operations = Path(path).resolve().parent, dict[str, int]()
    saved, finding = [_saved_run(run, operations) for run in runs], main_finding(result)
    summary = f"{finding.kind}: {finding.message}" if finding else "; ".join(result.unmet)
    content = SavedReplay(
        dryrank="replay",
        format=schema.FORMAT,
        finding=summary or "none",
        program=program or _name_program(harness.trial, folder),
        folder=_relative(os.curdir, folder),
        start_time=result.start_time,
        turn_numbering=schema.TURN_NUMBERING,
        options=_options(harness, folder),
        faults=list(runs[-1].case.faults),
        runs=saved,
        operations=list(operations),
    )
    schema.write(path, content)
    advice = "Look for tokens and passwords in it before you commit or share it."
    secrets = _possible_secrets(content.program)
    return [f"{os.fspath(path)} holds {what}. {advice}" for what in secrets]


def _possible_secrets(program: SavedProgram) -> Iterator[str]:
    if program.args:
        yield "the program's arguments"
    if program.test is not None and program.test.endswith("]"):
        yield "the test's id, which shows its arguments"
    if isinstance(program.scenario, dict) and any(map(program.scenario.get, ("args", "env"))):
        yield "the scenario, with its arguments and variables"


def _relative(path: str | os.PathLike[str], base: Path) -> str:
    """The path stays absolute if it shares only the root with `base`: they won't move together."""
    path = os.path.realpath(path)
    share_only_root = os.path.commonpath([path, base]) == base.anchor
    return path if share_only_root else os.path.relpath(path, base)


def _is_plain_data(value: object) -> bool:
    try:
        return repr(json.loads(json.dumps(value, allow_nan=False))) == repr(value)
    except (TypeError, ValueError):
        return False


def _name_program(trial: trials.Trial, base: Path) -> SavedProgram:
    program, loaded = trial.job.program, trial.loaded
    if loaded is not None and loaded.is_a_file:
        return SavedProgram(scenario=_relative(loaded.file, base))
    if loaded is not None:
        if not _is_plain_data(loaded.data):
            raise InputError("a scenario that holds more than plain data cannot be saved")
        return SavedProgram(scenario=loaded.data)
    if isinstance(program, Script) and program.module:
        return SavedProgram(module=program.module, args=list(program.args))
    if isinstance(program, Script):
        return SavedProgram(script=_relative(program.path, base), args=list(program.args))
    named = _name_function(program.call, base)
    if _is_plain_data(args := list(program.args)):
        return SavedProgram(function=named, args=args)
    return SavedProgram(function=SavedFunction(name=named.name))


def _name_function(function: Any, base: Path) -> SavedFunction:
    if isinstance(function, EntryPoint):
        return SavedFunction(
            name=f"{function.module}:{function.name}", path=_relative(function.folder, base)
        )
    name = getattr(function, "__qualname__", type(function).__qualname__)
    namespace = getattr(function, "__globals__", {})
    file = Path(namespace.get("__file__") or "")
    if namespace.get(name) is not function or file.suffix != ".py":
        return SavedFunction(name=name)
    module_path, location = namespace["__name__"].split("."), file.resolve().with_suffix("")
    location = location.parent if location.name == "__init__" else location
    if list(location.parts[-len(module_path) :]) != module_path:
        module_path = [location.name]  # run as __main__, or loaded under another name
    folder = location.parents[len(module_path) - 1]
    return SavedFunction(name=f"{'.'.join(module_path)}:{name}", path=_relative(folder, base))


def _options(harness: Harness, folder: Path) -> SavedOptions:
    """Leaves out the scenario's own values and the defaults, so that later edits take effect."""
    trial, job = harness.trial, harness.trial.job
    default, silenced = Job(job.program, job.world, job.isolation), trial.silenced
    if (loaded := trial.loaded) is not None:
        source = loaded.file if loaded.is_a_file else loaded.data
        scenario = trials.trial_of_scenario(
            source, trials.RunSettings(world=job.world, nodes=job.nodes)
        )
        default, silenced = scenario.job, silenced - scenario.silenced
    values = _changed(_JOB_FIELDS, job, default)
    values |= _changed(_JOB_OPTIONS, job.options, default.options)
    values.update(world=job.world, nodes=job.nodes, gpus=job.gpus, isolation=job.isolation.value)
    if job.cluster not in (None, default.cluster):
        values["cluster"] = job.cluster and job.cluster.written
    if job.is_script:
        values["spawns"] = job.spawning is not None
    if job.spawning is not None and job.spawning.adds_gpus:
        del values["gpus"]
    return SavedOptions(
        **values,
        faults=[fault.text for fault in job.faults[len(default.faults) :]],
        ignore=sorted(silenced),
        varies=sorted(harness.varies),
        expect=harness.expect,
        check=harness.check and _name_function(harness.check, folder),
        compare=harness.compare and _name_function(harness.compare, folder),
        lag=to_seconds(harness.lag),
    )


def _changed(names: Iterable[str], record: object, default: object) -> dict[str, Any]:
    values = {name: getattr(record, name) for name in names}
    return {name: value for name, value in values.items() if value != getattr(default, name)}


def _saved_run(run: ExploredRun, operations: dict[str, int]) -> SavedRun:
    is_short = len(run.case.schedule) <= _MAX_EXPLAINED
    meanings = schedule_diff.departure_sentences(run) if is_short else itertools.repeat("")
    events = []
    for event in run.events[:_MAX_EVENTS]:
        index = operations.setdefault(event.description, len(operations))
        events.append(f"{event.rank}:{index}:{_event_checksum(event)}")
    return SavedRun(
        departures=[
            SavedDeparture(means=means, **departure._asdict())
            for departure, means in zip(run.case.schedule, meanings, strict=False)
        ],
        hash_seeds=list(run.case.hash_seeds),
        digest=run.result.digest,
        events=" ".join(events),
    )


def _event_checksum(event: LoggedEvent) -> str:
    """One byte suffices: a change that one checksum misses nearly always shows in the next."""
    return xxhash.xxh3_64_hexdigest(f"{event.time} {event.content}".encode())[:2]


def describe_divergence(run: ExploredRun, saved: SavedRun, operations: Sequence[str]) -> str | None:
    """Returns None if the run is exactly the recorded one."""
    if run.result.digest == saved.digest:
        return None
    recorded = [entry.split(":") for entry in saved.events.split()]
    pairs = itertools.zip_longest(run.events[:_MAX_EVENTS], recorded)
    for number, (event, entry) in enumerate(pairs, start=1):
        head = f"The run left the record at event {number}"
        if entry is None:
            return f"{head}, where the record ends\n\n{_row(event, 'get[s] to {}')}"
        rank, what = int(entry[0]), operations[int(entry[1])]
        expected = f"where {wording.ranks([rank])} got to {what}"
        if event is None:
            return f"{head}, {expected}. It has ended by then."
        if (event.rank, event.description) != (rank, what):
            return f"{head}, {expected}\n\n{_row(event, 'get[s] to {} instead')}"
        if _event_checksum(event) != entry[2]:
            return f"{head}\n\n{_row(event, 'get[s] to {} with other values, or at another time')}"
    return f"The run left the record after its first {len(recorded):,} events, as its digest shows."


def _row(event: LoggedEvent, text: str) -> str:
    return schedule_diff.table([Row((event.rank,), text.format(event.description), event.site)])

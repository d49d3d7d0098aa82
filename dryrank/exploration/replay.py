"""Repeating the run that a replay file holds, emulated or on hardware."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import shlex
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from dryrank.exploration.replay_files import recording, renumbering, schema
from dryrank.exploration.replay_files.schema import SavedFunction, SavedReplay, SavedRun
from dryrank.exploration.runs import schedule_diff
from dryrank.exploration.runs.harness import Case, ExploredRun, Harness, make_harness, with_faults
from dryrank.exploration.runs.hash_seeds import HashSeedDetector
from dryrank.exploration.runs.races import RaceDetector
from dryrank.exploration.schedules.departures import Departure
from dryrank.inputs import options, trials
from dryrank.inputs.targets import find_entry, find_module, find_script, load_function
from dryrank.report import sentences, text
from dryrank.result import Result
from dryrank.running.execution import run_trial
from emulator.diagnosis import wording
from emulator.errors import InputError
from emulator.hosts.process.servers.pool import keep_warm
from emulator.model.dates import read_start_time
from emulator.model.job import Function, JobOptions, Script
from emulator.runtime.output import Echo
from hwmode.settings import Hardware


class ReplayOutcome(NamedTuple):
    result: Result
    runs: Sequence[ExploredRun]
    is_exact: bool  # whether the digests equal the recorded ones


class Replay:
    def __init__(self, file: str) -> None:
        self.file = file
        self.content: SavedReplay = schema.read(file)
        self.folder = Path(file).resolve().parent

    @contextlib.contextmanager
    def in_its_folder(self) -> Iterator[None]:
        """Changes to the recorded run's working folder, if that still exists."""
        here = os.getcwd()
        with contextlib.suppress(OSError):
            os.chdir(self.folder / self.content.folder)
        try:
            with keep_warm():
                yield
        finally:
            os.chdir(here)

    def harness(
        self,
        program: Script | Function | None = None,
        check: Callable[[Result], object] | None = None,
        compare: Callable[[Result, Result], object] | None = None,
        start_time: int | None = None,
    ) -> Harness:
        """The arguments replace what the file names, or supply what it cannot, such as a lambda."""
        saved = self.content.options
        try:
            harness = make_harness(
                self._trial(program, self.start_time(start_time)),
                saved.expect,
                check or self._load_function(saved.check, "check"),
                compare or self._load_function(saved.compare, "compare"),
                saved.varies,
                saved.lag,
            )
            with_faults(harness.trial, self.content.faults)  # only to validate them
        except InputError as error:
            raise InputError(f"{self.file}: {error}") from None
        return harness

    def _load_function(
        self, function: SavedFunction | None, argument: str
    ) -> Callable[..., Any] | None:
        if function is None:
            return None
        return load_function(function.name, self._import_folder(function, argument))

    def _import_folder(self, function: SavedFunction, argument: str) -> Path:
        if function.path is None:
            raise InputError(
                f"{function.name} cannot be imported by name, or its arguments are not plain data. "
                f"Replay from Python, with dryrank.replay(file, {argument}=...)"
            )
        return self.folder / function.path

    def start_time(self, given: int | None) -> int | None:
        """None means now, so that dated output does not overwrite that of the recorded run."""
        if read_start_time(self.content.start_time) is None and given is None:
            return read_start_time(schema.FIXED_START)  # an older file's bug may depend on it
        return given

    def _trial(self, program: Script | Function | None, start_time: int | None) -> trials.Trial:
        saved, scenario = self.content.options, self.content.program.scenario
        settings = trials.RunSettings(
            **saved.values_for(trials.RunSettings),
            silenced=options.silenced_codes(saved.ignore),
            job_options=JobOptions(**saved.values_for(JobOptions), start_time=start_time),
        )
        if settings.backend is not None:
            options.backend_named(settings.backend)
        if program is not None or scenario is None:
            return trials.trial_of_program(program or self._program(), settings)
        source = self._path(scenario) if isinstance(scenario, str) else scenario
        return trials.trial_of_scenario(source, settings)

    def _path(self, saved: str) -> str:
        return text.relative_path(os.path.normpath(self.folder / saved))

    def _program(self) -> Script | Function:
        program = self.content.program
        if program.function is not None:
            folder = self._import_folder(program.function, "target")
            return Function(find_entry(program.function.name, folder), tuple(program.args))
        if program.test is not None:
            command = ["pytest", f"--dryrank-replay={self.file}"]
            raise InputError(f"it holds a run of a test. Replay it with: {shlex.join(command)}")
        args = [str(arg) for arg in program.args]
        if program.module is not None:
            return find_module(program.module, args)
        return find_script(self._path(program.script or ""), args)

    def _case(self, saved: SavedRun) -> Case:
        schedule = (Departure(d.topic, d.rank, d.nth, d.pick) for d in saved.departures)
        return Case(tuple(self.content.faults), tuple(schedule), tuple(saved.hash_seeds))

    def emulate(self, harness: Harness, echo: Echo | None = None) -> ReplayOutcome:
        *compared, last = map(self._case, self.content.runs)  # a race has two runs
        runs = [harness.run_recording_clocks(case) for case in compared]
        runs.append(harness.run(last, echo=echo))
        result = _result_of(harness, runs)
        divergences = (
            recording.describe_divergence(run, saved, self.content.operations)
            for run, saved in reversed(list(zip(runs, self.content.runs, strict=True)))
        )
        divergence = next(filter(None, divergences), None)
        notices = [divergence, *self._date_advice(harness)] if divergence else []
        if divergence and result.passed and renumbering.is_outdated(self.content, runs[-1]):
            notices.append(renumbering.NOT_FOUND)
            for scheduler in renumbering.schedulers(harness.lag, runs[-1]):
                tried = [*runs[:-1], harness.run(last, scheduler=scheduler)]
                if renumbering.fails_alike(self.content, found := _result_of(harness, tried)):
                    result, runs, notices = found, tried, [renumbering.FOUND]
                    break
        return ReplayOutcome(self._with_notices(result, notices), runs, divergence is None)

    def _date_advice(self, harness: Harness) -> Iterator[str]:
        recorded = self.content.start_time
        if (
            recorded is not None
            and read_start_time(recorded) != harness.trial.job.options.start_time
        ):
            how = f"--start-time {recorded}"
            if self.content.program.test is not None:
                how = f'start_time="{recorded}" in its marker'
            yield f"If the program depends on the date, try {how}"

    def run_on_hardware(
        self, harness: Harness, hardware: Hardware, echo: Echo | None = None
    ) -> Result:
        trial = with_faults(harness.trial, self.content.faults)
        result = harness.judge(run_trial(trial, hardware, echo), len(self.content.faults))
        return self._with_notices(result, list(self._hardware_caveats()))

    def _with_notices(self, result: Result, notices: list[str]) -> Result:
        """Also fails the result if a drawn fault did not fire, since the replay tests nothing."""
        drawn = result.faults[len(result.faults) - len(self.content.faults) :]
        unmet = [*result.unmet, *(sentences.never_fired(f.fault) for f in drawn if f.why_not)]
        return dataclasses.replace(result, unmet=unmet, notices=[*result.notices, *notices])

    def _hardware_caveats(self) -> Iterator[str]:
        departures = self.content.runs[-1].departures
        head = "Real ranks keep their own order and timing, which dryrank cannot force"
        if self.content.runs[-1].hash_seeds:
            yield "Real ranks hash strings in their own ways, so this run may pass."
            return
        if not departures:
            yield f"{head}. The recorded run had the plain schedule."
            return
        count = wording.count(len(departures), "departure")
        listed = "".join(f"\n  {departure.means}" for departure in departures if departure.means)
        ending = f":{listed}" if listed else "."
        yield f"{head}, so this run may pass. The recorded one needed {count}{ending}"
        if len(self.content.runs) > 1:
            yield "The record is of a race between two schedules, and this is only one real run."


def _result_of(harness: Harness, runs: Sequence[ExploredRun]) -> Result:
    """Of two runs that both pass, it is the race between them, if there is one."""
    result = next((run.result for run in reversed(runs) if run.failure), runs[-1].result)
    if len(runs) > 1 and result.passed:
        kind = HashSeedDetector if runs[1].case.hash_seeds else RaceDetector
        if race := (detector := kind(harness, runs[0])).detect(runs[1]):
            return detector.result(race)
    return result


def notes_on(replayed: ReplayOutcome) -> list[str]:
    result, run = replayed.result, replayed.runs[-1]
    shows_schedule = len(replayed.runs) > 1 and result.outcome == "race"
    notes = [] if shows_schedule or result.passed else [schedule_diff.describe_schedule(run)]
    if replayed.is_exact:
        notes.append(f"This is the recorded run, with the digest {run.result.digest}.")
    return list(filter(None, notes))


def describe(replayed: ReplayOutcome) -> str:
    return "\n\n".join([str(replayed.result), *notes_on(replayed)])

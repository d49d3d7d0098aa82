"""Making the run that a replay file holds."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import shlex
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from dryrank.exploration.explore import make_harness
from dryrank.exploration.replay_files import naming, recording, schema
from dryrank.exploration.replay_files.schema import Named, ReplayFile, SavedRun
from dryrank.exploration.runs import schedule_diff
from dryrank.exploration.runs.hash_seeds import HashComparer
from dryrank.exploration.runs.races import Comparer, plain_run
from dryrank.exploration.runs.run import Harness, Run, follow, judged, with_faults
from dryrank.exploration.schedules.departures import Departure
from dryrank.exploration.schedules.shrinking import Case
from dryrank.inputs import options, trials
from dryrank.inputs.targets import find_entry, find_module, find_script
from dryrank.report import text
from dryrank.result import Result
from dryrank.running.execution import run_trial
from emulator.diagnosis import wording
from emulator.errors import InputError
from emulator.hosts.process.servers.pool import keep_warm
from emulator.model.dates import read_start_time
from emulator.model.job import Function, Script
from emulator.runtime.output import Echo
from hwmode.settings import Hardware


@dataclass(frozen=True)
class ReplayOverrides:
    """What the caller supplies in place of what the file names, or cannot name."""

    program: Script | Function | None = None
    check: Callable[[Result], object] | None = None
    compare: Callable[[Result, Result], object] | None = None
    start_time: int | None = None


class ReplayOutcome(NamedTuple):
    result: Result
    runs: Sequence[Run]
    is_exact: bool


class Replay:
    def __init__(self, file: str) -> None:
        self.file = file
        self.content: ReplayFile = schema.read(file)
        self.home = Path(file).resolve().parent

    @contextlib.contextmanager
    def in_its_folder(self) -> Iterator[None]:
        """The working folder of the recorded run, if that is still there."""
        here = os.getcwd()
        with contextlib.suppress(OSError):
            os.chdir(self.home / self.content.folder)
        try:
            with keep_warm():
                yield
        finally:
            os.chdir(here)

    def subject(self, given: ReplayOverrides) -> Harness:
        saved = self.content.options
        try:
            subject = make_harness(
                self._trial(given.program, self.start_time(given.start_time)),
                saved.expect,
                given.check or self._function(saved.check, "check"),
                given.compare or self._function(saved.compare, "compare"),
                saved.varies,
                saved.lag,
            )
            with_faults(subject.trial, self.content.faults)
        except InputError as error:
            raise InputError(f"{self.file}: {error}") from None
        return subject

    def _function(self, named: Named | None, argument: str) -> Callable[..., Any] | None:
        if named is None:
            return None
        return naming.load_function(named.name, self._folder_of(named, argument))

    def _folder_of(self, named: Named, argument: str) -> Path:
        if named.path is None:
            raise InputError(
                f"{named.name} cannot be imported by name, or its arguments are not plain data. "
                f"Replay from Python, with dryrank.replay(file, {argument}=...)"
            )
        return self.home / named.path

    def start_time(self, given: int | None) -> int | None:
        """Now, so that dated output does not land on that of the recorded run."""
        if read_start_time(self.content.start_time) is None and given is None:
            return read_start_time(schema.FIXED_START)  # on which its bug may depend
        return given

    def _trial(self, given: Script | Function | None, start_time: int | None) -> trials.Trial:
        saved, scenario = self.content.options, self.content.program.scenario
        of_the_job = {name: getattr(saved, name) for name in recording.OF_THE_JOB}
        of_the_job["start_time"] = start_time
        settings = trials.Settings(
            **{name: getattr(saved, name) for name in recording.SETTINGS},
            cluster=saved.cluster,
            spawns=saved.spawns,
            faults=saved.faults,
            silenced=options.silenced_codes(saved.ignore),
            of_the_job={name: value for name, value in of_the_job.items() if value is not None},
        )
        if settings.backend is not None:
            options.backend_named(settings.backend)
        if given is not None or scenario is None:
            return trials.of_program(given or self._program(), settings)
        source = self._path(scenario) if isinstance(scenario, str) else scenario
        return trials.of_scenario(source, settings)

    def _path(self, saved: str) -> str:
        return text.shorten(os.path.normpath(self.home / saved))

    def _program(self) -> Script | Function:
        program = self.content.program
        if program.function is not None:
            entry = find_entry(program.function.name, self._folder_of(program.function, "target"))
            return Function(entry, tuple(program.args))
        if program.test is not None:
            command = ["pytest", f"--dryrank-replay={self.file}"]
            raise InputError(f"it holds a run of a test. Replay it with: {shlex.join(command)}")
        args = [str(arg) for arg in program.args]
        if program.module is not None:
            return find_module(program.module, args)
        return find_script(self._path(program.script or ""), args)

    def _case(self, saved: SavedRun) -> Case:
        schedule = (Departure(it.topic, it.rank, it.nth, it.pick) for it in saved.departures)
        return Case(tuple(self.content.faults), tuple(schedule), tuple(saved.hash_seeds))

    def emulate(self, subject: Harness, echo: Echo | None = None) -> ReplayOutcome:
        *first, last = map(self._case, self.content.runs)
        runs = [*(plain_run(subject, case) for case in first), follow(subject, last, echo=echo)]
        result = next((run.result for run in reversed(runs) if run.flaw), runs[-1].result)
        if first and result.passed:
            comparer = (HashComparer if last.hash_seeds else Comparer)(subject, runs[0])
            if (race := comparer.suspect(runs[1])) and (race := comparer.confirm(race)):
                result = comparer.result(race)
        departures = (
            recording.where_it_left(run, saved, self.content.operations)
            for run, saved in reversed(list(zip(runs, self.content.runs, strict=True)))
        )
        left = next(filter(None, departures), None)
        notes = [left, *self._on_the_date(subject)] if left else []
        return ReplayOutcome(self._noted(result, notes), runs, left is None)

    def _on_the_date(self, subject: Harness) -> Iterator[str]:
        recorded = self.content.start_time
        if recorded is not None and read_start_time(recorded) != subject.trial.job.start_time:
            how = f"--start-time {recorded}"
            if self.content.program.test is not None:
                how = f'start_time="{recorded}" in its marker'
            yield f"If the program depends on the date, try {how}"

    def for_real(self, subject: Harness, hardware: Hardware, echo: Echo | None = None) -> Result:
        trial = with_faults(subject.trial, self.content.faults)
        result = judged(subject, trial, run_trial(trial, hardware, echo), len(self.content.faults))
        return self._noted(result, list(self._what_cannot_be_forced()))

    def _noted(self, result: Result, notices: list[str]) -> Result:
        """A fault that no longer fires tests nothing."""
        drawn = result.faults[len(result.faults) - len(self.content.faults) :]
        unmet = [*result.unmet, *(text.never_fired(it.fault) for it in drawn if it.why_not)]
        return dataclasses.replace(result, unmet=unmet, notices=[*result.notices, *notices])

    def _what_cannot_be_forced(self) -> Iterator[str]:
        departures = self.content.runs[-1].departures
        head = "Real ranks keep their own order and timing, which dryrank cannot force"
        if self.content.runs[-1].hash_seeds:
            yield "Real ranks hash strings in their own ways, so this run may pass."
            return
        if not departures:
            yield f"{head}. The recorded run had the plain schedule."
            return
        count = wording.count(len(departures), "departure")
        listed = "".join(f"\n  {it.means}" for it in departures if it.means)
        ending = f":{listed}" if listed else "."
        yield f"{head}, so this run may pass. The recorded one needed {count}{ending}"
        if len(self.content.runs) > 1:
            yield "The record is of a race between two schedules, and this is only one real run."


def notes_on(replayed: ReplayOutcome) -> list[str]:
    result, run = replayed.result, replayed.runs[-1]
    is_told = len(replayed.runs) > 1 and result.outcome == "race"
    notes = [
        "" if is_told or result.passed else schedule_diff.schedule(run),
        f"This is the recorded run, with the digest {run.result.digest}." * replayed.is_exact,
    ]
    return list(filter(None, notes))


def describe(replayed: ReplayOutcome) -> str:
    return "\n\n".join([str(replayed.result), *notes_on(replayed)])

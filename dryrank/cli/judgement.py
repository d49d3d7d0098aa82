"""Whether a program passed: the ways in which `run` and `compare` judge one, and exit statuses."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic
from typing import TYPE_CHECKING, NamedTuple

from dryrank.cli.terminal import ExitStatus
from dryrank.inputs.trials import Trial
from dryrank.report.records import ScenarioStatus
from dryrank.result import Result, result_file
from dryrank.running.execution import run_trial
from emulator.diagnosis import wording
from emulator.errors import MachineError, Skipped
from emulator.runtime.children import console
from emulator.runtime.output import Echo
from hwmode.settings import Hardware

if TYPE_CHECKING:
    from dryrank.report.schema import ComparisonFile, ResultFile


class Judgement(NamedTuple):
    passed: bool
    summary: str  # on one line
    text: str
    build_file: Callable[[], ResultFile | ComparisonFile]  # called only if a file is wanted
    result: Result  # of `compare`, the hardware run's

    @property
    def status(self) -> ScenarioStatus:
        if self.result.outcome == "undecided":
            return ScenarioStatus.UNDECIDED
        return ScenarioStatus.PASSED if self.passed else ScenarioStatus.FAILED


Judge = Callable[[Trial, Echo | None], Judgement]


@dataclass(frozen=True)
class ScenarioRun:
    """What came of one script or scenario. It has no judgement if it could not be run."""

    file: str
    name: str
    status: ScenarioStatus
    summary: str
    seconds: float = 0
    judgement: Judgement | None = None

    @classmethod
    def judged(cls, file: str, name: str, judgement: Judgement, began: float) -> ScenarioRun:
        return cls(file, name, judgement.status, judgement.summary, monotonic() - began, judgement)


def run_and_judge(file: str, trial: Trial, judge: Judge, echo: Echo | None = None) -> ScenarioRun:
    began = monotonic()
    try:
        return ScenarioRun.judged(file, trial.name, judge(trial, echo), began)
    except Skipped as error:
        return ScenarioRun(file, trial.name, ScenarioStatus.SKIPPED, str(error))
    except MachineError as error:
        return ScenarioRun(file, trial.name, ScenarioStatus.UNAVAILABLE, str(error))


def exit_status(*statuses: ScenarioStatus) -> ExitStatus:
    """A skip does not fail a suite, unless nothing else is in it."""
    if ScenarioStatus.INVALID in statuses:
        return ExitStatus.BAD_INPUT
    if ScenarioStatus.FAILED in statuses:
        return ExitStatus.FAILED
    if ScenarioStatus.UNAVAILABLE in statuses or ScenarioStatus.UNDECIDED in statuses:
        return ExitStatus.NO_VERDICT
    return ExitStatus.OK if ScenarioStatus.PASSED in statuses else ExitStatus.NO_VERDICT


def judgement_of(result: Result) -> Judgement:
    blamed = f", {wording.ranks(result.culprits)}" if result.culprits else ""
    summary = result.unmet[0].partition("\n")[0] if result.unmet else result.outcome + blamed
    build_file = functools.partial(result_file, result)
    return Judgement(result.passed, summary, str(result), build_file, result)


def judge_one_run(hardware: Hardware | None, trial: Trial, echo: Echo | None) -> Judgement:
    return judgement_of(run_trial(trial, hardware, echo))


def judge_as_torchrun(trial: Trial, echo: Echo | None) -> Judgement:
    """As under torchrun, a child that the program leaves running lives on, and can print."""
    with console.sharing() as streams:
        # What goes straight to the console is not in the result, where `expect` may look for it.
        is_direct = trial.expect is None and echo is not None
        job = trial.job.with_resources(leaves_children=True, console=streams if is_direct else ())
        return judgement_of(run_trial(dataclasses.replace(trial, job=job), None, echo))


def judge_two_runs(trial: Trial, echo: Echo | None) -> Judgement:
    from dryrank.exploration.determinism import run_twice

    return judgement_of(run_twice(trial, echo))


def judge_both_modes(
    hardware: Hardware, varies: frozenset[str], trial: Trial, echo: Echo | None
) -> Judgement:
    from dryrank.running.comparison import compare, did_without_gpus
    from hwmode.launch.coordinator import check_that_faults_can_be_real

    trial.skip_unless_for_its_backend()
    check_that_faults_can_be_real(trial.job)
    emulated = run_trial(trial.keeping_every_call())  # as a hardware run does
    if emulated.outcome == "undecided":
        return judgement_of(emulated)  # there is nothing to compare a hardware run with
    real = run_trial(trial, hardware)
    if trial.job.gpus and did_without_gpus(real):
        trial = trial.with_job(gpus=0)
        emulated = run_trial(trial.keeping_every_call())
    comparison = compare(trial, emulated, real, varies)
    wrong = dict.fromkeys(row.difference.aspect for row in comparison.rows if row.is_wrong)
    summary = f"they differ in {', '.join(wrong)}" if wrong else "they agree"
    if comparison.races and not wrong:
        summary += f", allowing for {', '.join(comparison.races)}"
    text = f"{comparison}\n\n{summary}"
    return Judgement(comparison.agrees, summary, text, comparison.to_file, comparison.real)

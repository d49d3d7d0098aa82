"""What `run` and `compare` each make of one trial."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

from dryrank.inputs.trials import Trial
from dryrank.result import Result
from dryrank.running.execution import run_trial
from emulator.diagnosis import wording
from emulator.runtime.children import console
from emulator.runtime.output import Echo
from hwmode.settings import Hardware


class Judgement(NamedTuple):
    passed: bool
    summary: str  # on one line
    text: str
    to_dict: Callable[[], dict[str, Any]]
    result: Result  # of `compare`, the real one


Judge = Callable[[Trial, Echo | None], Judgement]


def by_its_expectations(hardware: Hardware | None, trial: Trial, echo: Echo | None) -> Judgement:
    return _of(run_trial(trial, hardware, echo))


def as_a_launcher(trial: Trial, echo: Echo | None) -> Judgement:
    """As under torchrun, a child that the program leaves running lives on, and can print."""
    with console.sharing() as streams:
        # What goes straight to the console is not in the result, where `expect` may look for it.
        is_shown = trial.expect is None and echo is not None
        job = dataclasses.replace(trial.job, leaves_children=True, console=streams * is_shown)
        return _of(run_trial(dataclasses.replace(trial, job=job), None, echo))


def by_running_twice(trial: Trial, echo: Echo | None) -> Judgement:
    from dryrank.exploration.determinism import run_twice

    return _of(run_twice(trial, echo))


def _of(result: Result) -> Judgement:
    blamed = f", {wording.ranks(result.culprits)}" if result.culprits else ""
    summary = result.unmet[0].partition("\n")[0] if result.unmet else result.outcome + blamed
    return Judgement(result.passed, summary, str(result), result.to_dict, result)


def by_comparing(
    hardware: Hardware, varies: frozenset[str], trial: Trial, echo: Echo | None
) -> Judgement:
    from dryrank.running.comparison import compare
    from hwmode.launch.coordinator import check_that_faults_can_be_real

    check_that_faults_can_be_real(trial.job)
    emulated = run_trial(trial.keeping_every_call())  # as a real run does
    if emulated.outcome == "undecided":
        return _of(emulated)  # there is nothing to hold the real run to
    found = compare(trial, emulated, run_trial(trial, hardware), varies)
    wrong = dict.fromkeys(row.difference.aspect for row in found.rows if row.is_wrong)
    summary = f"they differ in {', '.join(wrong)}" if wrong else "they agree"
    if found.races and not wrong:
        summary += f", allowing for {', '.join(found.races)}"
    return Judgement(found.agrees, summary, f"{found}\n\n{summary}", found.to_dict, found.real)

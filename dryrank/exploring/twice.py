"""Running a program twice, to see whether it is deterministic."""

from __future__ import annotations

import dataclasses

from dryrank.exploring import telling
from dryrank.exploring.runs import Run, Subject, follow, steer
from dryrank.result import Result
from dryrank.trials import Trial
from emulator.diagnosis.findings import Row
from emulator.explore.journal import Journal
from emulator.explore.strategies import Seeded
from emulator.hosts.output import Echo
from emulator.hosts.servers import keep_warm


def run_twice(trial: Trial, echo: Echo | None) -> Result:
    """On the schedule that the seed gives any other run."""
    subject, steering = Subject(trial, lag=0), Seeded(trial.job.seed)
    with keep_warm():
        first = steer(subject, (), steering, None, Journal(steering).events, echo)
        return checked(subject, first, first.result)


def checked(subject: Subject, first: Run, result: Result) -> Result:
    """`result`, which does not pass unless another run like `first` goes the same way."""
    second = follow(subject, first.case)
    if difference := telling.nondeterminism(first, second) or _other_results(first, second):
        unmet = [*result.unmet, f"the program is not deterministic: {difference}"]
        return dataclasses.replace(result, unmet=unmet)
    notice = "A second run had the same events, times, values and output."
    return dataclasses.replace(result, notices=[*result.notices, notice])


def _other_results(first: Run, second: Run) -> str | None:
    head = "two runs of the same schedule have the same events"
    if (part := next(first.outputs.differences(second.outputs), None)) is None:
        is_same = first.result.digest == second.result.digest
        return None if is_same else f"{head}, but not the same digest"
    texts = zip(first.outputs.contrast(second.outputs, part), ("first", "second"), strict=True)
    rows = [Row((part.rank,), f"{text} in the {which} run") for text, which in texts]
    return f"{head}, but not the same results\n\n{telling.table(rows)}"

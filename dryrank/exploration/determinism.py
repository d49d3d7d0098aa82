"""Running a program twice, to see whether it is deterministic."""

from __future__ import annotations

import dataclasses

from dryrank.exploration.runs import schedule_diff
from dryrank.exploration.runs.run import Harness, Run, follow, steer
from dryrank.exploration.schedules.event_log import EventLog
from dryrank.exploration.schedules.strategies import SeededScheduler
from dryrank.inputs.trials import Trial
from dryrank.result import Result
from emulator.diagnosis.findings import Row
from emulator.hosts.process.servers.pool import keep_warm
from emulator.runtime.output import Echo


def run_twice(trial: Trial, echo: Echo | None) -> Result:
    """On the schedule that the seed gives any other run."""
    subject, steering = Harness(trial, lag=0), SeededScheduler(trial.job.seed)
    with keep_warm():
        first = steer(subject, (), steering, None, EventLog(steering).events, echo)
        return check_second_run(subject, first, first.result)


def check_second_run(subject: Harness, first: Run, result: Result) -> Result:
    """`result`, which does not pass unless another run like `first` goes the same way."""
    second = follow(subject, first.case)
    if difference := schedule_diff.nondeterminism(first, second) or _other_results(first, second):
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
    return f"{head}, but not the same results\n\n{schedule_diff.table(rows)}"

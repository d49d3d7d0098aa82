"""Running a program twice, to see whether it is deterministic."""

from __future__ import annotations

import dataclasses

from dryrank.exploration.runs import schedule_diff
from dryrank.exploration.runs.harness import Case, ExploredRun, Harness
from dryrank.exploration.schedules.strategies import SeededScheduler
from dryrank.inputs.trials import Trial
from dryrank.result import Result
from emulator.diagnosis.findings import Row
from emulator.hosts.process.servers.pool import keep_warm
from emulator.runtime.output import Echo


def run_twice(trial: Trial, echo: Echo | None) -> Result:
    """Both runs have the schedule that the job's seed gives to `dryrank run`."""
    harness, scheduler = Harness(trial, lag=0), SeededScheduler(trial.job.seed)
    with keep_warm():
        first = harness.run(Case(), echo=echo, scheduler=scheduler)
        return check_second_run(harness, first, first.result)


def check_second_run(harness: Harness, first: ExploredRun, result: Result) -> Result:
    """Returns `result`, marked as failed unless a second run of `first`'s case is the same."""
    second = harness.run(first.case)
    difference = schedule_diff.describe_nondeterminism(first, second)
    if difference := difference or _describe_other_results(first, second):
        unmet = [*result.unmet, f"the program is not deterministic: {difference}"]
        return dataclasses.replace(result, unmet=unmet)
    notice = "A second run had the same events, times, values and output."
    return dataclasses.replace(result, notices=[*result.notices, notice])


def _describe_other_results(first: ExploredRun, second: ExploredRun) -> str | None:
    head = "two runs of the same schedule have the same events"
    if (part := next(first.outputs.differences(second.outputs), None)) is None:
        is_same = first.result.digest == second.result.digest
        return None if is_same else f"{head}, but not the same digest"
    ours, theirs = first.outputs.describe_difference(second.outputs, part)
    texts = f"{ours} in the first run", f"{theirs} in the second run"
    rows = [Row((part.rank,), text) for text in texts]
    return f"{head}, but not the same results\n\n{schedule_diff.table(rows)}"

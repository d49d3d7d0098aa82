"""Making one run of the program under a scheduler, and what is kept of that run."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from dryrank.exploration.runs.harness import Harness
from dryrank.exploration.runs.outputs import Outputs
from dryrank.exploration.schedules.departures import RecordingScheduler, ReplayScheduler
from dryrank.exploration.schedules.event_log import EventLog, LoggedEvent
from dryrank.exploration.schedules.received_values import Array, ReceivedValues, ReceiveSite
from dryrank.exploration.schedules.shrinking import Case
from dryrank.inputs.trials import Trial
from dryrank.report.records import Finding
from dryrank.result import Result, traces_of
from dryrank.running.execution import run_trial
from emulator.model.job import Instrumentation
from emulator.model.source import Frame
from emulator.model.trace.rank_events import ClockRead
from emulator.runtime.output import Echo
from emulator.scenario.base import Scope
from emulator.scenario.loading import numbered, read_fault


class FailureSignature(NamedTuple):
    identity: tuple[object, ...]  # equal for runs that fail in the same way
    summary: str  # one line


@dataclass(frozen=True)
class ExploredRun:
    trial: Trial  # with the drawn faults
    case: Case
    result: Result
    scheduler: RecordingScheduler
    events: Sequence[LoggedEvent]  # empty unless they were logged
    outputs: Outputs
    failure: FailureSignature | None
    received: Mapping[ReceiveSite, Array]  # empty unless the case has hash seeds

    @functools.cached_property
    def clock_replay(self) -> Instrumentation:
        """Gives another run this run's clock readings, if this run was instrumented."""
        readings: defaultdict[tuple[int, int, tuple[Frame, ...]], list[int]] = defaultdict(list)
        for trace in traces_of(self.result):
            for rank, _, event in trace.events:
                if isinstance(event, ClockRead):
                    readings[trace.attempt, rank, event.place].append(event.time)
        return Instrumentation(readings=dict(readings))

    @property
    def fault_fired(self) -> bool:
        """Whether the last of the drawn faults fired."""
        return bool(self.case.faults and self.result.faults[-1].fired)


def run_case(
    harness: Harness,
    case: Case,
    instrumentation: Instrumentation | None = None,
    echo: Echo | None = None,
) -> ExploredRun:
    """Follows the case's schedule, and logs the run's events."""
    scheduler = ReplayScheduler(harness.lag, case.schedule)
    return run_with(harness, scheduler, case, instrumentation, echo, logs_events=True)


def run_with(
    harness: Harness,
    scheduler: RecordingScheduler,
    case: Case,
    instrumentation: Instrumentation | None = None,
    echo: Echo | None = None,
    logs_events: bool = False,
) -> ExploredRun:
    """Takes the faults and hash seeds from the case, and leaves the schedule to `scheduler`."""
    events = EventLog(scheduler).events if logs_events else ()
    trial, received = with_faults(harness.trial, case.faults), None
    if case.hash_seeds:
        job = dataclasses.replace(trial.job, rank_hash_seeds=case.hash_seeds)
        trial, received = dataclasses.replace(trial, job=job), ReceivedValues(scheduler)
    job = dataclasses.replace(trial.job, instrumentation=instrumentation)
    execute = harness.execute or (lambda trial, choices: run_trial(trial, None, echo, choices))
    result = execute(dataclasses.replace(trial, job=job), scheduler)
    result = harness.judge(result, len(case.faults))
    scenario_varies = trial.loaded and trial.loaded.scenario.varies
    return ExploredRun(
        trial,
        case._replace(schedule=scheduler.schedule),
        result,
        scheduler,
        events,
        Outputs(result, harness.varies.union(scenario_varies or ())),
        _signature(result),
        received.sorted_values() if received else {},
    )


def with_faults(trial: Trial, faults: Sequence[str]) -> Trial:
    if not faults:
        return trial
    job = trial.job
    scope = trial.loaded.scope if trial.loaded else Scope(job.world, job.nodes, job.cluster)
    if job.spawning is not None:
        scope = Scope()  # a script that spawns its ranks decides their number itself
    added = [fault for text in faults for fault in read_fault(text, scope, "the fault")]
    job = dataclasses.replace(job, faults=numbered([*job.faults, *added]))
    return dataclasses.replace(trial, job=job)


def main_finding(result: Result) -> Finding | None:
    """Returns the finding that explains the outcome."""
    return next((finding for finding in result.findings if finding.kind == result.outcome), None)


def _signature(result: Result) -> FailureSignature | None:
    if result.passed:
        return None
    if (finding := main_finding(result)) is None:
        reason = result.unmet[0]
        match = re.search(r"(?:^|: )(expect(?:\.\S+)?): ", reason)
        key = match[1] if match else None
        return FailureSignature((result.outcome, key), key or reason.partition("\n")[0])
    identity: tuple[object, ...] = result.outcome, finding.code
    if finding.code == "exception" and finding.locations:  # another line means another bug
        identity += (finding.locations[0].file, finding.locations[0].line)
    return FailureSignature(identity, f"{result.outcome} [{finding.code}]")

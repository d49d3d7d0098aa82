"""One run of an exploration, and whether the program came through it."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from dryrank.exploration.runs.outputs import Outputs
from dryrank.exploration.schedules.departures import (
    DEFAULT_LAG,
    RecordingScheduler,
    ReplayScheduler,
)
from dryrank.exploration.schedules.event_log import EventLog, LoggedEvent
from dryrank.exploration.schedules.received_values import Array, ReceivedValues, ReceiveSite
from dryrank.exploration.schedules.shrinking import Case
from dryrank.inputs.trials import Trial
from dryrank.report import text as report
from dryrank.result import Finding, Result, traces_of
from dryrank.running.execution import run_trial
from emulator.kernel.choices import Choices
from emulator.model.job import Instrumentation
from emulator.model.source import Frame
from emulator.model.trace.records import ClockRead
from emulator.runtime.output import Echo


@dataclass(frozen=True)
class Harness:
    """A program, with all that decides whether a run of it is a good one."""

    trial: Trial
    expect: object = None  # as written, if it takes the place of the scenario's
    check: Callable[[Result], object] | None = None
    compare: Callable[[Result, Result], object] | None = None
    varies: frozenset[str] = frozenset()
    lag: int = DEFAULT_LAG
    execute: Callable[[Trial, Choices], Result] | None = None  # in place of `run_trial`

    def __post_init__(self) -> None:
        job = self.trial.job.with_a_fixed_start()
        object.__setattr__(self, "trial", dataclasses.replace(self.trial, job=job))


class FailureSignature(NamedTuple):
    identity: tuple[object, ...]  # the same for runs that fail in the same way
    summary: str  # on one line


@dataclass(frozen=True)
class Run:
    trial: Trial  # with the faults that were drawn
    case: Case
    result: Result
    steering: RecordingScheduler
    events: Sequence[LoggedEvent]  # if it was asked to keep them
    outputs: Outputs
    flaw: FailureSignature | None
    received: Mapping[ReceiveSite, Array]  # if its hash seeds were chosen

    @functools.cached_property
    def readings(self) -> Instrumentation:
        """Gives another run the clock readings of this one, if this one was surveyed."""
        found: defaultdict[tuple[int, int, tuple[Frame, ...]], list[int]] = defaultdict(list)
        for trace in traces_of(self.result):
            for rank, _, remark in trace.remarks:
                if isinstance(remark, ClockRead):
                    found[trace.attempt, rank, remark.place].append(remark.time)
        return Instrumentation(readings=dict(found))

    @property
    def has_fired(self) -> bool:
        """Whether the last of the drawn faults did."""
        return bool(self.case.faults and self.result.faults[-1].fired)


def follow(
    subject: Harness, case: Case, survey: Instrumentation | None = None, echo: Echo | None = None
) -> Run:
    """Keeps the run's events."""
    steering = ReplayScheduler(subject.lag, case.schedule)
    events = EventLog(steering).events
    return steer(subject, case.faults, steering, survey, events, echo, case.hash_seeds)


def steer(
    subject: Harness,
    faults: tuple[str, ...],
    steering: RecordingScheduler,
    survey: Instrumentation | None = None,
    events: Sequence[LoggedEvent] = (),
    echo: Echo | None = None,
    hash_seeds: tuple[int, ...] = (),
) -> Run:
    trial, receipts = with_faults(subject.trial, faults), None
    if hash_seeds:
        job = dataclasses.replace(trial.job, rank_hash_seeds=hash_seeds)
        trial, receipts = dataclasses.replace(trial, job=job), ReceivedValues(steering)
    surveyed = dataclasses.replace(trial, job=dataclasses.replace(trial.job, survey=survey))
    execute = subject.execute or (lambda trial, choices: run_trial(trial, None, echo, choices))
    result = judged(subject, trial, execute(surveyed, steering), len(faults))
    declared = trial.loaded and trial.loaded.scenario.varies
    outputs = Outputs(result, subject.varies.union(declared or ()))
    case = Case(faults, steering.schedule, hash_seeds)
    received = receipts.sorted() if receipts else {}
    return Run(trial, case, result, steering, events, outputs, flaw_of(result), received)


def with_faults(trial: Trial, faults: Sequence[str]) -> Trial:
    if not faults:
        return trial
    from emulator.scenario.base import Scope
    from emulator.scenario.loading import numbered, read_fault

    job = trial.job
    scope = trial.loaded.scope if trial.loaded else Scope(job.world, job.nodes, job.cluster)
    if job.spawning is not None:
        scope = Scope()  # its number of ranks is only a guess
    more = [fault for text in faults for fault in read_fault(text, scope, "the fault")]
    job = dataclasses.replace(job, faults=numbered([*job.faults, *more]))
    return dataclasses.replace(trial, job=job)


def judged(subject: Harness, trial: Trial, result: Result, drawn: int) -> Result:
    """With the check's complaint among what is unmet. A drawn fault may forestall another."""
    excused = {report.never_fired(it.fault) for it in result.faults if drawn and it.why_not}
    is_decided = result.outcome != "undecided"
    if subject.check is not None and result.faults and trial.expect is None and is_decided:
        excused.add(report.unexpected(result.outcome, "ok"))  # the check says what surviving is
    result = dataclasses.replace(result, unmet=[it for it in result.unmet if it not in excused])
    if drawn and result.outcome == "ok" and not any(it.fired for it in result.faults[-drawn:]):
        return dataclasses.replace(result, unmet=[])  # nothing happened that it had to survive
    complaint = None if result.unmet else complaint_of(subject.check, result)
    return dataclasses.replace(result, unmet=[complaint]) if complaint else result


def complaint_of(check: Callable[[Result], object] | None, result: Result) -> str | None:
    """A check may assert, or answer."""
    try:
        answer = check(result) if check else None
        return None if answer is None or answer else "the check did not hold"
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # pytest's failures are no Exception
        return f"the check raised {type(error).__name__}{f': {error}' * bool(str(error))}"


def cause_of(result: Result) -> Finding | None:
    return next((it for it in result.findings if it.kind == result.outcome), None)


def flaw_of(result: Result) -> FailureSignature | None:
    if result.passed:
        return None
    if (cause := cause_of(result)) is None:
        key = re.search(r"(?:^|: )(expect(?:\.\S+)?): ", first := result.unmet[0])
        return FailureSignature(
            (result.outcome, key and key[1]), key[1] if key else first.partition("\n")[0]
        )
    # One exception is not as good as another.
    line = [(it.file, it.line) for it in cause.locations[:1] if cause.code == "exception"]
    return FailureSignature((result.outcome, cause.code, *line), f"{result.outcome} [{cause.code}]")

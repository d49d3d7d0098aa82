"""Making one run of the program under test, judging it, and what is kept of that run."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from dryrank.exploration.runs.outputs import ASPECTS, Outputs
from dryrank.exploration.schedules.departures import (
    DEFAULT_LAG,
    RecordingScheduler,
    ReplayScheduler,
    Schedule,
)
from dryrank.exploration.schedules.event_log import EventLog, LoggedEvent
from dryrank.exploration.schedules.received_values import Array, ReceivedValues, ReceiveSite
from dryrank.inputs import options, trials
from dryrank.inputs.trials import Trial
from dryrank.report import sentences
from dryrank.report.records import Finding
from dryrank.result import Result, traces_of
from dryrank.running.execution import run_trial
from emulator.errors import InputError
from emulator.kernel.choices import Choices
from emulator.model.job import Instrumentation
from emulator.model.source import Frame
from emulator.model.trace.rank_events import ClockRead
from emulator.model.units import from_seconds
from emulator.runtime.output import Echo
from emulator.scenario import limits
from emulator.scenario.base import Scope
from emulator.scenario.loading import numbered, read_fault


class Case(NamedTuple):
    """The inputs that distinguish one run of a program from another."""

    faults: tuple[str, ...] = ()  # the drawn faults, in the syntax of `--fault`
    schedule: Schedule = ()
    hash_seeds: tuple[int, ...] = ()  # one for each rank, in place of the usual ones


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


@dataclass(frozen=True)
class Harness:
    """The program under test, with everything that decides whether a run of it passes."""

    trial: Trial
    expect: object = None  # as the user wrote it, if it replaces the scenario's
    check: Callable[[Result], object] | None = None
    compare: Callable[[Result, Result], object] | None = None
    varies: frozenset[str] = frozenset()
    lag: int = DEFAULT_LAG
    execute: Callable[[Trial, Choices], Result] | None = None  # replaces `run_trial`

    def __post_init__(self) -> None:
        job = self.trial.job.with_fixed_start_time()  # so that all runs see the same date
        object.__setattr__(self, "trial", dataclasses.replace(self.trial, job=job))

    def run(
        self,
        case: Case,
        instrumentation: Instrumentation | None = None,
        echo: Echo | None = None,
        scheduler: RecordingScheduler | None = None,
        logs_events: bool = True,
    ) -> ExploredRun:
        """Follows the case's schedule, unless a `scheduler` is given to choose one."""
        scheduler = scheduler or ReplayScheduler(self.lag, case.schedule)
        events = EventLog(scheduler).events if logs_events else ()
        trial, received = with_faults(self.trial, case.faults), None
        if case.hash_seeds:
            trial = trial.with_job(rank_hash_seeds=case.hash_seeds)
            received = ReceivedValues(scheduler)
        execute = self.execute or (lambda trial, choices: run_trial(trial, None, echo, choices))
        result = execute(trial.with_job(instrumentation=instrumentation), scheduler)
        result = self.judge(result, len(case.faults))
        scenario_varies = trial.loaded and trial.loaded.scenario.varies
        return ExploredRun(
            trial,
            case._replace(schedule=scheduler.schedule),
            result,
            scheduler,
            events,
            Outputs(result, self.varies.union(scenario_varies or ())),
            _signature(result),
            received.sorted_values() if received else {},
        )

    def run_recording_clocks(self, case: Case) -> ExploredRun:
        return self.run(case, Instrumentation())

    def judge(self, result: Result, drawn: int) -> Result:
        """Returns the result with its final `unmet`. The last `drawn` faults were drawn."""
        # A drawn fault may keep a given one from firing.
        excused = {sentences.never_fired(f.fault) for f in result.faults if drawn and f.why_not}
        check_decides = self.check is not None and self.trial.expect is None
        if check_decides and result.faults and result.outcome != "undecided":
            excused.add(sentences.unexpected(result.outcome, "ok"))
        unmet = [reason for reason in result.unmet if reason not in excused]
        result = dataclasses.replace(result, unmet=unmet)
        if drawn and result.outcome == "ok" and not any(f.fired for f in result.faults[-drawn:]):
            return dataclasses.replace(result, unmet=[])  # there was no fault to survive
        complaint = None if unmet else self._run_check(result)
        return dataclasses.replace(result, unmet=[complaint]) if complaint else result

    def _run_check(self, result: Result) -> str | None:
        """Returns why the user's check failed. It may raise, or return a false value."""
        try:
            answer = self.check(result) if self.check else None
            return None if answer is None or answer else "the check did not hold"
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # pytest.fail raises a BaseException
            detail = f": {error}" if str(error) else ""
            return f"the check raised {type(error).__name__}{detail}"


def make_harness(
    trial: Trial,
    expect: object = None,
    check: Callable[..., Any] | None = None,
    compare: Callable[..., Any] | None = None,
    varies: Iterable[str] | str = (),
    lag: float | None = None,
) -> Harness:
    """Validates the user's arguments. `lag` is in seconds."""
    for name, function in (("check", check), ("compare", compare)):
        if not (function is None or callable(function)):
            raise InputError(f"`{name}` must be a function, not {function!r}")
    if lag is not None and not (isinstance(lag, int | float) and 0 <= lag < limits.SECONDS):
        raise InputError(f"the lag must be a number of seconds from 0, not {lag!r}")
    return Harness(
        trial if expect is None else trials.with_expectation(trial, expect),
        expect,
        check,
        compare,
        options.some_of("aspect", varies, ASPECTS),
        DEFAULT_LAG if lag is None else from_seconds(lag),
    )


def with_faults(trial: Trial, faults: Sequence[str]) -> Trial:
    if not faults:
        return trial
    job = trial.job
    scope = trial.loaded.scope if trial.loaded else Scope(job.world, job.nodes, job.cluster)
    if job.spawning is not None:
        scope = Scope()  # a script that spawns its ranks decides their number itself
    added = [fault for text in faults for fault in read_fault(text, scope, "the fault")]
    return trial.with_job(faults=numbered([*job.faults, *added]))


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
    # Another line means another bug.
    if finding.code in ("exception", "out-of-memory") and finding.locations:
        identity += (finding.locations[0].file, finding.locations[0].line)
    return FailureSignature(identity, f"{result.outcome} [{finding.code}]")

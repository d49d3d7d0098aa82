"""The plan of one run, what a worker does with it, and the report that it sends back."""

from __future__ import annotations

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from dryrank.exploration.runs.harness import Case, ExploredRun, FailureSignature, Harness
from dryrank.exploration.runs.outputs import OutputPart
from dryrank.exploration.runs.races import RaceDetector
from dryrank.exploration.schedules import fault_points
from dryrank.exploration.schedules.departures import RecordingScheduler
from dryrank.exploration.schedules.dpor import BacktrackSet, DporScheduler
from dryrank.report.records import Finding
from dryrank.result import trace_of, traces_of
from emulator.model.job import Instrumentation


class RunPlan(NamedTuple):
    strategy: str  # the name under which the run is counted
    make_scheduler: Callable[[], RecordingScheduler]
    faults: tuple[str, ...] = ()
    next_fault_seed: int | None = None  # if given, the report has a further fault to try


@dataclass
class RunReport:
    failure: FailureSignature | None
    differences: Sequence[OutputPart]  # from the outputs of the plain schedule
    case: Case | None  # given if there is a failure or a difference
    fault_fired: bool
    warnings: list[Finding]
    notices: Sequence[str]
    backtracks: BacktrackSet | None
    next_fault: str | None
    run: ExploredRun | None  # given if it failed, and was made in the coordinator's process

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"run": None}


@dataclass
class PlanRunner:
    harness: Harness
    templates: Sequence[fault_points.FaultTemplate]
    detector: RaceDetector | None

    def __getstate__(self) -> dict[str, Any]:
        """Another interpreter hashes strings in its own way, so it makes its own plain run."""
        return vars(self) | {"detector": None}

    def __call__(self, plan: RunPlan) -> RunReport:
        seed, scheduler = plan.next_fault_seed, plan.make_scheduler()
        instrumentation = None if seed is None else Instrumentation(lists_calls=True)
        run = self.harness.run(
            Case(plan.faults), instrumentation, scheduler=scheduler, logs_events=False
        )
        race = backtracks = None
        if run.failure is None and not plan.faults:
            if self.detector is None:
                plain = self.harness.run_recording_clocks(Case())
                self.detector = RaceDetector(self.harness, plain)
            race = self.detector.suspect(run)
        if isinstance(scheduler, DporScheduler):
            backtracks = scheduler.backtrack_set(trace_of(run.result))
        return RunReport(
            run.failure,
            race.parts if race else (),
            run.case if run.failure or race else None,
            run.fault_fired,
            [] if plan.faults else [f for f in run.result.findings if f.kind == "warning"],
            run.result.notices,
            backtracks,
            self._next_fault(run, seed) if seed is not None and run.fault_fired else None,
            run if run.failure else None,
        )

    def _next_fault(self, run: ExploredRun, seed: int) -> str | None:
        """Draws a fault at a point that the program reaches while it recovers from the last."""
        traces, last = traces_of(run.result), run.trial.job.faults[-1]
        fired_at = min(firing.time for trace in traces for firing in trace.firings(last))
        if not (later := fault_points.find_points(traces, self.templates, since=fired_at + 1)):
            return None
        return fault_points.draw_point(later, random.Random(f"{run.result.seed} {seed}")).fault

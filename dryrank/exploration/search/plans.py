"""What a worker does with one plan, and what it sends back."""

from __future__ import annotations

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from dryrank.exploration.runs.outputs import Part
from dryrank.exploration.runs.races import Comparer, plain_run
from dryrank.exploration.runs.run import FailureSignature, Harness, Run, steer
from dryrank.exploration.schedules import fault_points
from dryrank.exploration.schedules.departures import RecordingScheduler
from dryrank.exploration.schedules.dpor import BacktrackSet, DporScheduler
from dryrank.exploration.schedules.shrinking import Case
from dryrank.result import Finding, trace_of, traces_of
from emulator.model.job import Instrumentation


class Plan(NamedTuple):
    strategy: str
    steering: Callable[[], RecordingScheduler]
    faults: tuple[str, ...] = ()
    sequel_seed: int | None = None  # to draw a further fault from what follows these


@dataclass
class Report:
    flaw: FailureSignature | None
    differences: Sequence[Part]  # from the plain schedule's results
    case: Case | None  # if there is either
    has_fired: bool
    warnings: list[Finding]
    notices: Sequence[str]
    lesson: BacktrackSet | None
    sequel: str | None
    run: Run | None  # it does not leave its process

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"run": None}


@dataclass
class Prober:
    subject: Harness
    templates: Sequence[fault_points.FaultTemplate]
    comparer: Comparer | None

    def __getstate__(self) -> dict[str, Any]:
        """Another interpreter hashes strings in its own way, so it makes its own plain run."""
        return vars(self) | {"comparer": None}

    def __call__(self, plan: Plan) -> Report:
        survey = None if plan.sequel_seed is None else Instrumentation(lists_calls=True)
        run = steer(self.subject, plan.faults, steering := plan.steering(), survey)
        race = None
        if run.flaw is None and not plan.faults:
            self.comparer = self.comparer or Comparer(self.subject, plain_run(self.subject))
            race = self.comparer.suspect(run)
        return Report(
            run.flaw,
            race.parts if race else (),
            run.case if run.flaw or race else None,
            run.has_fired,
            [it for it in run.result.findings if it.kind == "warning" and not plan.faults],
            run.result.notices,
            steering.lesson(trace_of(run.result)) if isinstance(steering, DporScheduler) else None,
            self._sequel(run, plan.sequel_seed) if survey and run.has_fired else None,
            run if run.flaw else None,
        )

    def _sequel(self, run: Run, seed: int | None) -> str | None:
        """A fault for a point that the program reaches while it recovers from the last."""
        traces = traces_of(run.result)
        struck = min(it.time for trace in traces for it in trace.firings(run.trial.job.faults[-1]))
        later = fault_points.find_points(traces, self.templates, since=struck + 1)
        return (
            fault_points.draw(later, random.Random(f"{run.result.seed} {seed}")).fault
            if later
            else None
        )

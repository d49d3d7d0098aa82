"""Handing plans to workers, and confirming in this process the failures that they report.

Reports are read in the order of the plans, so the verdict is the same for any number of workers.
"""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable, Iterable, Iterator

from dryrank.exploration.runs.failing_run import FailingRun
from dryrank.exploration.runs.harness import Case
from dryrank.exploration.search.baseline import check_still_passes
from dryrank.exploration.search.plans import PlanRunner, RunPlan, RunReport
from dryrank.exploration.search.state import SearchState, StopSearch
from dryrank.exploration.workers import local, on_ray

_MIN_SECONDS_TO_FORK = 0.5  # for less work than this, starting workers does not pay


class RunsInterfere(Exception):
    """A run that failed beside others does not fail alone."""


class Dispatcher:
    def __init__(self, state: SearchState) -> None:
        self.reserved_runs = 0  # kept back from the limit, for a later stage of the search
        self._state = state
        self._started: local.Executor | None = None

    def run_all(self, plans: Iterable[RunPlan]) -> Iterator[tuple[RunPlan, RunReport]]:
        return self.run(functools.partial(next, iter(plans), None))

    def run(self, next_plan: Callable[[], RunPlan | None]) -> Iterator[tuple[RunPlan, RunReport]]:
        """Runs plans up to the limit. After None, `next_plan` may have more once reports are in."""
        state, pending = self._state, deque[RunPlan]()
        while True:
            state.show_progress("exploring")
            while state.runs + len(pending) < state.config.runs - self.reserved_runs:
                is_full = pending and len(pending) >= self._executor().queue_depth
                if is_full or (plan := next_plan()) is None:
                    break
                self._executor().submit(plan)
                pending.append(plan)
            if not pending:
                return
            state.check_deadline()
            plan, report = pending.popleft(), self._executor().next_result()
            self._record(plan, report)
            yield plan, report

    def discard_pending(self) -> None:
        self._executor().discard_pending()

    def close(self) -> None:
        if self._started is not None:
            self._started.close()

    def _executor(self) -> local.Executor:
        """Starts the workers on first use, since a search may need no run beyond the plain one."""
        if self._started is None:
            state, config = self._state, self._state.config
            runner = PlanRunner(state.harness, config.templates, state.detector)
            is_long = state.seconds_per_run * state.planned_runs > _MIN_SECONDS_TO_FORK
            count = config.workers or (len(local.cores()) if is_long else 1)
            if state.is_serial or (count == 1 and config.ray is None):
                self._started = local.InlineExecutor(runner)
            elif config.ray is None:
                self._started = local.ProcessExecutor(runner, int(min(count, state.planned_runs)))
            else:
                limit = min(config.workers or state.planned_runs, state.planned_runs)
                self._started = on_ray.RayExecutor(runner, config.ray, limit)
        return self._started

    def _record(self, plan: RunPlan, report: RunReport) -> None:
        state = self._state
        state.run_counts[plan.strategy] += 1
        if plan.faults and not report.fault_fired:
            state.unfired_runs += 1
        for warning in report.warnings:
            state.warnings.setdefault(warning.code, warning)
        known = {*state.notices, *state.detector.plain.result.notices}
        state.notices += [notice for notice in report.notices if notice not in known]
        is_suspect = report.failure or not state.detector.noise.issuperset(report.differences)
        if state.found is None and report.case is not None and is_suspect:
            self._confirm(report, report.case)
            if state.found is not None and not state.config.sweep:
                raise StopSearch

    def _confirm(self, report: RunReport, case: Case) -> None:
        """Runs the case again, alone and with its events logged, and sets `state.found`."""
        state = self._state
        if report.run is not None:  # kept in case Ctrl-C comes before the confirmation
            state.found = FailingRun(report.run, report.run.result, state.runs)
        self._executor().wait_idle()
        state.show_progress("confirming")
        run = state.harness.run(case)
        if report.failure is None:
            if race := state.detector.detect(run):
                state.found = FailingRun(run, state.detector.result(race), state.runs, race)
        elif run.failure is not None:
            state.found = FailingRun(run, run.result, state.runs)
            plain = None if case.faults else state.harness.run(Case())
            if plain and plain.failure == run.failure:  # so the schedule is not to blame
                check_still_passes(state, plain)
        elif report.run is None:
            raise RunsInterfere
        else:
            state.found = FailingRun(report.run, report.run.result, state.runs, repeats=False)

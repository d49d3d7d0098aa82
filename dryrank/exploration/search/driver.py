"""The course of an exploration.

What is run next depends only on the answers to earlier plans, and those are read in the order of
the plans. So the verdict is the same for any number of workers.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import random
from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from time import monotonic

from dryrank.exploration.runs import hash_seeds, schedule_diff
from dryrank.exploration.runs.failing_run import FailingRun, shrunk
from dryrank.exploration.runs.races import Comparer
from dryrank.exploration.runs.run import Harness, Run, follow, steer
from dryrank.exploration.schedules import fault_points
from dryrank.exploration.schedules.departures import RecordingScheduler, ReplayScheduler
from dryrank.exploration.schedules.dpor import BranchPath, DporFrontier, DporScheduler
from dryrank.exploration.schedules.event_log import EventLog
from dryrank.exploration.schedules.shrinking import Case
from dryrank.exploration.schedules.strategies import PCT_DEPTHS, PctScheduler, RandomScheduler
from dryrank.exploration.search import side_effects
from dryrank.exploration.search.config import Progress, SearchConfig
from dryrank.exploration.search.plans import Plan, Prober, Report
from dryrank.exploration.workers import local
from dryrank.report.text import shorten
from dryrank.result import Finding, trace_of, traces_of
from emulator.errors import InputError
from emulator.hosts.process.servers.pool import keep_warm
from emulator.launch import launcher
from emulator.model.job import Instrumentation

_WORTH_FORKING = 0.5  # seconds of work
_ROUND = 48  # runs with one drawn fault, before some of them get a second
_ALONE = "so the runs were made one at a time"
_HASHED = "with chosen hash seeds"


@dataclass(frozen=True)
class Swept:
    point: fault_points.FaultPoint
    has_fired: bool
    failure: str | None


class _Over(Exception):
    """Something has been found, or the time is up."""


class _Crowded(Exception):
    """A run that failed beside others does not fail alone."""


class Search:
    def __init__(
        self, subject: Harness, effort: SearchConfig, progress: Progress | None = None
    ) -> None:
        self.subject, self.effort = subject, effort
        self.plain: Run | None = None
        self.found: FailingRun | None = None
        self.notices: list[str] = []
        self.points: list[fault_points.FaultPoint] = []
        self.is_out_of_time = self.was_interrupted = False
        self.is_deterministic = True
        self._progress = progress or (lambda done, total, stage: None)
        self._deadline = monotonic() + (effort.budget or math.inf)
        self._must_be_alone = False
        self._written: str | None = None  # a path that the plain runs have changed
        self.hash_seeds: set[int] = set()  # that were chosen for runs
        self._reserved = 0  # runs that are kept back for those
        self.tally: Counter[str] = Counter()  # runs, by strategy
        self._forget()

    def _forget(self) -> None:
        self.tally = +Counter({"plain": 1, _HASHED: self.tally[_HASHED]})
        self.swept: list[Swept] = []
        self.warnings: dict[str, Finding] = {}
        self.tree: DporFrontier | None = None  # once it has run out, or has been given up
        self.idle = 0  # runs whose drawn fault never fired
        self._workers: local.Workers | None = None

    @property
    def runs(self) -> int:
        return self.tally.total()

    @property
    def turns(self) -> int:
        return self.plain.steering.turns.total() if self.plain else 0

    def carry_out(self) -> None:
        """After Ctrl-C it returns, with what it has."""
        try:
            with keep_warm():
                if self._begin():
                    self._search()
                if self.found is not None and self.found.repeats and not self.found.is_plain:
                    self._shrink(self.found)
        except KeyboardInterrupt:
            if self.plain is None:
                raise
            self.was_interrupted = True

    def runs_to_keep(self) -> list[Run]:
        assert self.found is not None
        return [self.comparer.plain, self.found.run] if self.found.race else [self.found.run]

    def _begin(self) -> bool:
        """Runs the plain schedule. False if that is enough."""
        self._progress(0, self.effort.runs, "starting")
        before = side_effects.look(self.subject.trial.job) if self.effort.runs_twice else None
        self.plain = first = latest = self._run_plainly()
        if before is not None and not self._is_a_failure(first):
            latest = self._run_again(first, before)
        if self._is_a_failure(latest):
            self.found = FailingRun(latest, latest.result, number=1, repeats=latest is first)
            return False
        self.comparer = Comparer(self.subject, latest)
        self.comparer.learn_noise(first, latest)
        return True

    def _run_plainly(self) -> Run:
        steering, began = DporScheduler(self.subject.lag, ()), monotonic()
        run = steer(self.subject, (), steering, Instrumentation(), EventLog(steering).events)
        self._pace = monotonic() - began
        self._root = steering.lesson(trace_of(run.result))
        return run

    def _run_again(self, first: Run, before: side_effects.Listing) -> Run:
        job = self.subject.trial.job
        between, second = side_effects.look(job), self._run_plainly()
        path = self._written = side_effects.written(before, between, side_effects.look(job))
        if path:
            self._refuse_if_it_fails_now(second)
            self._must_be_alone = True
            self.notices.append(
                f"{shorten(path)} changed while the program ran, {_ALONE}, and each saw what the "
                f"last had left. {side_effects.ADVICE}"
            )
        if difference := schedule_diff.nondeterminism(first, second):
            is_another_run = not (second.flaw or side_effects.do_the_same_work(first, second))
            if is_another_run and (path or self.effort.templates):
                raise side_effects.cannot_start_afresh(path, difference)
            self.is_deterministic = False
            self.notices.append(f"The program is not deterministic: {difference}")
        return second

    def _refuse_if_it_fails_now(self, plain: Run) -> None:
        if self._is_a_failure(plain):
            symptom = f"the plain schedule passed at first, and now fails:\n\n{plain.result}"
            raise side_effects.cannot_start_afresh(self._written, symptom)

    def _is_a_failure(self, plain: Run) -> bool:
        """Where faults are drawn, what is expected may hold only after one."""
        return bool(plain.flaw) and not (self.effort.templates and plain.result.outcome == "ok")

    def _search(self) -> None:
        effort = self.effort
        if effort.templates:
            survey = follow(self.subject, Case(), Instrumentation(lists_calls=True))
            self.points = fault_points.find_points(traces_of(survey.result), effort.templates)
            if not self.points:
                kinds = ", ".join(template.kind.value for template in effort.templates)
                raise InputError(f"the program makes no call that {kinds} could hit")
        course = self._sweep if effort.sweep else self._draw if self.points else self._reorder
        try:
            self._see_through(course)
        except _Crowded:
            self._forget()
            self._must_be_alone = True
            self.notices.append(f"A run that failed beside others passed alone, {_ALONE}.")
            self._see_through(course)
        if self.comparer.has_given_up:
            self.notices.append(
                "The comparison does not hold even between two runs of one schedule, so it could "
                "find no race. Have it leave out what changes from run to run."
            )

    def _see_through(self, course: Callable[[], None]) -> None:
        try:
            with contextlib.suppress(_Over):
                course()
        finally:
            if self._workers is not None:
                self._workers.close()

    def _reorder(self) -> None:
        """Hash seeds cost interpreters, so they come last, unless schedules would never end."""
        cases = self._hash_cases
        is_sampling = self.effort.strategy != "complete"
        if is_sampling and self.effort.runs == math.inf:
            self._rehash(cases)
            self._try_schedules()
        else:
            self._reserved = len(cases) * is_sampling
            self._try_schedules()
            self._rehash(cases)

    @functools.cached_property
    def _hash_cases(self) -> list[Case]:
        if not hash_seeds.can_vary(job := self.subject.trial.job):
            return []
        cases = hash_seeds.cases_of(job)[: self.effort.runs_for_hash_seeds]
        if cases and (reason := hash_seeds.why_it_cannot_be_sent(job)):
            self.notices.append(hash_seeds.not_varied(reason))
            return []
        return cases

    def _rehash(self, cases: list[Case]) -> None:
        if not cases or self.hash_seeds:
            return
        seeds = dict.fromkeys(seed for case in cases for seed in case.hash_seeds)
        launcher.warm_up(self.subject.trial.job, seeds)
        comparer = None
        for case in cases:
            self._progress(self.runs, self._total, "varying hash seeds")
            self._check_the_time()
            run = follow(self.subject, case)
            self.tally.update([_HASHED] * (self.effort.strategy != "complete"))
            comparer = comparer or hash_seeds.HashComparer(self.subject, run)
            if reason := comparer.why_it_fails_anyway(run, self.comparer.plain):
                self.notices.append(hash_seeds.not_varied(reason))
                return
            self.hash_seeds.update(case.hash_seeds)
            if found := comparer.judge(run, self.comparer.plain, self.runs):
                self.found, self.comparer = found, comparer
                raise _Over

    def _check_the_time(self) -> None:
        if monotonic() > self._deadline:
            self.is_out_of_time = True
            raise _Over

    def _try_schedules(self) -> None:
        if self.effort.strategy in ("mixed", "complete"):
            self._enumerate()
        if self.effort.strategy != "complete":
            plans = (Plan(*self._strategy(number)) for number in itertools.count())
            deque(self._each(functools.partial(next, plans)), maxlen=0)

    def _enumerate(self) -> None:
        """Beside other strategies it gets half of the runs, and gives up once it needs more."""
        is_alone = self.effort.strategy == "complete"
        tree, paths = DporFrontier(self.effort.most_to_enumerate), deque[BranchPath]()
        tree.grow(tree.waiting.popleft(), self._root)

        def next_plan() -> Plan | None:
            if not tree.waiting:
                return None
            paths.append(tree.waiting.popleft())
            return Plan("enumerated", functools.partial(DporScheduler, self.subject.lag, paths[-1]))

        for _, report in self._each(next_plan) if is_alone or not tree.is_too_large else ():
            assert report.lesson is not None
            tree.grow(paths.popleft(), report.lesson)
            if tree.is_too_large and not is_alone:
                self._crew().drop()
                break
        self.tree = tree

    def _strategy(self, number: int) -> tuple[str, Callable[[], RecordingScheduler]]:
        lag, seed = self.subject.lag, f"{self.subject.trial.job.seed} {number}"
        depths = {"pct": PCT_DEPTHS, "random": (0,)}.get(self.effort.strategy, (*PCT_DEPTHS, 0))
        if depth := depths[number % len(depths)]:
            return "PCT", functools.partial(PctScheduler, lag, seed, depth, self.turns)
        return "random", functools.partial(RandomScheduler, lag, seed)

    def _draw(self) -> None:
        """One fault a run. Some that the program survives come again, with a second after it."""
        chance = random.Random(f"{self.subject.trial.job.seed} faults")
        for start in itertools.count(0, _ROUND):
            firsts = (
                Plan(
                    *self._strategy(number), (fault_points.draw(self.points, chance).fault,), number
                )
                for number in range(start, start + int(min(_ROUND, self.effort.runs / 2 + 1)))
            )
            seconds = [
                Plan(plan.strategy, plan.steering, (*plan.faults, report.sequel))
                for plan, report in self._each(functools.partial(next, firsts, None))
                if report.sequel
            ]
            deque(self._each(functools.partial(next, iter(seconds), None)), maxlen=0)
            if self.runs >= self.effort.runs:
                return

    def _sweep(self) -> None:
        plain = functools.partial(ReplayScheduler, self.subject.lag)
        plans = (Plan("swept", plain, (point.fault,)) for point in self.points)
        for _, report in self._each(functools.partial(next, plans, None)):
            failure = report.flaw and report.flaw.summary
            self.swept.append(Swept(self.points[len(self.swept)], report.has_fired, failure))

    @property
    def _total(self) -> float:
        return min(self.effort.runs, len(self.points) + 1 if self.effort.sweep else math.inf)

    def _each(self, next_plan: Callable[[], Plan | None]) -> Iterator[tuple[Plan, Report]]:
        pending: deque[Plan] = deque()
        while True:
            self._progress(self.runs, self._total, "exploring")
            while self.runs + len(pending) < self.effort.runs - self._reserved and (
                (not pending or len(pending) < self._crew().width) and (plan := next_plan())
            ):
                self._crew().submit(plan)
                pending.append(plan)
            if not pending:
                return
            self._check_the_time()
            plan, report = pending.popleft(), self._crew().take()
            self.tally[plan.strategy] += 1
            self._consider(plan, report)
            yield plan, report

    def _crew(self) -> local.Workers:
        if self._workers is None:
            effort, prober = self.effort, Prober(self.subject, self.effort.templates, self.comparer)
            is_worth_it = self._pace * self._total > _WORTH_FORKING
            count = effort.workers or (len(local.cores()) if is_worth_it else 1)
            if self._must_be_alone or (count == 1 and effort.ray is None):
                self._workers = local.InProcess(prober)
            elif effort.ray is None:
                self._workers = local.Processes(prober, int(min(count, self._total)))
            else:
                from dryrank.exploration.workers.on_ray import RayWorkers

                self._workers = RayWorkers(prober, effort.ray, effort.workers, self._total)
        return self._workers

    def _consider(self, plan: Plan, report: Report) -> None:
        self.idle += bool(plan.faults) and not report.has_fired
        for warning in report.warnings:
            self.warnings.setdefault(warning.code, warning)
        known = {*self.notices, *self.comparer.plain.result.notices}
        self.notices += [notice for notice in report.notices if notice not in known]
        is_suspect = report.flaw or not self.comparer.noise.issuperset(report.differences)
        if self.found is not None or report.case is None or not is_suspect:
            return
        if report.run is not None:
            self.found = FailingRun(report.run, report.run.result, self.runs)  # in case of Ctrl-C
        self._crew().settle()
        self._progress(self.runs, self._total, "confirming")
        run = follow(self.subject, report.case)
        if report.flaw is None:
            if (race := self.comparer.suspect(run)) and (race := self.comparer.confirm(race)):
                self.found = FailingRun(run, self.comparer.result(race), self.runs, race)
        elif run.flaw is not None:
            self.found = FailingRun(run, run.result, self.runs)
            if not plan.faults and (plain := follow(self.subject, Case())).flaw == run.flaw:
                self._refuse_if_it_fails_now(plain)  # so the schedule is not to blame
        elif report.run is None:
            raise _Crowded
        else:
            self.found = FailingRun(report.run, report.run.result, self.runs, repeats=False)
        if self.found is not None and not self.effort.sweep:
            raise _Over

    def _shrink(self, found: FailingRun) -> None:
        deadline = max(self._deadline, monotonic() + (self.effort.budget or 0) / 4)
        self._progress(self.runs, self._total, "shrinking")
        for smaller in shrunk(found, self.comparer, deadline):
            self.found = smaller

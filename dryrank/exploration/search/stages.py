"""The stages of a search, each of which decides which runs to make next.

A stage ends when it has no more plans or the limit of runs is reached, or by raising StopSearch.
"""

from __future__ import annotations

import functools
import itertools
import math
import random
from collections import deque
from collections.abc import Iterable

from dryrank.exploration.runs import hash_seeds
from dryrank.exploration.runs.harness import Case
from dryrank.exploration.schedules.departures import ReplayScheduler
from dryrank.exploration.schedules.dpor import BranchPath, DporFrontier, DporScheduler
from dryrank.exploration.schedules.fault_points import draw_point
from dryrank.exploration.schedules.strategies import PCT_DEPTHS, PctScheduler, RandomScheduler
from dryrank.exploration.search.dispatch import Dispatcher
from dryrank.exploration.search.plans import RunPlan
from dryrank.exploration.search.state import WITH_HASH_SEEDS, SearchState, StopSearch, SweepOutcome
from emulator.errors import InputError
from emulator.launch import server_ranks

_ROUND = 48  # runs with one drawn fault, before some of them are repeated with a second
_RANDOM = 0  # in place of a PCT depth
_DEPTHS = {"pct": PCT_DEPTHS, "random": (_RANDOM,), "mixed": (*PCT_DEPTHS, _RANDOM)}


def sweep_faults(state: SearchState, dispatcher: Dispatcher) -> None:
    """Tries a fault at every point, each on the plain schedule."""
    plain = functools.partial(ReplayScheduler, state.harness.lag)
    plans = (RunPlan("swept", plain, (point.fault,)) for point in state.points)
    for index, (_, report) in enumerate(dispatcher.run_all(plans)):
        failure = report.failure and report.failure.summary
        state.swept.append(SweepOutcome(state.points[index], report.fault_fired, failure))


def draw_faults(state: SearchState, dispatcher: Dispatcher) -> None:
    """Draws one fault for each run. Runs that survive it come again with a second after it."""
    rng = random.Random(f"{state.harness.trial.job.seed} faults")
    round_size = int(min(_ROUND, state.config.runs / 2 + 1))
    for start in itertools.count(0, _ROUND):
        singles = (
            _sampled_plan(state, number)._replace(
                faults=(draw_point(state.points, rng).fault,), next_fault_seed=number
            )
            for number in range(start, start + round_size)
        )
        pairs = [
            plan._replace(faults=(*plan.faults, report.next_fault), next_fault_seed=None)
            for plan, report in dispatcher.run_all(singles)
            if report.next_fault
        ]
        _exhaust(dispatcher.run_all(pairs))
        if state.runs >= state.config.runs:
            return


def vary_schedules(hash_cases: list[Case], state: SearchState, dispatcher: Dispatcher) -> None:
    """Hash seeds cost interpreters, so they come last, unless sampling has no limit of runs."""
    is_sampling = not state.config.only_enumerates
    if is_sampling and state.config.runs == math.inf:
        _vary_hash_seeds(state, hash_cases)
        hash_cases = []
    if is_sampling:
        dispatcher.reserved_runs = len(hash_cases)
    if state.config.strategy in ("mixed", "complete"):
        _enumerate(state, dispatcher)
    if is_sampling:
        _exhaust(dispatcher.run_all(_sampled_plan(state, number) for number in itertools.count()))
    _vary_hash_seeds(state, hash_cases)


def _exhaust(reports: Iterable[object]) -> None:
    deque(reports, maxlen=0)


def _sampled_plan(state: SearchState, number: int) -> RunPlan:
    lag, seed = state.harness.lag, f"{state.harness.trial.job.seed} {number}"
    depths = _DEPTHS[state.config.strategy]
    if (depth := depths[number % len(depths)]) == _RANDOM:
        return RunPlan("random", functools.partial(RandomScheduler, lag, seed))
    return RunPlan("PCT", functools.partial(PctScheduler, lag, seed, depth, state.turns))


def _enumerate(state: SearchState, dispatcher: Dispatcher) -> None:
    """Beside sampling, DPOR gets half of the runs, and gives up as soon as it would need more."""
    frontier = DporFrontier(state.config.max_enumerated, state.plain_backtracks)
    running = deque[BranchPath]()

    def next_plan() -> RunPlan | None:
        if not frontier.waiting:
            return None
        running.append(path := frontier.waiting.popleft())
        return RunPlan("enumerated", functools.partial(DporScheduler, state.harness.lag, path))

    def gives_up() -> bool:
        return frontier.is_too_large and not state.config.only_enumerates

    if not gives_up():
        for _, report in dispatcher.run(next_plan):
            assert report.backtracks is not None
            frontier.expand(running.popleft(), report.backtracks)
            if gives_up():
                dispatcher.discard_pending()
                break
    state.frontier = frontier


def hash_seed_cases(state: SearchState) -> list[Case]:
    if not hash_seeds.can_vary(job := state.harness.trial.job):
        return []
    if cases := hash_seeds.cases_of(job)[: state.config.max_hash_seed_runs]:
        try:
            server_ranks.pickled(job)  # each seed needs a new interpreter
        except InputError as error:
            _note_unvaried_seeds(state, str(error))
            return []
    return cases


def _vary_hash_seeds(state: SearchState, cases: list[Case]) -> None:
    if not cases or state.hash_seeds:
        return
    seeds = dict.fromkeys(seed for case in cases for seed in case.hash_seeds)
    server_ranks.warm_up(state.harness.trial.job, seeds)
    usual, detector = state.detector.plain, None
    for case in cases:
        state.show_progress("varying hash seeds")
        state.check_deadline()
        run = state.harness.run(case)
        if not state.config.only_enumerates:
            state.run_counts[WITH_HASH_SEEDS] += 1
        detector = detector or hash_seeds.HashSeedDetector(state.harness, run)
        if reason := detector.why_any_seed_fails(run, usual):
            _note_unvaried_seeds(state, reason)
            return
        state.hash_seeds.update(case.hash_seeds)
        if found := detector.judge(run, usual, state.runs):
            state.found, state.detector = found, detector
            raise StopSearch


def _note_unvaried_seeds(state: SearchState, reason: str) -> None:
    state.notices.append(f"The ranks' string-hash seeds were not varied, as {reason.rstrip('.')}.")

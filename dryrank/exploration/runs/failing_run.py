"""A run that failed, and shrinking it."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from time import monotonic

from dryrank.exploration.runs.races import Race, RaceDetector
from dryrank.exploration.runs.run import ExploredRun, run_case
from dryrank.exploration.schedules.shrinking import Case, shrink
from dryrank.result import Result

_MAX_ATTEMPTS = 500


@dataclass(frozen=True)
class FailingRun:
    run: ExploredRun
    result: Result  # the run's result, with the race among its findings if there is one
    number: int  # of the run that found the failure
    race: Race | None = None
    repeats: bool = True  # whether a second run of the case failed too
    original: Case | None = None  # the case before shrinking
    is_minimal: bool = False

    @property
    def is_plain(self) -> bool:
        return self.run.case == Case()


class _OutOfBudget(Exception):
    pass


def shrink_steps(
    found: FailingRun, detector: RaceDetector, deadline: float
) -> Iterator[FailingRun]:
    """Yields each smaller failing run, so that the caller has the best so far after Ctrl-C."""
    best, attempts = dataclasses.replace(found, original=found.run.case), 0

    def attempt(case: Case) -> Case | None:
        nonlocal best, attempts
        attempts += 1
        if attempts > _MAX_ATTEMPTS or monotonic() > deadline:
            raise _OutOfBudget
        if case == Case():  # the plain run is known to pass
            return None
        if (smaller := _same_failure(best, run_case(detector.harness, case), detector)) is None:
            return None
        best = smaller
        return best.run.case

    try:
        for _ in shrink(found.run.case, attempt):
            yield best
    except _OutOfBudget:
        return
    yield dataclasses.replace(best, is_minimal=True)


def _same_failure(found: FailingRun, run: ExploredRun, detector: RaceDetector) -> FailingRun | None:
    """Returns `found` with `run` as its run, if that fails in the same way."""
    if found.race is None:
        # An expectation about recovering from a fault need not hold without one.
        if not run.case.faults and detector.plain.failure and run.result.outcome == "ok":
            return None
        ours, theirs = run.failure, found.run.failure
        is_same = ours and theirs and ours.identity == theirs.identity
        return dataclasses.replace(found, run=run, result=run.result) if is_same else None
    race, confirmed = detector.suspect(run), set(found.race.parts)
    if race is None or not (parts := [part for part in race.parts if part in confirmed]):
        return None
    race = race._replace(parts=parts)
    return dataclasses.replace(found, run=run, result=detector.result(race), race=race)

"""A run that failed, and making it as simple as it can be."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from time import monotonic

from dryrank.exploration.runs.races import Comparer, Race
from dryrank.exploration.runs.run import Run, follow
from dryrank.exploration.schedules.shrinking import Case, shrink
from dryrank.result import Result

_MOST_ATTEMPTS = 500


@dataclass(frozen=True)
class FailingRun:
    run: Run
    result: Result  # the run's, with a race between schedules among its findings
    number: int  # of the run that found it
    race: Race | None = None
    repeats: bool = True
    original: Case | None = None  # if it has been shrunk
    is_minimal: bool = False

    @property
    def is_plain(self) -> bool:
        return self.run.case == Case()


class _Enough(Exception):
    pass


def shrunk(found: FailingRun, comparer: Comparer, deadline: float) -> Iterator[FailingRun]:
    """Each step, so that the best so far is at hand after Ctrl-C."""
    best, attempts = dataclasses.replace(found, original=found.run.case), 0

    def attempt(case: Case) -> Case | None:
        nonlocal best, attempts
        if (attempts := attempts + 1) > _MOST_ATTEMPTS or monotonic() > deadline:
            raise _Enough
        if case == Case() or not (same := _again(best, follow(comparer.subject, case), comparer)):
            return None
        best = same
        return best.run.case

    try:
        for _ in shrink(found.run.case, attempt):
            yield best
    except _Enough:
        return
    yield dataclasses.replace(best, is_minimal=True)


def _again(found: FailingRun, run: Run, comparer: Comparer) -> FailingRun | None:
    if found.race is None:
        is_same = run.flaw and found.run.flaw and run.flaw.identity == found.run.flaw.identity
        # What is to hold after a fault need not hold without one.
        if not run.case.faults and comparer.plain.flaw and run.result.outcome == "ok":
            return None
        return dataclasses.replace(found, run=run, result=run.result) if is_same else None
    race, confirmed = comparer.suspect(run), set(found.race.parts)
    if race is None or not (parts := [part for part in race.parts if part in confirmed]):
        return None
    race = race._replace(parts=parts)
    return dataclasses.replace(found, run=run, result=comparer.result(race), race=race)

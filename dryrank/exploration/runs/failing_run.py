"""A run that failed, and shrinking it by delta debugging."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from time import monotonic

from dryrank.exploration.runs.harness import Case, ExploredRun
from dryrank.exploration.runs.races import Race, RaceDetector
from dryrank.exploration.schedules.departures import Schedule
from dryrank.result import Result
from emulator.kernel.choices import Topic

_MAX_ATTEMPTS = 500
_AS_LONG_AS_POSSIBLE = 1 << 30
_MAX_FOR_PAIRS = 8  # in a longer schedule, trying pairs of departures costs too much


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


def shrink_steps(
    found: FailingRun, detector: RaceDetector, deadline: float
) -> Iterator[FailingRun]:
    """Yields each smaller failing run, so that the caller has the best so far after Ctrl-C.

    If it ends in time, the last is 1-minimal: no fault or departure can be removed.
    """
    best = dataclasses.replace(found, original=found.run.case)
    tried, candidates = {best.run.case}, smaller_cases(best.run.case)
    while (case := next((each for each in candidates if each not in tried), None)) is not None:
        if len(tried) > _MAX_ATTEMPTS or monotonic() > deadline:
            return
        tried.add(case)
        if case == Case():  # the plain run is known to pass
            continue
        if smaller := _same_failure(best, detector.harness.run(case), detector):
            best, candidates = smaller, smaller_cases(smaller.run.case)
            yield best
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


def smaller_cases(case: Case) -> Iterator[Case]:
    """Yields smaller cases to try, the largest reductions first."""
    faults, schedule, hash_seeds = case
    for fewer_seeds in _fewer_hash_seeds(hash_seeds):
        yield case._replace(hash_seeds=fewer_seeds)
    if schedule:
        yield case._replace(schedule=())
    for index in range(len(faults)):
        yield case._replace(faults=faults[:index] + faults[index + 1 :], schedule=())
        yield case._replace(faults=faults[:index] + faults[index + 1 :])
    for fewer in _fewer_departures(schedule):
        yield case._replace(schedule=fewer)


def _fewer_hash_seeds(seeds: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
    """Moves towards seeds in which at most one rank differs from the others."""
    if len(set(seeds)) > 1:
        yield from ((seed,) * len(seeds) for seed in dict.fromkeys(seeds))
    differing = [rank for rank, seed in enumerate(seeds) if seed != seeds[0]]
    kept = [*({rank} for rank in differing), *(set(differing) - {rank} for rank in differing)]
    for ranks in kept:
        yield tuple(seed if rank in ranks else seeds[0] for rank, seed in enumerate(seeds))


def _fewer_departures(schedule: Schedule) -> Iterator[Schedule]:
    for topic in dict.fromkeys(departure.topic for departure in schedule):
        yield tuple(departure for departure in schedule if departure.topic is not topic)
    size = len(schedule)
    while size > 1:
        size = (size + 1) // 2
        for start in reversed(range(0, len(schedule), size)):
            yield schedule[:start] + schedule[start + size :]
    # One long hold can often do the work of several short ones.
    for held in schedule:
        if held.topic is not Topic.TURN or len(schedule) == 1:
            continue
        longer = held._replace(pick=_AS_LONG_AS_POSSIBLE)
        yield (longer,)
        for other in schedule if len(schedule) <= _MAX_FOR_PAIRS else ():
            if other is not held:
                yield tuple(longer if d is held else d for d in schedule if d is not other)

"""Delta debugging: removing faults and departures from a run for as long as it still fails."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

from dryrank.exploration.schedules.departures import Schedule
from emulator.kernel.choices import Topic

_AS_LONG_AS_POSSIBLE = 1 << 30
_MAX_FOR_PAIRS = 8  # in a longer schedule, trying pairs of departures costs too much


class Case(NamedTuple):
    """The inputs that distinguish one run of a program from another."""

    faults: tuple[str, ...] = ()  # the drawn faults, in the syntax of `--fault`
    schedule: Schedule = ()
    hash_seeds: tuple[int, ...] = ()  # one for each rank, in place of the usual ones


def shrink(case: Case, attempt: Callable[[Case], Case | None]) -> Iterator[Case]:
    """Yields ever smaller cases. The last is 1-minimal: no fault or departure can be removed.

    `attempt` runs a case. It returns the case as it really ran if that fails in the same way.
    """
    tried = {case}
    while True:
        for candidate in _candidates(case):
            if candidate not in tried:
                tried.add(candidate)
                if (smaller := attempt(candidate)) is not None:
                    yield (case := smaller)
                    break
        else:
            return


def _candidates(case: Case) -> Iterator[Case]:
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

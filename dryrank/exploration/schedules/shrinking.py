"""Taking faults and departures away from a failing run for as long as it still fails."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

from dryrank.exploration.schedules.departures import Schedule
from emulator.kernel.choices import Topic

_AS_LONG_AS_POSSIBLE = 1 << 30
_FEW = 8  # departures, among which it pays to try pairs


class Case(NamedTuple):
    """All that tells one run of a program from another."""

    faults: tuple[str, ...] = ()  # those that were drawn, as `--fault` takes them
    schedule: Schedule = ()
    hash_seeds: tuple[int, ...] = ()  # one for each rank, in place of the usual ones


def shrink(case: Case, attempt: Callable[[Case], Case | None]) -> Iterator[Case]:
    """Ever smaller cases. From the last, no single fault or departure can be taken away.

    `attempt` gives the case as it really ran if it fails in the same way, and else None.
    """
    tried = {case}
    while True:
        for candidate in _smaller(case):
            if candidate not in tried:
                tried.add(candidate)
                if (smaller := attempt(candidate)) is not None:
                    yield (case := smaller)
                    break
        else:
            return


def _smaller(case: Case) -> Iterator[Case]:
    """The boldest first."""
    faults, schedule, hash_seeds = case
    for fewer_seeds in _fewer_hash_seeds(hash_seeds):
        yield case._replace(hash_seeds=fewer_seeds)
    if schedule:
        yield case._replace(schedule=())
    for at in range(len(faults)):
        yield case._replace(faults=faults[:at] + faults[at + 1 :], schedule=())
        yield case._replace(faults=faults[:at] + faults[at + 1 :])
    for fewer in _fewer_departures(schedule):
        yield case._replace(schedule=fewer)


def _fewer_hash_seeds(seeds: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
    """Towards one rank that differs from all others, or none."""
    for only in dict.fromkeys(seeds) if len(set(seeds)) > 1 else ():
        yield (only,) * len(seeds)
    odd = [rank for rank, seed in enumerate(seeds) if seed != seeds[0]]
    kept = [*({rank} for rank in odd), *(set(odd) - {rank} for rank in odd)]
    for ranks in kept:
        yield tuple(seed if rank in ranks else seeds[0] for rank, seed in enumerate(seeds))


def _fewer_departures(schedule: Schedule) -> Iterator[Schedule]:
    for topic in dict.fromkeys(it.topic for it in schedule):
        yield tuple(it for it in schedule if it.topic is not topic)
    size = len(schedule)
    while size > 1:
        size = (size + 1) // 2
        for start in reversed(range(0, len(schedule), size)):
            yield schedule[:start] + schedule[start + size :]
    # One long hold can often do the work of several short ones.
    for held in (it for it in schedule if it.topic is Topic.TURN and len(schedule) > 1):
        longer = held._replace(pick=_AS_LONG_AS_POSSIBLE)
        yield (longer,)
        for other in schedule if len(schedule) <= _FEW else ():
            if other is not held:
                yield tuple(longer if it is held else it for it in schedule if it is not other)

"""Schedulers that sample schedules at random: uniformly, from a run's seed, or by PCT."""

from __future__ import annotations

import random
from collections import defaultdict

from dryrank.exploration.schedules.departures import ChoicePoint, RecordingScheduler
from emulator.kernel.choices import Choices

PCT_DEPTHS = (2, 1, 3)


class RandomScheduler(RecordingScheduler):
    def __init__(self, lag: int, seed: str) -> None:
        super().__init__(lag)
        self._random_source = random.Random(seed)

    def choose_rank(self, ready: list[int], may_wait: bool) -> int:
        return self._random_source.randrange(len(ready) + may_wait)

    def choose_option(self, point: ChoicePoint, options: int) -> int:
        return self._random_source.randrange(options)


class SeededScheduler(RecordingScheduler):
    """Makes the choices that `dryrank run` makes with this seed."""

    def __init__(self, seed: int) -> None:
        super().__init__(lag=0)
        self._choices = Choices(seed)

    def choose_rank(self, ready: list[int], may_wait: bool) -> int:
        return self._choices.pick(len(ready))

    def choose_option(self, point: ChoicePoint, options: int) -> int:
        return self._choices.pick(options)


class PctScheduler(RandomScheduler):
    """Probabilistic concurrency testing (Burckhardt et al., ASPLOS 2010).

    Ranks run by random priority. At `depth - 1` random change points, the rank that would run
    drops below the rest. `pct_bound` is the chance of finding a bug that needs `depth` orderings.
    """

    def __init__(self, lag: int, seed: str, depth: int, turns: int) -> None:
        super().__init__(lag, seed)
        self._priorities: defaultdict[int, float] = defaultdict(self._random_source.random)
        self._change_points = {
            self._random_source.randrange(turns): -level for level in range(1, depth)
        }
        self._turn = 0

    def choose_rank(self, ready: list[int], may_wait: bool) -> int:
        if may_wait:
            return len(ready)  # the next event may wake a rank of higher priority
        first = max(ready, key=self._priorities.__getitem__)
        if self._turn in self._change_points:
            self._priorities[first] = self._change_points[self._turn]
            first = max(ready, key=self._priorities.__getitem__)
        self._turn += 1
        return ready.index(first)


def pct_bound(ranks: int, turns: int, depth: int) -> int:
    """At least one PCT run in this many finds a given bug of that depth."""
    return int(ranks * turns ** (depth - 1))

"""Drawing schedules: uniformly, and by PCT."""

from __future__ import annotations

import random
from collections import defaultdict

from dryrank.exploration.schedules.departures import ChoicePoint, RecordingScheduler
from emulator.kernel.choices import Choices

PCT_DEPTHS = (2, 1, 3)


class RandomScheduler(RecordingScheduler):
    def __init__(self, lag: int, seed: str) -> None:
        super().__init__(lag)
        self._draw = random.Random(seed)

    def choose_a_rank(self, ready: list[int], may_wait: bool) -> int:
        return self._draw.randrange(len(ready) + may_wait)

    def choose(self, place: ChoicePoint, options: int) -> int:
        return self._draw.randrange(options)


class SeededScheduler(RecordingScheduler):
    """The schedule of a plain run with this seed."""

    def __init__(self, seed: int) -> None:
        super().__init__(lag=0)
        self._picker = Choices(seed)

    def choose_a_rank(self, ready: list[int], may_wait: bool) -> int:
        return self._picker.pick(len(ready))

    def choose(self, place: ChoicePoint, options: int) -> int:
        return self._picker.pick(options)


class PctScheduler(RandomScheduler):
    """PCT, of Burckhardt, Kothari, Musuvathi and Nagarakatte (ASPLOS 2010).

    Ranks run by random priority, and at `depth - 1` random turns the one that is to run drops
    below the rest. A bug that needs `depth` orderings then shows with the chance of `odds`.
    """

    def __init__(self, lag: int, seed: str, depth: int, turns: int) -> None:
        super().__init__(lag, seed)
        self._priorities: defaultdict[int, float] = defaultdict(self._draw.random)
        self._drops = {self._draw.randrange(turns): -level for level in range(1, depth)}
        self._turn = 0

    def choose_a_rank(self, ready: list[int], may_wait: bool) -> int:
        if may_wait:
            return len(ready)  # a rank that counts for more may be just an event away
        first = max(ready, key=self._priorities.__getitem__)
        if self._turn in self._drops:
            self._priorities[first] = self._drops[self._turn]
            first = max(ready, key=self._priorities.__getitem__)
        self._turn += 1
        return ready.index(first)


def pct_bound(ranks: int, turns: int, depth: int) -> int:
    """One run in this many, or better, finds a given bug of that depth."""
    return int(ranks * turns ** (depth - 1))

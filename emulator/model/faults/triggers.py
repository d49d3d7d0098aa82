"""Counting one rank's calls, to know which faults are due at each."""

from __future__ import annotations

import fnmatch
import random
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from emulator.model.faults.fault import Fault, Trigger


class Occasion(NamedTuple):
    """A call that a fault could hit."""

    names: tuple[str, ...]  # its own, then those of the families that it belongs to
    members: tuple[int, ...] = ()
    group: str | None = None  # its name
    keys: tuple[str, ...] = ()

    def fits(self, trigger: Trigger) -> bool:
        group, key = trigger.group, trigger.key
        on_group = group in (None, self.members, self.group)
        on_key = key is None or any(fnmatch.fnmatchcase(f"/{k}", f"*/{key}") for k in self.keys)
        return trigger.operation in self.names and on_group and on_key


class Triggers:
    """Draws depend on the seed, the fault and the rank alone, so real ranks make the same."""

    def __init__(
        self, faults: Iterable[Fault], rank: int, seed: int | str, on_count: Callable[[Fault], None]
    ) -> None:
        self.faults = [fault for fault in faults if rank in fault.ranks and not fault.has_timer]
        self._draws = {f.index: random.Random(f"{seed} {f.index} {rank}") for f in self.faults}
        self._on_count = on_count
        self._seen: Counter[int] = Counter()
        self._fired = Counter({fault.index: fault.spent.count(rank) for fault in self.faults})
        self._calls: Counter[str] = Counter()

    def label(self, occasion: Occasion) -> str:
        """How the latest call reads in a report."""
        name = occasion.names[0]
        return f"its {ordinal(self._calls[name])} {name}"

    def due(self, occasion: Occasion, now: int) -> Iterator[Fault]:
        self._calls[occasion.names[0]] += 1
        for fault in self.faults:
            trigger, index = fault.trigger, fault.index
            if self._fired[index] < trigger.times and now >= trigger.at and occasion.fits(trigger):
                self._seen[index] += 1
                if not self._fired[index]:
                    self._on_count(fault)
                if self._seen[index] >= trigger.nth and self._draw(fault):
                    self._fired[index] += 1
                    yield fault

    def _draw(self, fault: Fault) -> bool:
        probability = fault.trigger.probability
        return probability is None or self._draws[fault.index].random() < probability


def ordinal(number: int) -> str:
    last = 0 if number % 100 in (11, 12, 13) else number % 10
    return f"{number}{('th', 'st', 'nd', 'rd')[last if last < 4 else 0]}"

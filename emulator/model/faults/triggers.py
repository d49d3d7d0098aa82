"""Counts one rank's calls, to find the faults that are due at each."""

from __future__ import annotations

import random
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from fnmatch import fnmatchcase
from typing import NamedTuple

from emulator.model.faults.fault import Fault, Trigger


class TriggerPoint(NamedTuple):
    """A call that a fault could hit."""

    names: tuple[str, ...]  # the operation's name, then the names of its families
    members: tuple[int, ...] = ()
    group: str | None = None  # the group's name
    keys: tuple[str, ...] = ()

    def fits(self, trigger: Trigger) -> bool:
        group, key = trigger.group, trigger.key
        on_group = group in (None, self.members, self.group)
        on_key = key is None or any(fnmatchcase(f"/{name}", f"*/{key}") for name in self.keys)
        return trigger.operation in self.names and on_group and on_key


class Triggers:
    """Random draws depend only on the seed, the fault and the rank, so real ranks repeat them."""

    def __init__(
        self, faults: Iterable[Fault], rank: int, seed: int | str, on_count: Callable[[Fault], None]
    ) -> None:
        self.faults = [fault for fault in faults if rank in fault.ranks and not fault.has_timer]
        self._generators = {
            fault.index: random.Random(f"{seed} {fault.index} {rank}") for fault in self.faults
        }
        self._on_count = on_count
        self._matched: Counter[int] = Counter()
        self._fired = Counter(
            {fault.index: fault.fired_before.count(rank) for fault in self.faults}
        )
        self._calls: Counter[str] = Counter()

    def label(self, point: TriggerPoint) -> str:
        """Describes the latest call for a report, as in "its 5th all_reduce"."""
        name = point.names[0]
        return f"its {ordinal(self._calls[name])} {name}"

    def due(self, point: TriggerPoint, now: int) -> Iterator[Fault]:
        self._calls[point.names[0]] += 1
        for fault in self.faults:
            trigger, index = fault.trigger, fault.index
            if self._fired[index] < trigger.times and now >= trigger.at and point.fits(trigger):
                self._matched[index] += 1
                if not self._fired[index]:
                    self._on_count(fault)
                if self._matched[index] >= trigger.nth and self._draw(fault):
                    self._fired[index] += 1
                    yield fault

    def _draw(self, fault: Fault) -> bool:
        probability = fault.trigger.probability
        return probability is None or self._generators[fault.index].random() < probability


def ordinal(number: int) -> str:
    last = 0 if number % 100 in (11, 12, 13) else number % 10
    return f"{number}{('th', 'st', 'nd', 'rd')[last if last < 4 else 0]}"

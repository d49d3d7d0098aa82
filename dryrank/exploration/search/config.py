"""How to explore, and for how long."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from dryrank.exploration.schedules.fault_points import FaultTemplate
from dryrank.inputs import options
from emulator.errors import InputError
from emulator.model.faults.fault import FaultKind

STRATEGIES = ("mixed", "pct", "random", "complete")
DEFAULT_RUNS = 100

_MOST_ENUMERATED = 10_000  # unless the user asks for more
# For varying hash seeds, whose interpreters take seconds to start.
_FEWEST_RUNS = 4
_SHORTEST_BUDGET = 10

# Takes the runs made, the runs to make, and what is going on.
Progress = Callable[[int, float, str], None]


@dataclass(frozen=True)
class SearchConfig:
    runs: float = DEFAULT_RUNS  # the plain one included
    budget: float | None = None  # real seconds
    strategy: str = "mixed"
    templates: Sequence[FaultTemplate] = ()  # of the faults to draw
    sweep: bool = False
    workers: int | None = None
    ray: str | None = None
    runs_twice: bool = True  # the plain schedule, to see whether the program is deterministic

    @property
    def most_to_enumerate(self) -> float:
        if self.strategy == "complete":
            return self.runs
        return min(self.runs / 2, _MOST_ENUMERATED)

    @property
    def runs_for_hash_seeds(self) -> int | None:
        """At most; None for no limit. One run alone would have nothing to be compared with."""
        if self.runs < _FEWEST_RUNS or (self.budget or math.inf) < _SHORTEST_BUDGET:
            return 0
        return None if self.runs == math.inf else max(int(self.runs) // 3, 2)


def make_config(
    runs: int | None,
    budget: float | None,
    strategy: str,
    templates: Sequence[FaultTemplate],
    sweep: bool,
    workers: int | None,
    ray: str | None,
) -> SearchConfig:
    templates = templates or [FaultTemplate(FaultKind.CRASH, {})] * sweep
    for name, count in (("runs", runs), ("workers", workers)):
        if count is not None and not (isinstance(count, numbers.Integral) and count > 0):
            raise InputError(f"the number of {name} must be a whole number from 1, not {count!r}")
    if budget is not None:
        options.check_seconds("time budget", budget)
    options.one_of("strategy", strategy, STRATEGIES)
    if strategy == "complete" and templates and not sweep:
        raise InputError("drawn faults cannot be enumerated; a sweep tries one at every point")
    if not isinstance(ray, str | None):
        raise InputError(f"`ray` must be the address of a cluster, not {ray!r}")
    usual = _MOST_ENUMERATED if strategy == "complete" else DEFAULT_RUNS
    most = runs or (math.inf if budget or sweep else usual)
    return SearchConfig(most, budget, strategy, templates, sweep, workers, ray)

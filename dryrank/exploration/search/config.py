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

_MAX_ENUMERATED = 10_000  # unless the user asks for more
# Varying hash seeds starts interpreters, which takes seconds, so a small search leaves it out.
_MIN_RUNS_FOR_HASH_SEEDS = 4
_MIN_BUDGET_FOR_HASH_SEEDS = 10

# Takes the number of runs made, the number planned, and the name of the stage.
Progress = Callable[[int, float, str], None]


@dataclass(frozen=True)
class SearchConfig:
    runs: float = DEFAULT_RUNS  # including the plain run
    budget: float | None = None  # in real seconds
    strategy: str = "mixed"
    templates: Sequence[FaultTemplate] = ()  # of the faults to draw
    sweep: bool = False
    workers: int | None = None
    ray: str | None = None
    checks_determinism: bool = True  # by running the plain schedule twice

    @property
    def only_enumerates(self) -> bool:
        return self.strategy == "complete"

    @property
    def max_enumerated(self) -> float:
        return self.runs if self.only_enumerates else min(self.runs / 2, _MAX_ENUMERATED)

    @property
    def max_hash_seed_runs(self) -> int | None:
        """None means no limit. It is never 1, since one run has nothing to be compared with."""
        budget = self.budget or math.inf
        if self.runs < _MIN_RUNS_FOR_HASH_SEEDS or budget < _MIN_BUDGET_FOR_HASH_SEEDS:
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
    """Validates the user's arguments, and fills in the defaults."""
    if sweep and not templates:
        templates = [FaultTemplate(FaultKind.CRASH, {})]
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
    default_runs = _MAX_ENUMERATED if strategy == "complete" else DEFAULT_RUNS
    max_runs = runs or (math.inf if budget or sweep else default_runs)
    return SearchConfig(max_runs, budget, strategy, templates, sweep, workers, ray)

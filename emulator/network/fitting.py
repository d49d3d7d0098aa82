"""Finds the constants with which the cost model comes closest to measured times."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from emulator.network import costs
from emulator.network.hardware import Timing
from emulator.network.paths import GroupPlacement
from emulator.network.patterns import Load

Name = TypeVar("Name", bound=Hashable)

_SMALL = 1 << 20  # up to this size, latency matters more than bandwidth
_SMALL_ON_A_NETWORK = 16 * _SMALL
_SURPRISING_RATIO = 1.15  # between a measured and a predicted time
_NOISE = 0.05  # an error much larger than this counts by its size, not by its square
_REGULARIZATION = 0.02  # keeps a constant near its start if the measurements say little about it
_MOST_SWEEPS = 30
_STEPS = (4, 2, 1.4, 1.15, 1.06, 1.02, 1.007)


class Sample(NamedTuple):
    placement: GroupPlacement
    load: Load
    time: float


def misfit(pairs: Iterable[tuple[float, float]]) -> float:
    """Returns a relative error of predicted against measured times that resists outliers."""
    return sum(math.hypot(math.log(predicted / measured), _NOISE) for predicted, measured in pairs)


def descend(
    start: Mapping[Name, float],
    loss: Callable[[Mapping[Name, float], Name], float],
    upper_bounds: Mapping[Name, float] | None = None,
) -> dict[Name, float]:
    """Minimizes `loss` by coordinate descent, scaling one constant at a time.

    `loss` is told which constant is moving, and may leave out the terms that do not depend on it.
    """
    best = dict(start)

    def penalized(name: Name, value: float) -> float:
        if value > (upper_bounds or {}).get(name, math.inf):
            return math.inf
        drift = abs(math.log(value / start[name]))
        return loss({**best, name: value}, name) + _REGULARIZATION * drift

    for step in _STEPS:
        for _ in range(_MOST_SWEEPS):
            has_moved = False
            for name, value in best.items():
                tried = (value, value * step, value / step)
                best[name] = min(tried, key=functools.partial(penalized, name))
                has_moved |= best[name] != value
            if not has_moved:
                break
    return best


def predict(timing: Timing, sample: Sample) -> float:
    return costs.cost_of(timing, sample.placement, sample.load).time


def _bottlenecks(timing: Timing, sample: Sample) -> set[str]:
    """Returns the bandwidths that limit a sample between nodes: usually just the tighter one."""
    if timing.uses_sockets:
        return {"network_bandwidth"}
    cost = costs.cost_of(timing, sample.placement, sample.load)
    if sample.time * _SURPRISING_RATIO < cost.time and cost.local:
        return {"local_bandwidth", "network_bandwidth"}
    is_network = cost.network > cost.local or sample.time > cost.time * _SURPRISING_RATIO
    return {"network_bandwidth" if is_network else "local_bandwidth"}


def constants_shown_by(timing: Timing, samples: Sequence[Sample]) -> list[str]:
    """Returns the fields of `Timing` that these measurements can determine."""
    local_sizes = [sample.load.size for sample in samples if sample.placement.nodes == 1]
    across = [sample for sample in samples if sample.placement.nodes > 1]
    across.sort(key=lambda sample: sample.load.size)
    names = {"launch", "local_latency"} if any(size <= _SMALL for size in local_sizes) else set()
    if any(size > _SMALL for size in local_sizes):
        names.add("local_bandwidth")
    if across and across[0].load.size <= _SMALL_ON_A_NETWORK:
        names.add("network_latency")
    for largest in {(sample.placement, sample.load.pattern): sample for sample in across}.values():
        if largest.load.size > _SMALL:
            names |= _bottlenecks(timing, largest)
    return sorted(names)


def fit(start: Timing, samples: Sequence[Sample]) -> dict[str, float]:
    def loss(constants: Mapping[str, float], _: str) -> float:
        timing = start.with_fit(constants)
        return misfit((predict(timing, sample), sample.time) for sample in samples)

    names = constants_shown_by(start, samples)
    return descend({name: getattr(start, name) for name in names}, loss)

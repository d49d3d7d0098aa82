"""Finds the constants with which the cost model comes closest to measured times."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

import numpy as np

from emulator.network import costs
from emulator.network.hardware import Timing
from emulator.network.paths import GroupPlacement
from emulator.network.patterns import DIRECT, Load, Pattern

Name = TypeVar("Name", bound=Hashable)

_SMALL = 1 << 20  # up to this size, latency matters more than bandwidth
_SMALL_ON_A_NETWORK = 16 * _SMALL
_SURPRISING_RATIO = 1.15  # between a measured and a predicted time
_NOISE = 0.05  # an error much larger than this counts by its size, not by its square
_REGULARIZATION = 0.02  # keeps a constant near its start if the measurements say little about it
_MOST_SWEEPS = 30
_STEPS = (4, 2, 1.4, 1.15, 1.06, 1.02, 1.007)

_BANDWIDTHS = ("network_bandwidth", "local_bandwidth")
# Of constants that the samples cannot tell apart, the first is fitted. `launch` precedes the
# latencies because it enters each operation once, so its error does not grow with the group.
_CONSTANTS = (*_BANDWIDTHS, "launch", "network_latency", "local_latency")
_NUDGE = 1.5
_LEAST_SENSITIVITY = 0.1
_LEAST_OWN_EFFECT = 0.5  # the part of a constant's effect that the others must fail to mimic


class Sample(NamedTuple):
    placement: GroupPlacement
    load: Load
    time: float


class Fit(NamedTuple):
    constants: dict[str, float]
    # The other constants, each with a fitted one that the samples cannot tell it from, if any.
    unpinned: dict[str, str | None]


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
    """Returns the fields of `Timing` on which these measurements may have something to say."""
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


def fit(start: Timing, samples: Sequence[Sample]) -> Fit:
    """Fits the constants that the samples pin down. The others keep their values in `start`."""
    rough = _best_values(start, samples, constants_shown_by(start, samples))
    unpinned = _unpinned(start, samples, rough)
    pinned = {name: value for name, value in rough.items() if name not in unpinned}
    if len(pinned) < len(rough):
        # A bandwidth that moved again would only make up for the latency that was put back.
        partners = {unpinned[name] for name in rough.keys() - pinned.keys()}
        moving = [name for name in pinned if name not in _BANDWIDTHS or name in partners]
        settled = {name: value for name, value in pinned.items() if name not in moving}
        pinned |= _best_values(start.with_fit(settled), samples, moving)
    return Fit(pinned, unpinned)


def _best_values(start: Timing, samples: Sequence[Sample], names: list[str]) -> dict[str, float]:
    telling = {name: [it for it in samples if _can_show(it, name)] for name in names}

    def loss(constants: Mapping[str, float], moving: str) -> float:
        timing = start.with_fit(constants)
        return misfit((predict(timing, it), it.time) for it in telling.get(moving) or samples)

    # With a latency that is far off, a bandwidth can settle at a wrong value. So each goes first.
    presets = {name: getattr(start, name) for name in names}
    firsts = [descend({name: presets[name]}, loss) for name in names if name not in _BANDWIDTHS]
    found = (descend(presets | first, loss) for first in ({}, *firsts))
    return min(found, key=lambda constants: loss(constants, ""))


def _unpinned(
    start: Timing, samples: Sequence[Sample], rough: dict[str, float]
) -> dict[str, str | None]:
    """Returns what `Fit.unpinned` holds. `rough` is a fit of all that the samples might show."""
    telling = {name: [it for it in samples if _can_show(it, name)] for name in _CONSTANTS}
    timing = start.with_fit({name: value for name, value in rough.items() if telling[name]})
    pinned: dict[str, np.ndarray] = {}
    found: dict[str, str | None] = {}
    for name in sorted(_CONSTANTS, key=lambda name: name not in rough):
        effect = _sensitivity(timing, name, samples)
        partner = _stand_in(effect, pinned)
        # No other constant can make up for a bandwidth that is lower than the one measured.
        is_raised = name in _BANDWIDTHS and getattr(timing, name) > getattr(start, name)
        if _sensitivity(timing, name, telling[name]).max(initial=0) < _LEAST_SENSITIVITY:
            found[name] = None
        elif name not in rough or (partner and not is_raised):
            found[name] = partner
        else:
            pinned[name] = effect
    return found


def _can_show(sample: Sample, name: str) -> bool:
    """A ring multiplies a hop's latency, and so any other cost that a fit has taken for one."""
    pattern, placement = sample.load.pattern, sample.placement
    if name in _BANDWIDTHS:
        return True
    if pattern in DIRECT:  # its small sizes show the cost of a send and a receive for each peer
        return False
    has_hops = pattern is not Pattern.MESSAGE and (placement.nodes > 1 or placement.ranks > 2)
    return has_hops or name == "launch"


def _sensitivity(timing: Timing, name: str, samples: Sequence[Sample]) -> np.ndarray:
    """Returns by how many percent each sample's time changes for one percent of the constant."""
    low, high = (
        [predict(replace(timing, **changes), sample) for sample in samples]
        for changes in ({name: getattr(timing, name) * factor} for factor in (1 / _NUDGE, _NUDGE))
    )
    return np.asarray(np.abs(np.log(np.divide(high, low))) / (2 * math.log(_NUDGE)))


def _stand_in(effect: np.ndarray, others: dict[str, np.ndarray]) -> str | None:
    """If the other constants can mimic this effect on the samples, returns the chief of them."""
    if not others:
        return None
    columns = np.column_stack(list(others.values()))
    weights = np.linalg.lstsq(columns, effect, rcond=None)[0]
    if np.abs(effect - columns @ weights).max() >= _LEAST_OWN_EFFECT * effect.max():
        return None
    return list(others)[int(np.argmax(weights * np.linalg.norm(columns, axis=0)))]

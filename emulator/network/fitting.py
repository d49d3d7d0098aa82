"""Finding the constants under which the cost model comes closest to measured times."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from emulator.network import costs
from emulator.network.costs import Load
from emulator.network.hardware import Timing
from emulator.network.paths import Spread

Name = TypeVar("Name", bound=Hashable)

_SMALL = 1 << 20  # up to this size, latency counts for more than bandwidth
_SMALL_ON_A_NETWORK = 16 * _SMALL
_SURPRISE = 1.15
_NOISE = 0.05  # an error much beyond this counts by its size, not by its square
_PULL = 0.02  # towards the start, for a constant on which the measurements say little
_MOST_SWEEPS = 30
_STEPS = (4, 2, 1.4, 1.15, 1.06, 1.02, 1.007)


class Sample(NamedTuple):
    spread: Spread
    load: Load
    time: float


def misfit(pairs: Iterable[tuple[float, float]]) -> float:
    """Of predicted and measured times. It is relative, and one outlier cannot sway it."""
    return sum(math.hypot(math.log(predicted / measured), _NOISE) for predicted, measured in pairs)


def descend(
    start: Mapping[Name, float],
    loss: Callable[[Mapping[Name, float], Name], float],
    most: Mapping[Name, float] | None = None,
) -> dict[Name, float]:
    """Scales one constant at a time. `loss` may leave out what that one has no part in."""
    best = dict(start)

    def judged(name: Name, value: float) -> float:
        if value > (most or {}).get(name, math.inf):
            return math.inf
        return loss({**best, name: value}, name) + _PULL * abs(math.log(value / start[name]))

    for step in _STEPS:
        for _ in range(_MOST_SWEEPS):
            has_moved = False
            for name, value in best.items():
                tried = (value, value * step, value / step)
                best[name] = min(tried, key=lambda it, name=name: judged(name, it))  # type: ignore[misc]
                has_moved |= best[name] != value
            if not has_moved:
                break
    return best


def predict(timing: Timing, backend: str, sample: Sample) -> float:
    model = costs.on_gloo if backend == "gloo" else costs.on_nccl
    return model(timing, sample.spread, sample.load).time


def _bottlenecks(timing: Timing, sample: Sample) -> set[str]:
    """Between nodes only the tighter of the two bandwidths shows."""
    cost = costs.on_nccl(timing, sample.spread, sample.load)
    if sample.time * _SURPRISE < cost.time and cost.local:
        return {"local_bandwidth", "network_bandwidth"}
    is_the_network = cost.network > cost.local or sample.time > cost.time * _SURPRISE
    return {"network_bandwidth" if is_the_network else "local_bandwidth"}


def constants_shown_by(timing: Timing, backend: str, samples: Sequence[Sample]) -> list[str]:
    """Those of a Timing that these measurements can tell apart. The rest stay as they are."""
    within = [it.load.size for it in samples if it.spread.nodes == 1]
    across = sorted((it for it in samples if it.spread.nodes > 1), key=lambda it: it.load.size)
    names = {"launch", "local_latency"} if any(size <= _SMALL for size in within) else set()
    if any(size > _SMALL for size in within):
        names.add("local_bandwidth")
    if across and across[0].load.size <= _SMALL_ON_A_NETWORK:
        names.add("network_latency")
    for largest in {(it.spread, it.load.kind): it for it in across}.values():
        if largest.load.size > _SMALL:
            names |= {"network_bandwidth"} if backend == "gloo" else _bottlenecks(timing, largest)
    return sorted(names)


def fit(start: Timing, backend: str, samples: Sequence[Sample]) -> dict[str, float]:
    def loss(values: Mapping[str, float], _: str) -> float:
        timing = start.with_fit(values)
        return misfit((predict(timing, backend, it), it.time) for it in samples)

    names = constants_shown_by(start, backend, samples)
    return descend({name: getattr(start, name) for name in names}, loss)

"""The machine that best explains some measurements, as the keys of a cluster."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from dryrank.fitting.measurements import Measurement
from emulator.backends.registry import backend_named
from emulator.errors import InputError
from emulator.network import fitting, hardware, paths
from emulator.network.fitting import Sample
from emulator.network.hardware import Timing
from emulator.scenario import cluster
from emulator.scenario.cluster import Keys
from emulator.scenario.document import one_line

_STAND_INS = ("h100", "a100", "a100-pcie")  # with NVLS, with NVLink, and with neither
_FEWEST_TO_HOLD_OUT = 6


class Fitted(NamedTuple):
    keys: Keys
    errors: list[float]  # one for each operation and size
    held_out: list[float]  # of each, under a fit to every other size
    is_a_stand_in: bool  # the GPU

    def text(self) -> str:
        """As YAML."""
        plain = [f"{key}: {one_line(it)}" for key, it in self.keys.items() if key != "fit"]
        fit = [f"  {key}: {value}" for key, value in self.keys["fit"].items()]
        return "\n".join([*plain, "fit:", *fit, ""])


def fit_machine(measurements: Sequence[Measurement], known: Keys) -> Fitted:
    measurements = [it for it in measurements if len(it.ranks) > 1]
    backends, gpus = {it.backend for it in measurements}, {it.gpu for it in measurements} - {None}
    if not measurements:
        raise InputError("these are times of one rank alone, which say nothing of any link")
    if len(backends) > 1:
        raise InputError("these are times of both Gloo and NCCL; fit one at a time")
    if len({hardware.kind_of_gpu(it or "") or it for it in gpus}) > 1:
        raise InputError(f"these are times of several GPUs: {', '.join(sorted(map(str, gpus)))}")
    (backend,) = backends
    keys: Keys = {"version": cluster.FORMAT}
    keys |= {key: value for key, value in known.items() if key not in ("nodes", "fit")}
    if backend_named(backend).traits.uses_sockets:
        return _fit(measurements, keys, backend)
    most = max(it.world // it.nodes for it in measurements)
    keys["gpus_per_node"] = max(most, cluster.shape(keys, 1)[1])
    kind = hardware.kind_of_gpu(str(keys.get("gpu") or min(gpus, default="")))  # type: ignore[type-var]
    tried = [
        _fit(measurements, keys | {"gpu": it}, backend) for it in ([kind] if kind else _STAND_INS)
    ]
    return min(tried, key=lambda it: sum(it.errors))._replace(is_a_stand_in=kind is None)


def _samples(measurements: Sequence[Measurement], keys: Keys) -> list[Sample]:
    """The median of those that are alike, in order of size."""
    times: defaultdict[Measurement, list[float]] = defaultdict(list)
    for measurement in measurements:
        times[measurement._replace(time=0)].append(measurement.time)
    spreads = {
        (world, nodes, ranks): paths.spread_of(cluster.build(keys, world, nodes), ranks)
        for world, nodes, ranks in {(it.world, it.nodes, it.ranks) for it in times}
    }
    alike: defaultdict[tuple[Any, Any], list[float]] = defaultdict(list)
    for it, own in times.items():
        alike[spreads[it.world, it.nodes, it.ranks], it.load] += own
    return sorted(Sample(*key, statistics.median(own)) for key, own in alike.items())


def _fit(measurements: Sequence[Measurement], keys: Keys, backend: str) -> Fitted:
    samples = _samples(measurements, keys)
    uses_sockets = backend_named(backend).traits.uses_sockets
    start = hardware.SOCKET_TIMING if uses_sockets else cluster.build(keys, 1, 1).timing
    constants = fitting.fit(start, samples)
    halves = [samples[0::2], samples[1::2]] * (len(samples) >= _FEWEST_TO_HOLD_OUT)
    held_out = [
        error
        for seen, unseen in zip(halves, reversed(halves), strict=True)
        for error in _errors(start, fitting.fit(start, seen), unseen)
    ]
    written = {name: _written(name, value) for name, value in constants.items()}
    errors = _errors(start, constants, samples)
    return Fitted(keys | {"fit": {"backend": backend, **written}}, errors, held_out, False)


def _errors(start: Timing, constants: dict[str, float], samples: Sequence[Sample]) -> list[float]:
    timing = start.with_fit(constants)
    return [abs(fitting.predict(timing, it) / it.time - 1) for it in samples]


def _written(name: str, value: float) -> str:
    return f"{value:.4g}GB/s" if name.endswith("bandwidth") else f"{max(value, 1) / 1000:.4g}us"

"""Fitting the cost model's constants to measured times, as the keys of a cluster file."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from emulator.backends.registry import backend_named
from emulator.errors import InputError
from emulator.model.backend_traits import BackendTraits
from emulator.network import fitting, hardware, paths
from emulator.network.fitting import Sample
from emulator.network.hardware import Timing
from emulator.network.patterns import Load
from emulator.scenario import cluster
from emulator.scenario.cluster import ClusterKeys
from emulator.scenario.document import one_line

# These are tried for an unknown GPU: one with NVLS, one with NVLink, and one with neither.
_CANDIDATE_GPUS = ("h100", "a100", "a100-pcie")
_MIN_SAMPLES_TO_HOLD_OUT = 6


class MeasuredTime(NamedTuple):
    """One operation, as timed by nccl-tests or in a run on hardware."""

    backend: str  # the name of its cost model
    nodes: int  # of the run
    world: int
    ranks: tuple[int, ...]  # that took part
    load: Load
    time: float  # in nanoseconds
    gpu: str | None = None


class FittedCluster(NamedTuple):
    keys: ClusterKeys
    errors: list[float]  # relative, one for each operation and size
    held_out: list[float]  # the errors in two-fold cross-validation
    unpinned: dict[str, str | None]  # as in `fitting.Fit`
    gpu_is_guessed: bool = False

    def text(self) -> str:
        """Returns the cluster file, as YAML."""
        others = [f"{key}: {one_line(value)}" for key, value in self.keys.items() if key != "fit"]
        fit = [f"  {key}: {value}" for key, value in self.keys["fit"].items()]
        return "\n".join([*others, "fit:", *fit, ""])


def fit_machine(times: Sequence[MeasuredTime], known: ClusterKeys) -> FittedCluster:
    times = [time for time in times if len(time.ranks) > 1]
    backends = {time.backend for time in times}
    gpus = sorted({time.gpu for time in times if time.gpu is not None})
    if not times:
        raise InputError("these are times of one rank alone, which say nothing of any link")
    if len(backends) > 1:
        raise InputError("these are times of both Gloo and NCCL; fit one at a time")
    if len({hardware.kind_of_gpu(gpu) or gpu for gpu in gpus}) > 1:
        raise InputError(f"these are times of several GPUs: {', '.join(gpus)}")
    backend = backend_named(backends.pop()).traits
    keys: ClusterKeys = {"version": cluster.FORMAT}
    keys |= {key: value for key, value in known.items() if key not in ("nodes", "fit")}
    if backend.uses_sockets:
        return _fit(times, keys, backend)
    most_per_node = max(time.world // time.nodes for time in times)
    keys["gpus_per_node"] = max(most_per_node, cluster.shape(keys, 1)[1])
    if kind := hardware.kind_of_gpu(str(keys.get("gpu") or min(gpus, default=""))):
        return _fit(times, keys | {"gpu": kind}, backend)
    fits = [_fit(times, keys | {"gpu": gpu}, backend) for gpu in _CANDIDATE_GPUS]
    return min(fits, key=lambda fit: sum(fit.errors))._replace(gpu_is_guessed=True)


def _samples(times: Sequence[MeasuredTime], keys: ClusterKeys) -> list[Sample]:
    """Returns the median time for each load and spread over the cluster, in order of size."""
    spreads = {
        (world, nodes, ranks): paths.placement_of(cluster.build(keys, world, nodes), ranks)
        for world, nodes, ranks in {(time.world, time.nodes, time.ranks) for time in times}
    }
    groups: defaultdict[tuple[Any, Any], list[float]] = defaultdict(list)
    for time in times:
        groups[spreads[time.world, time.nodes, time.ranks], time.load].append(time.time)
    return sorted(Sample(*key, statistics.median(group)) for key, group in groups.items())


def _fit(times: Sequence[MeasuredTime], keys: ClusterKeys, backend: BackendTraits) -> FittedCluster:
    samples = _samples(times, keys)
    start = hardware.SOCKET_TIMING if backend.uses_sockets else cluster.build(keys, 1, 1).timing
    constants, unpinned = fitting.fit(start, samples)
    held_out = []
    if len(samples) >= _MIN_SAMPLES_TO_HOLD_OUT:
        even, odd = samples[0::2], samples[1::2]
        for seen, unseen in ((even, odd), (odd, even)):
            held_out += _errors(start, fitting.fit(start, seen).constants, unseen)
    fit = {"backend": backend.name} | {k: _with_unit(k, value) for k, value in constants.items()}
    errors = _errors(start, constants, samples)
    return FittedCluster(keys | {"fit": fit}, errors, held_out, unpinned)


def _errors(start: Timing, constants: dict[str, float], samples: Sequence[Sample]) -> list[float]:
    timing = start.with_fit(constants)
    return [abs(fitting.predict(timing, sample) / sample.time - 1) for sample in samples]


def _with_unit(name: str, value: float) -> str:
    return f"{value:.4g}GB/s" if name.endswith("bandwidth") else f"{max(value, 1) / 1000:.4g}us"

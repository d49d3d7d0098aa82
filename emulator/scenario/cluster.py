"""The cluster as it is written: in a scenario, in a file of its own, or after `--cluster`."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar

from emulator.backends.registry import BACKENDS, backend_named
from emulator.errors import InputError
from emulator.network import hardware
from emulator.network.cluster import Cluster, default_cluster
from emulator.scenario import base, document, limits, values
from emulator.scenario.base import BadValue, ScenarioModel, Scope, fold_case, shown
from emulator.scenario.document import DocumentError
from emulator.scenario.values import ParsedBy, PositiveDuration, PositiveInt, Rate, Text

FORMAT = 1
ClusterKeys = dict[str, Any]  # validated, with a machine's name expanded into its keys

_FABRIC_SYNONYMS = {"ib": "infiniband", "ethernet": "tcp"}
_BACKEND_NAMES = [backend.traits.name for backend in BACKENDS]
_MOST_SPINES = 1024
_MOST_NICS_FOR_A_GPU = 16  # more would add nothing, because the GPU's PCIe link is full
# Overriding one of these keys discards the fitted constants with these prefixes.
_INVALIDATED_BY = {"gpu": ("launch", "local_"), "nic": ("network_",), "fabric": ("network_",)}


def _ratio(value: object, _: Scope) -> float:
    ratio = values.number(value.strip().removesuffix(":1") if isinstance(value, str) else value)
    if ratio is None or not 1 <= ratio <= 1000:
        raise BadValue(
            f"expected a number from 1 to 1000, or a ratio such as 2:1, not {shown(value)}"
        )
    return ratio


def _bandwidth(value: object, _: Scope) -> float:
    if not 1 <= (rate := values.rate(value)) < math.inf:
        raise BadValue(f"expected a rate above 0, not {shown(value)}")
    return rate / 8e9


Bandwidth = Annotated[float, ParsedBy(_bandwidth, {"type": "string"})]


class Fit(ScenarioModel):
    """Constants of the cost model, as `dryrank fit` writes them."""

    backend: Annotated[str, values.one_of("backend", _BACKEND_NAMES)] = ""
    launch: PositiveDuration | None = None
    local_latency: PositiveDuration | None = None
    local_bandwidth: Bandwidth | None = None
    network_latency: PositiveDuration | None = None
    network_bandwidth: Bandwidth | None = None
    """Of one NIC."""


class WrittenCluster(ScenarioModel):
    short_form: ClassVar[str] = "machine"

    version: Annotated[int, values.versions(FORMAT)] = FORMAT
    machine: Text | None = None
    """A preset such as dgx-h100, or a file of these keys. Keys beside it take precedence."""
    gpu: Text | None = None
    """Its kind, such as a100, h100 or h100-pcie."""
    gpu_memory_bandwidth: Bandwidth | None = None
    """For a variant whose memory is slower or faster than its kind's, as in 2400GB/s."""
    nodes: Annotated[int, values.integers(1, limits.WORLD)] | None = 1
    gpus_per_node: Annotated[int, values.integers(1, limits.WORLD)] | None = None
    nics_per_node: PositiveInt | None = None
    nic: Rate | None = None
    fabric: Annotated[str, values.one_of("fabric", hardware.FABRICS, **_FABRIC_SYNONYMS)] = (
        hardware.DEFAULT_FABRIC
    )
    nodes_per_leaf: Annotated[int, values.integers(1, limits.WORLD)] = Cluster.nodes_per_leaf
    rails: bool = Cluster.rails
    """Whether each of a node's NICs goes to another leaf."""
    spines: Annotated[int, values.integers(1, _MOST_SPINES)] = Cluster.spines
    oversubscription: Annotated[float, ParsedBy(_ratio, {"type": ["number", "string"]})] = 1
    """How many times as much a leaf's NICs can send as its uplinks carry."""
    fit: Fit | None = None


def _with_folded_keys(data: Mapping[str, Any]) -> ClusterKeys:
    return {
        fold_case(key): _with_folded_keys(value)
        if isinstance(value, dict)
        else document.plain(value)
        for key, value in data.items()
        if value is not None or fold_case(key) == "nodes"
    }


def merged(keys: ClusterKeys, overrides: ClusterKeys) -> ClusterKeys:
    if "fit" in keys:
        stale = tuple(prefix for key in overrides for prefix in _INVALIDATED_BY.get(key, ()))
        fit = {name: value for name, value in keys["fit"].items() if not name.startswith(stale)}
        keys = keys | {"fit": fit}
    if overrides.get("nodes", 1) is None:  # naming a machine does not change a given shape
        shape = {key: keys[key] for key in ("nodes", "gpus_per_node") if key in keys}
        overrides = overrides | shape
    return keys | overrides


def expanded(data: object, folder: Path) -> ClusterKeys:
    """Returns the keys of a valid `WrittenCluster`, with its machine expanded."""
    keys = _with_folded_keys(data if isinstance(data, dict) else {"machine": data})
    if "machine" not in keys:
        return keys
    name = str(keys.pop("machine"))
    return merged({"nodes": None} | _machine(name, folder), keys)


def _machine(name: str, folder: Path) -> ClusterKeys:
    presets = {fold_case(preset): keys for preset, keys in hardware.MACHINES.items()}
    if preset := presets.get(fold_case("_".join(name.split()))):
        return dict(preset)
    if kind := {fold_case(kind): kind for kind in hardware.GPUS}.get(fold_case(name)):
        return {"gpu": kind, "gpus_per_node": 8}
    if "." not in name and "/" not in name:
        raise BadValue(base.unknown("machine", name, hardware.MACHINES))
    file = folder / name
    try:
        data = document.parse(document.read_text(file))
        if not isinstance(data, dict):
            raise DocumentError(1, "expected a cluster, with keys such as `gpu` and `nic`")
        if base.check(WrittenCluster, data, Scope()).machine is not None:
            raise base.error_at(data, "a machine's file cannot name another machine", "machine")
    except OSError as error:
        raise BadValue(f"{file}: {(error.strerror or 'cannot be read').lower()}") from None
    except DocumentError as error:
        raise InputError(f"{file}:{error.line}: {error}") from None
    return _with_folded_keys(data)


def read_cluster(written: object, origin: str) -> ClusterKeys:
    """Parses a machine's name or file, YAML text, or Python data."""
    try:
        is_yaml = isinstance(written, str) and ("{" in written or ": " in written)
        data = document.parse(str(written)) if is_yaml else document.from_python(written)
        base.check(WrittenCluster, data, Scope())
        return expanded(data, Path())
    except (DocumentError, BadValue) as error:
        raise InputError(f"{origin} {shown(written)}: {error}") from None


def shape(keys: ClusterKeys, world: int) -> tuple[int, int]:
    """Returns the number of nodes, and the GPUs in each or 0 if that is not given.

    A machine that is named without a count of nodes gets as many as the world needs.
    """
    if not keys:
        return 1, 0
    spec = base.check(WrittenCluster, keys, Scope())
    return spec.nodes or -(-world // (spec.gpus_per_node or world)), spec.gpus_per_node or 0


def build(keys: ClusterKeys, world: int, nodes: int) -> Cluster:
    spec, guesses = base.check(WrittenCluster, keys, Scope()), []
    kind = hardware.kind_of_gpu(spec.gpu or hardware.DEFAULT_GPU)
    if kind is None:
        kind = hardware.DEFAULT_GPU
        guesses.append(
            f"There are no constants for the GPU {shown(spec.gpu)}; it is timed as {kind}."
        )
    gpu, device = hardware.GPUS[kind], hardware.gpu_named(spec.gpu or kind)
    bandwidth = spec.gpu_memory_bandwidth or device.memory_bandwidth
    nic = gpu.nic if spec.nic is None else spec.nic / 8e9
    if not 1e-9 < nic < 1e9:
        nic = gpu.nic
        guesses.append(f"No NIC has the rate {shown(keys['nic'])}; it is timed as {nic * 8:g}Gbps.")
    gpus = max(spec.gpus_per_node or 1, world // nodes)
    cluster = dataclasses.replace(
        default_cluster(world, nodes),
        gpus_per_node=gpus,
        nics_per_node=min(spec.nics_per_node or gpus, _MOST_NICS_FOR_A_GPU * gpus),
        nic=nic,
        timing=hardware.timing_of(gpu, hardware.FABRICS[spec.fabric], nic),
        gpu=dataclasses.replace(device, memory_bandwidth=bandwidth),
        nodes_per_leaf=spec.nodes_per_leaf,
        rails=spec.rails,
        spines=spec.spines,
        oversubscription=spec.oversubscription,
        assumptions=tuple(guesses),
        written=keys,
    )
    return cluster if spec.fit is None else _fitted(cluster, spec.fit)


def _fitted(cluster: Cluster, fit: Fit) -> Cluster:
    constants = {name: value for name, value in fit if name != "backend" and value is not None}
    if fit.backend and backend_named(fit.backend).traits.uses_sockets:
        timing = hardware.SOCKET_TIMING.with_fit(constants)
        return dataclasses.replace(cluster, socket_timing=timing)
    guesses = () if "local_bandwidth" in constants else cluster.assumptions
    timing = cluster.timing.with_fit(constants)
    return dataclasses.replace(cluster, timing=timing, assumptions=guesses)

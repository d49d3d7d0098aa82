"""The constants of each kind of GPU and fabric, and common machines.

benchmarks/cost_model.py fits those that are marked as measured, and prints them.
"""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

GBPS = 1 / 8


@dataclass(frozen=True)
class Timing:
    """All that the cost model knows of the hardware. Bandwidths are what a backend gets."""

    launch: float
    local_latency: float  # of a hop between two ranks of a node
    local_bandwidth: float  # of one GPU, in one direction
    network_latency: float
    network_bandwidth: float  # of one NIC
    has_nvlink: bool = True
    has_nvls: bool = False  # the NVSwitch can reduce
    feed: float = math.inf  # the most that a GPU's PCIe link gives its NICs

    def with_fit(self, constants: Mapping[str, Any]) -> Timing:
        """A bandwidth that was measured has been through the PCIe link already."""
        feed = math.inf if "network_bandwidth" in constants else self.feed
        return replace(self, feed=feed, **constants)


@dataclass(frozen=True)
class Gpu:
    launch: float
    bandwidth: float
    pcie: float
    nic: float  # the line rate of the NICs that it usually comes with
    has_nvlink: bool = True
    has_nvls: bool = False

    def on_pcie(self) -> Gpu:
        rate = 0.8 * self.pcie  # peers go through switches, and often through the CPU
        return replace(self, bandwidth=rate, pcie=rate, has_nvlink=False, has_nvls=False)


@dataclass(frozen=True)
class Fabric:
    latency: float
    efficiency: float  # of the line rate


_A100 = Gpu(launch=14_900, bandwidth=229, pcie=26, nic=200 * GBPS)  # measured
_H100 = Gpu(launch=6_800, bandwidth=366, pcie=52, nic=400 * GBPS, has_nvls=True)  # measured
GPUS = {
    "a100": _A100,
    "h100": _H100,
    "h200": _H100,
    "a100-pcie": _A100.on_pcie(),
    "h100-pcie": _H100.on_pcie(),
    "l40s": _A100.on_pcie(),
    "v100": replace(_A100, bandwidth=130, pcie=13, nic=100 * GBPS),
    "b200": replace(_H100, bandwidth=2 * _H100.bandwidth, pcie=2 * _H100.pcie),
}
DEFAULT_GPU = "h100"

FABRICS = {
    "infiniband": Fabric(latency=2_400, efficiency=0.95),  # measured
    "efa": Fabric(latency=72_000, efficiency=0.89),  # measured
    "efa2": Fabric(latency=27_000, efficiency=0.95),  # measured
    "tcpx": Fabric(latency=864_000, efficiency=0.995),  # measured
    "tcpxo": Fabric(latency=60_000, efficiency=0.95),  # measured
    "roce": Fabric(latency=4_000, efficiency=0.92),
    "tcp": Fabric(latency=50_000, efficiency=0.5),
}
DEFAULT_FABRIC = "infiniband"


def _machine(gpu: str, nics: int, gbps: int, fabric: str = DEFAULT_FABRIC) -> dict[str, object]:
    nic = f"{gbps}Gbps"
    return {"gpu": gpu, "gpus_per_node": 8, "nics_per_node": nics, "nic": nic, "fabric": fabric}


# As a scenario would write them.
MACHINES = {
    "dgx-a100": _machine("a100", 8, 200),
    "dgx-h100": _machine("h100", 8, 400),
    "pcie-a100": _machine("a100-pcie", 2, 200),
    "pcie-h100": _machine("h100-pcie", 2, 400),
    "aws-p4d": _machine("a100", 4, 100, "efa"),
    "aws-p5": _machine("h100", 32, 100, "efa2"),
    "azure-nd-a100": _machine("a100", 8, 200),
    "azure-nd-h100": _machine("h100", 8, 400),
    "gcp-a3-high": _machine("h100", 4, 200, "tcpx"),
    "gcp-a3-mega": _machine("h100", 8, 200, "tcpxo"),
}


def kind_of_gpu(name: str) -> str | None:
    """Also from a product's name, such as NVIDIA A100-SXM4-80GB."""
    words = re.findall(r"[a-z0-9]+", name.lower())
    kind = next((word for word in words if word in GPUS), None)
    if kind is None or "pcie" not in words or not GPUS[kind].has_nvlink:
        return kind
    return f"{kind}-pcie" if f"{kind}-pcie" in GPUS else None


def timing_of(gpu: Gpu, fabric: Fabric, nic: float) -> Timing:
    return Timing(
        gpu.launch,
        600 if gpu.has_nvlink else 1_000,  # NCCL's own figures
        gpu.bandwidth,
        fabric.latency,
        nic * fabric.efficiency,
        gpu.has_nvlink,
        gpu.has_nvls,
        gpu.pcie,
    )


# Where a fit of Gloo starts, and what is left of that where nothing was measured.
GLOO = Timing(50_000, 50_000, 1, 100_000, 1, has_nvlink=False)

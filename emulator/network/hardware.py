"""The constants of each kind of GPU and fabric, and common machines.

benchmarks/cost_model.py fits and prints the constants that are marked as measured.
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
    """All that the cost model knows about the hardware. Bandwidths are achieved, not nominal."""

    launch: float
    local_latency: float  # of a hop between two ranks of a node
    local_bandwidth: float  # of one GPU, in one direction
    network_latency: float
    network_bandwidth: float  # of one NIC
    has_nvlink: bool = True
    has_nvls: bool = False  # the NVSwitch can reduce
    pcie: float = math.inf  # the bandwidth from a GPU to its NICs
    uses_sockets: bool = False  # which selects the algorithms that are costed

    def with_fit(self, constants: Mapping[str, Any]) -> Timing:
        """Returns a copy with fitted constants. A measured bandwidth includes the PCIe limit."""
        pcie = math.inf if "network_bandwidth" in constants else self.pcie
        return replace(self, pcie=pcie, **constants)


@dataclass(frozen=True)
class GpuModel:
    launch: float
    bandwidth: float
    pcie: float
    nic: float  # the line rate of the NICs that it usually comes with
    has_nvlink: bool = True
    has_nvls: bool = False

    def on_pcie(self) -> GpuModel:
        rate = 0.8 * self.pcie  # traffic between GPUs crosses switches, and often the CPU
        return replace(self, bandwidth=rate, pcie=rate, has_nvlink=False, has_nvls=False)


@dataclass(frozen=True)
class Fabric:
    latency: float
    efficiency: float  # the fraction of the line rate that is achieved


_A100 = GpuModel(launch=14_900, bandwidth=229, pcie=26, nic=200 * GBPS)  # measured
_H100 = GpuModel(launch=6_800, bandwidth=366, pcie=52, nic=400 * GBPS, has_nvls=True)  # measured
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


# The presets, with the keys of a scenario's `cluster`.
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
    """Returns the key in `GPUS` for a kind or a product name, such as NVIDIA A100-SXM4-80GB."""
    words = re.findall(r"[a-z0-9]+", name.lower())
    kind = next((word for word in words if word in GPUS), None)
    if kind is None or "pcie" not in words or not GPUS[kind].has_nvlink:
        return kind
    return f"{kind}-pcie" if f"{kind}-pcie" in GPUS else None


def timing_of(gpu: GpuModel, fabric: Fabric, nic: float) -> Timing:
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


# A fit of a backend on sockets starts from these, and keeps those that were not measured.
SOCKET_TIMING = Timing(50_000, 50_000, 1, 100_000, 1, has_nvlink=False, uses_sockets=True)

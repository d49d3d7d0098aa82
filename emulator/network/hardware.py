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
_GIB, _MIB = 2**30, 2**20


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
class Gpu:
    """A GPU's published figures. They are nominal, and those for tensor cores are dense."""

    name: str
    capability: tuple[int, int]
    memory: int
    multiprocessors: int
    clock: float  # in cycles per nanosecond
    memory_bandwidth: float
    host_bandwidth: float  # of its PCIe link, in one direction
    peer_bandwidth: float  # of its NVLinks or else of that link, in one direction
    l2_cache: int
    memory_bus_width: int  # in bits
    # Peak TFLOP/s. A GPU with no units for a type has the rate of the next wider one.
    fp64: float
    fp32: float
    tf32: float
    bf16: float
    fp16: float
    fp8: float  # and int8
    threads_per_multiprocessor: int = 2048
    # The fractions of the tensor cores' peak that kernels sustain over a whole training step.
    matmul_efficiency: float = 0.55  # newer GPUs reach their power limit well below the peak
    attention_efficiency: float = 0.27  # of FlashAttention-2, which was written for Ampere


# fmt: off
_V100_SXM = Gpu(
    "Tesla V100-SXM2-32GB", (7, 0), 32 * _GIB, multiprocessors=80, clock=1.53,
    memory_bandwidth=900, host_bandwidth=16, peer_bandwidth=150, l2_cache=6 * _MIB,
    memory_bus_width=4096,
    fp64=7.8, fp32=15.7, tf32=15.7, bf16=15.7, fp16=125, fp8=125, matmul_efficiency=0.7,
)
_A100_SXM = Gpu(
    "NVIDIA A100-SXM4-80GB", (8, 0), 80 * _GIB, multiprocessors=108, clock=1.41,
    memory_bandwidth=2039, host_bandwidth=32, peer_bandwidth=300, l2_cache=40 * _MIB,
    memory_bus_width=5120,
    fp64=19.5, fp32=19.5, tf32=156, bf16=312, fp16=312, fp8=624,
    matmul_efficiency=0.72, attention_efficiency=0.5,
)
_L40S = Gpu(
    "NVIDIA L40S", (8, 9), 48 * _GIB, multiprocessors=142, clock=2.52,
    memory_bandwidth=864, host_bandwidth=32, peer_bandwidth=32, l2_cache=96 * _MIB,
    memory_bus_width=384,
    fp64=1.4, fp32=91.6, tf32=183, bf16=362, fp16=362, fp8=733, threads_per_multiprocessor=1536,
)
_H100_SXM = Gpu(
    "NVIDIA H100 80GB HBM3", (9, 0), 80 * _GIB, multiprocessors=132, clock=1.98,
    memory_bandwidth=3350, host_bandwidth=64, peer_bandwidth=450, l2_cache=50 * _MIB,
    memory_bus_width=5120,
    fp64=67, fp32=67, tf32=495, bf16=989, fp16=989, fp8=1979,
)
_H100_PCIE = Gpu(
    "NVIDIA H100 PCIe", (9, 0), 80 * _GIB, multiprocessors=114, clock=1.755,
    memory_bandwidth=2000, host_bandwidth=64, peer_bandwidth=64, l2_cache=50 * _MIB,
    memory_bus_width=5120,
    fp64=51, fp32=51, tf32=378, bf16=756, fp16=756, fp8=1513,
)
_B200 = Gpu(
    "NVIDIA B200", (10, 0), 180 * _GIB, multiprocessors=148, clock=1.965,
    memory_bandwidth=7700, host_bandwidth=64, peer_bandwidth=900, l2_cache=126 * _MIB,
    memory_bus_width=8192,
    fp64=37, fp32=75, tf32=1125, bf16=2250, fp16=2250, fp8=4500,
)
# fmt: on
_A100_PCIE = replace(
    _A100_SXM, name="NVIDIA A100 80GB PCIe", memory_bandwidth=1935, peer_bandwidth=32
)
_H200 = replace(
    _H100_SXM, name="NVIDIA H200", memory=141 * _GIB, memory_bandwidth=4800, memory_bus_width=6144
)


@dataclass(frozen=True)
class GpuModel:
    """A GPU, and what NCCL achieves between GPUs of its kind."""

    gpu: Gpu
    launch: float
    bandwidth: float
    pcie: float
    nic: float  # the line rate of the NICs that it usually comes with
    has_nvlink: bool = True
    has_nvls: bool = False

    def on_pcie(self, gpu: Gpu) -> GpuModel:
        rate = 0.8 * self.pcie  # traffic between GPUs crosses switches, and often the CPU
        return replace(self, gpu=gpu, bandwidth=rate, pcie=rate, has_nvlink=False, has_nvls=False)


@dataclass(frozen=True)
class Fabric:
    latency: float
    efficiency: float  # the fraction of the line rate that is achieved


_A100 = GpuModel(_A100_SXM, launch=14_900, bandwidth=229, pcie=26, nic=200 * GBPS)  # measured
_H100 = GpuModel(  # measured
    _H100_SXM, launch=6_800, bandwidth=366, pcie=52, nic=400 * GBPS, has_nvls=True
)
GPUS = {
    "a100": _A100,
    "h100": _H100,
    "h200": replace(_H100, gpu=_H200),
    "a100-pcie": _A100.on_pcie(_A100_PCIE),
    "h100-pcie": _H100.on_pcie(_H100_PCIE),
    "l40s": _A100.on_pcie(_L40S),
    "v100": replace(_A100, gpu=_V100_SXM, bandwidth=130, pcie=13, nic=100 * GBPS),
    "b200": replace(_H100, gpu=_B200, bandwidth=2 * _H100.bandwidth, pcie=2 * _H100.pcie),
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
    "aws-p4d": _machine("a100-40gb", 4, 100, "efa"),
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


def gpu_named(name: str) -> Gpu:
    """Returns the default for an unknown name. A size in it, as in a100-40gb, sets the memory."""
    gpu = GPUS[kind_of_gpu(name) or DEFAULT_GPU].gpu
    if size := re.search(r"(?<![a-z0-9.])([1-9][0-9]{0,3}) ?gi?b", name.lower()):
        name = re.sub(r"\d+GB", f"{size[1]}GB", gpu.name)
        return replace(gpu, name=name, memory=int(size[1]) * _GIB)
    return gpu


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

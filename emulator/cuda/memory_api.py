"""What `torch.cuda` and `torch.accelerator` say of a virtual GPU's properties and memory."""

from __future__ import annotations

import uuid
from typing import Any, NamedTuple

from emulator.cuda.allocations import DeviceMemory
from emulator.cuda.devices import Gpus
from emulator.cuda.stand_ins import Override


class DeviceProperties(NamedTuple):
    uuid: uuid.UUID
    pci_bus_id: int
    name: str
    major: int
    minor: int
    total_memory: int
    multi_processor_count: int
    max_threads_per_multi_processor: int
    L2_cache_size: int
    clock_rate: int  # in kHz
    warp_size: int = 32
    is_integrated: int = 0
    is_multi_gpu_board: int = 0
    pci_device_id: int = 0
    pci_domain_id: int = 0
    gcnArchName: str = ""


def _properties(gpus: Gpus, device: Any = None) -> DeviceProperties:
    if isinstance(device, int) and not 0 <= device < gpus.count:
        raise AssertionError("Invalid device id")
    job, number = gpus.rank.job, gpus.physical(gpus.index(device))
    node, gpu = job.node_of(gpus.rank.index), job.gpu
    return DeviceProperties(
        uuid.UUID(int=node << 32 | number),
        number,
        gpu.name,
        *gpu.capability,
        total_memory=gpu.memory,
        multi_processor_count=gpu.multiprocessors,
        max_threads_per_multi_processor=gpu.threads_per_multiprocessor,
        L2_cache_size=gpu.l2_cache,
        clock_rate=round(gpu.clock * 1e6),
    )


def _memory(gpus: Gpus, device: Any = None) -> DeviceMemory:
    return gpus.memory(gpus.index(device))


def _statistics(gpus: Gpus, device: Any = None) -> dict[str, Any]:
    return _memory(gpus, device).statistics()


def _free_and_total(gpus: Gpus, device: Any = None) -> tuple[int, int]:
    memory = _memory(gpus, device)
    return memory.capacity - memory.used, memory.capacity


def _fraction(gpus: Gpus, device: Any = None) -> float:
    return _memory(gpus, device).fraction


def _set_fraction(gpus: Gpus, fraction: float, device: Any = None) -> None:
    if not isinstance(fraction, float):
        raise TypeError("Invalid type for fraction argument, must be `float`")
    if not 0 <= fraction <= 1:
        raise ValueError(f"Invalid fraction value: {fraction}. Allowed range: 0~1")
    _memory(gpus, device).set_fraction(fraction)


def _reset_peak(gpus: Gpus, device: Any) -> None:
    _memory(gpus, device).reset_peak()


def _reset_totals(gpus: Gpus, device: Any) -> None:
    _memory(gpus, device).reset_totals()


# The keys are as in the tables of api.py.
FUNCTIONS: dict[str, Override] = {
    "cuda.get_device_properties": _properties,
    "cuda.memory_stats_as_nested_dict": _statistics,
    "cuda.mem_get_info": _free_and_total,
    "cuda.device_memory_used": lambda gpus, device=None: _memory(gpus, device).used,
    "cuda.host_memory_stats_as_nested_dict": lambda gpus: {},
    "cuda.memory_snapshot": lambda gpus, *args, **kwargs: [],
    "cuda.get_allocator_backend": lambda gpus: "native",
    "cuda.get_per_process_memory_fraction": _fraction,
    "cuda.set_per_process_memory_fraction": _set_fraction,
    "cuda.memory._record_memory_history": lambda gpus, *args, **kwargs: None,
    "accelerator.get_memory_info": _free_and_total,
}
BINDINGS: dict[str, Override] = {
    "_cuda_resetPeakMemoryStats": _reset_peak,
    "_cuda_resetAccumulatedMemoryStats": _reset_totals,
    "_accelerator_isAllocatorInitialized": lambda gpus: True,
    "_accelerator_getDeviceStats": _statistics,
    "_accelerator_resetPeakStats": _reset_peak,
    "_accelerator_resetAccumulatedStats": _reset_totals,
}

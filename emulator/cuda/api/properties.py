"""What `torch.cuda.get_device_properties` says of a virtual GPU."""

from __future__ import annotations

import uuid
from dataclasses import dataclass
from typing import Any

from emulator.cuda.devices import Gpus

_KIB, _MIB = 2**10, 2**20
# Of a multiprocessor, by compute capability: all of it, and the most that one block may ask for.
_SHARED_MEMORY_KIB = {
    (7, 0): (96, 96),
    (8, 0): (164, 163),
    (8, 9): (100, 99),
    (9, 0): (228, 227),
    (10, 0): (228, 227),
}


@dataclass(frozen=True, repr=False)
class DeviceProperties:
    name: str
    major: int
    minor: int
    uuid: uuid.UUID
    pci_bus_id: int
    total_memory: int
    multi_processor_count: int
    max_threads_per_multi_processor: int
    L2_cache_size: int
    clock_rate: int  # in kHz, as the next is
    memory_clock_rate: int
    memory_bus_width: int
    shared_memory_per_multiprocessor: int
    shared_memory_per_block_optin: int
    shared_memory_per_block: int = 48 * _KIB
    regs_per_multiprocessor: int = 64 * _KIB
    max_threads_per_block: int = 1024
    warp_size: int = 32
    is_integrated: int = 0
    is_multi_gpu_board: int = 0
    pci_device_id: int = 0
    pci_domain_id: int = 0
    xcc_count: None = None  # only AMD's GPUs have these

    @property
    def gcnArchName(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return (
            f"_CudaDeviceProperties(name='{self.name}', major={self.major}, minor={self.minor}, "
            f"total_memory={self.total_memory // _MIB}MB, "
            f"multi_processor_count={self.multi_processor_count}, uuid={self.uuid}, "
            f"pci_bus_id={self.pci_bus_id}, pci_device_id={self.pci_device_id}, "
            f"pci_domain_id={self.pci_domain_id}, L2_cache_size={self.L2_cache_size // _MIB}MB)"
        )


def uuid_of(gpus: Gpus, number: int) -> uuid.UUID:
    """Takes the GPU's number on the rank's node."""
    return uuid.UUID(int=gpus.rank.job.node_of(gpus.rank.index) << 32 | number)


def properties_of(gpus: Gpus, device: Any = None) -> DeviceProperties:
    if isinstance(device, int) and not 0 <= device < gpus.count:
        raise AssertionError("Invalid device id")
    gpu, number = gpus.rank.job.gpu, gpus.physical(gpus.index(device))
    shared, shared_for_a_block = _SHARED_MEMORY_KIB[gpu.capability]
    bytes_in_a_cycle = 2 * gpu.memory_bus_width / 8  # memory moves data on both edges of its clock
    return DeviceProperties(
        gpu.name,
        *gpu.capability,
        uuid=uuid_of(gpus, number),
        pci_bus_id=number,
        total_memory=gpu.memory,
        multi_processor_count=gpu.multiprocessors,
        max_threads_per_multi_processor=gpu.threads_per_multiprocessor,
        L2_cache_size=gpu.l2_cache,
        clock_rate=round(gpu.clock * 1e6),
        memory_clock_rate=round(gpu.memory_bandwidth / bytes_in_a_cycle * 1e6),
        memory_bus_width=gpu.memory_bus_width,
        shared_memory_per_multiprocessor=shared * _KIB,
        shared_memory_per_block_optin=shared_for_a_block * _KIB,
    )

"""What `torch.cuda` and `torch.accelerator` say of a virtual GPU's memory, and of pinned memory."""

from __future__ import annotations

import os
from typing import Any

from emulator.cuda.allocations import DeviceMemory
from emulator.cuda.devices import Gpus
from emulator.cuda.stand_ins import Override


def _memory(gpus: Gpus, device: Any = None) -> DeviceMemory:
    return gpus.memory(gpus.index(device))


def _statistics(gpus: Gpus, device: Any = None) -> dict[str, Any]:
    return _memory(gpus, device).statistics()


def free_and_total(gpus: Gpus, device: int) -> tuple[int, int]:
    memory = _memory(gpus, device)
    return memory.capacity - memory.used, memory.capacity


def _set_fraction(gpus: Gpus, fraction: float, device: int) -> None:
    _memory(gpus, device).set_fraction(fraction)


def _reset_peak(gpus: Gpus, device: int) -> None:
    _memory(gpus, device).reset_peak()


def _reset_totals(gpus: Gpus, device: int) -> None:
    _memory(gpus, device).reset_totals()


def _empty_cache(gpus: Gpus) -> None:
    """`cudaFree` waits for the whole GPU, and is called only if the cache holds something."""
    for index in gpus.with_cached_memory():
        gpus.synchronize(index)
        gpus.memory(index).allocator.empty_cache()


def _nothing_to_free(gpus: Gpus) -> None:
    return None


def _record_history(gpus: Gpus, enabled: object, *options: object) -> None:
    """Only a snapshot would show the history, and that is refused."""
    gpus.settings["records memory history"] = bool(enabled)


def _processes(gpus: Gpus, device: Any = None) -> str:
    index = gpus.index(device)
    megabytes = gpus.memory(index).used / 2**20
    own = f"process {os.getpid():>10d} uses {megabytes:>12.3f} MB GPU memory"
    return f"GPU:{gpus.physical(index)}\n{own}"


FUNCTIONS: dict[str, Override] = {
    "cuda.memory_stats_as_nested_dict": _statistics,
    "cuda.device_memory_used": lambda gpus, device=None: _memory(gpus, device).used,
    "cuda.list_gpu_processes": _processes,
}
BINDINGS: dict[str, Override] = {
    "_cuda_getAllocatorBackend": lambda gpus: "native",
    "_accelerator_isAllocatorInitialized": lambda gpus: True,
    "_accelerator_getMemoryInfo": free_and_total,
    "_cuda_getMemoryFraction": lambda gpus, device: _memory(gpus, device).fraction,
    "_cuda_setMemoryFraction": _set_fraction,
    **dict.fromkeys(("_cuda_memoryStats", "_accelerator_getDeviceStats"), _statistics),
    **dict.fromkeys(("_cuda_resetPeakMemoryStats", "_accelerator_resetPeakStats"), _reset_peak),
    "_cuda_resetAccumulatedMemoryStats": _reset_totals,
    "_accelerator_resetAccumulatedStats": _reset_totals,
    "_cuda_hostMemoryStats": lambda gpus: gpus.pinned.statistics(),
    "_cuda_resetPeakHostMemoryStats": lambda gpus: gpus.pinned.reset_peaks(),
    "_cuda_resetAccumulatedHostMemoryStats": lambda gpus: gpus.pinned.reset_totals(),
    **dict.fromkeys(("_cuda_emptyCache", "_accelerator_emptyCache"), _empty_cache),
    **dict.fromkeys(("_host_emptyCache", "_accelerator_emptyHostCache"), _nothing_to_free),
    **dict.fromkeys(("_cuda_clearCublasWorkspaces", "_cuda_ipc_collect"), _nothing_to_free),
    "_cuda_record_memory_history": _record_history,
    "_cuda_record_memory_history_legacy": _record_history,
    "_cuda_isHistoryEnabled": lambda gpus: gpus.settings.get("records memory history", False),
}

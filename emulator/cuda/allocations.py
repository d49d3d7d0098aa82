"""Counting the memory that tensors use on a virtual GPU."""

from __future__ import annotations

from typing import Any

CAPACITY = 80 * 2**30
_BLOCK = 512  # CUDA's caching allocator rounds up to this


class DeviceMemory:
    """The bytes that one rank has allocated on one GPU."""

    def __init__(self, index: int) -> None:
        # None once the rank has ended, which turns its tensors into CPU tensors.
        self.index: int | None = index
        self.used = self.peak = self.total_allocated = 0

    def change(self, nbytes: int) -> None:
        self.used += nbytes
        if nbytes > 0:
            self.total_allocated += nbytes
            if self.used > self.peak:
                self.peak = self.used

    def reset_peak(self) -> None:
        self.peak = self.used

    def reset_totals(self) -> None:
        self.total_allocated = self.used

    def statistics(self) -> dict[str, Any]:
        """Returns `torch.cuda.memory_stats`. There is no cache, so reserved equals allocated."""
        sizes = {
            "current": self.used,
            "peak": self.peak,
            "allocated": self.total_allocated,
            "freed": self.total_allocated - self.used,
        }
        zeros = dict.fromkeys(sizes, 0)
        counted = {"all": sizes, "large_pool": sizes, "small_pool": zeros}
        uncounted = dict.fromkeys(counted, zeros)
        return {
            **dict.fromkeys(("allocated_bytes", "reserved_bytes"), counted),
            **dict.fromkeys(("active_bytes", "requested_bytes"), counted),
            **dict.fromkeys(("allocation", "segment", "active", "inactive_split"), uncounted),
            "inactive_split_bytes": uncounted,
            **dict.fromkeys(("oversize_allocations", "oversize_segments"), zeros),
            **dict.fromkeys(("num_alloc_retries", "num_ooms", "num_sync_all_streams"), 0),
            **dict.fromkeys(("num_device_alloc", "num_device_free"), 0),
            "max_split_size": -1,
        }


class Allocation:
    """The tag that places a storage on a GPU. Its bytes count until the storage is freed."""

    __slots__ = ("_size", "memory")

    def __init__(self, memory: DeviceMemory, size: int) -> None:
        self.memory = memory
        self._size = size = size + -size % _BLOCK
        memory.change(size)

    def resize(self, size: int) -> None:
        size += -size % _BLOCK
        self.memory.change(size - self._size)
        self._size = size

    def __del__(self) -> None:
        self.memory.used -= self._size

"""What a virtual GPU's tensors take up."""

from __future__ import annotations

from typing import Any

CAPACITY = 80 * 2**30
_BLOCK = 512  # CUDA's caching allocator rounds up to this


class Memory:
    """One rank's use of one GPU."""

    def __init__(self, index: int) -> None:
        self.index: int | None = index  # None once the rank is over: its tensors are the CPU's
        self.used = self.peak = self.taken = 0

    def change(self, by: int) -> None:
        self.used += by
        if by > 0:
            self.taken += by
            if self.used > self.peak:
                self.peak = self.used

    def reset_peak(self) -> None:
        self.peak = self.used

    def reset_totals(self) -> None:
        self.taken = self.used

    def statistics(self) -> dict[str, Any]:
        """In the allocator's layout. There is no cache, so what is reserved is what is used."""
        sizes = {
            "current": self.used,
            "peak": self.peak,
            "allocated": self.taken,
            "freed": self.taken - self.used,
        }
        nothing = dict.fromkeys(sizes, 0)
        counted = {"all": sizes, "large_pool": sizes, "small_pool": nothing}
        uncounted = dict.fromkeys(counted, nothing)
        return {
            **{
                f"{kind}_bytes": counted
                for kind in ("allocated", "reserved", "active", "requested")
            },
            **dict.fromkeys(("allocation", "segment", "active", "inactive_split"), uncounted),
            "inactive_split_bytes": uncounted,
            **dict.fromkeys(("oversize_allocations", "oversize_segments"), nothing),
            **dict.fromkeys(("num_alloc_retries", "num_ooms", "num_sync_all_streams"), 0),
            **dict.fromkeys(("num_device_alloc", "num_device_free"), 0),
            "max_split_size": -1,
        }


class Allocation:
    """A storage's tag, which lives as long as the storage does."""

    __slots__ = ("_size", "memory")

    def __init__(self, memory: Memory, size: int) -> None:
        self.memory = memory
        self._size = size = size + -size % _BLOCK
        memory.change(size)

    def resize(self, size: int) -> None:
        size += -size % _BLOCK
        self.memory.change(size - self._size)
        self._size = size

    def __del__(self) -> None:
        self.memory.used -= self._size

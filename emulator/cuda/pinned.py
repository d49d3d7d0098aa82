"""The host's pinned memory: what torch has allocated so, and what the program has registered."""

from __future__ import annotations

import bisect
from dataclasses import asdict, dataclass
from typing import Any

_TIMES = dict.fromkeys(("total", "max", "min", "count", "avg"), 0)


@dataclass
class _Tally:
    current: int = 0
    peak: int = 0
    allocated: int = 0
    freed: int = 0

    def add(self, amount: int) -> None:
        self.current += amount
        self.allocated += amount
        self.peak = max(self.peak, self.current)

    def remove(self, amount: int) -> None:
        self.current -= amount
        self.freed += amount


class PinnedMemory:
    def __init__(self) -> None:
        self.blocks, self.bytes = _Tally(), _Tally()
        self._registered: list[tuple[int, int]] = []  # starts and ends, sorted and disjoint

    def register(self, address: int, size: int) -> bool:
        """Returns False if some of the range is registered already."""
        at = bisect.bisect(self._registered, (address + size, 0))
        if at and self._registered[at - 1][1] > address:
            return False
        self._registered.insert(at, (address, address + size))
        return True

    def unregister(self, address: int) -> bool:
        """Returns False unless a registered range starts there."""
        at = bisect.bisect(self._registered, (address, 0))
        if at == len(self._registered) or self._registered[at][0] != address:
            return False
        del self._registered[at]
        return True

    def is_registered(self, address: int) -> bool:
        at = bisect.bisect(self._registered, (address + 1, 0))
        return at > 0 and self._registered[at - 1][1] > address

    @property
    def has_registered(self) -> bool:
        return bool(self._registered)

    def reset_peaks(self) -> None:
        for tally in (self.blocks, self.bytes):
            tally.peak = tally.current

    def reset_totals(self) -> None:
        for tally in (self.blocks, self.bytes):
            tally.allocated = tally.freed = 0

    def statistics(self) -> dict[str, Any]:
        """Returns `torch.cuda.host_memory_stats`. There is no cache, so every block is active."""
        return {
            **{name: asdict(self.blocks) for name in ("allocations", "active_requests")},
            **{name: asdict(self.bytes) for name in ("allocated_bytes", "active_bytes")},
            **{name: dict(_TIMES) for name in ("host_alloc_time", "host_free_time")},
            "num_host_alloc": self.blocks.allocated,
            "num_host_free": self.blocks.freed,
        }


class PinnedBlock:
    """The tag of a storage that torch has pinned. It counts until the storage is freed."""

    def __init__(self, memory: PinnedMemory, nbytes: int) -> None:
        self._memory = memory
        self._size = 1 << (nbytes - 1).bit_length() if nbytes else 0  # torch rounds up so
        memory.blocks.add(bool(nbytes))
        memory.bytes.add(self._size)

    def __del__(self) -> None:
        self._memory.blocks.remove(bool(self._size))
        self._memory.bytes.remove(self._size)

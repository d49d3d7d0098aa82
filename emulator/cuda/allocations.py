"""Counting the memory that tensors use on a virtual GPU, and running out of it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch

from emulator.cuda.caching_allocator import SMALL, Block, CachingAllocator
from emulator.cuda.memory_history import HistoryBuilder
from emulator.model.gpu_memory import BLOCK, MemoryKind, size_text
from emulator.model.source import CallSite, Frame, Holder, Shortage
from emulator.model.trace.callers import API_FILE
from emulator.runtime.call_sites import capture_site, is_on_stack

# Reading the stack is slow, so it is done only for a storage of this fraction of the limit or more.
_SHARE_WORTH_A_LINE = 1 / 65536
_MOST_HOLDERS = 4
_SMALL_OBJECTS = 1 << 20
_OUT_OF_MEMORY = (
    "CUDA out of memory. Tried to allocate {wanted}. GPU {index} has a total capacity of "
    "{capacity} of which {free} is free. Including non-PyTorch memory, this process has {used} "
    "memory in use. {allowed}Of the allocated memory {used} is allocated by PyTorch, and 0 bytes "
    "is reserved by PyTorch but unallocated. If reserved but unallocated memory is large try "
    "setting PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True to avoid fragmentation.  See "
    "documentation for Memory Management  "
    "(https://pytorch.org/docs/stable/notes/cuda.html#environment-variables)"
)


class DeviceMemory:
    """The bytes that one rank has allocated on one GPU."""

    def __init__(
        self,
        index: int,
        capacity: int,
        on_record: Callable[[], object],
        finish_work: Callable[[], object],
        current_stream: Callable[[], int],
    ) -> None:
        """`on_record` is called whenever `highest` has risen, and `finish_work` before failing."""
        # None once the rank has ended, which turns its tensors into CPU tensors.
        self.index: int | None = index
        self.capacity = capacity
        self.used = self.peak = self.total_allocated = self.failures = 0
        self.highest = 0  # the peak that the program cannot reset
        self.records = 0  # how often that has risen
        self.by_kind = [0] * len(MemoryKind)
        self.by_kind_at_highest = self.by_kind.copy()
        self.history = HistoryBuilder()
        self.allocator, self.current_stream = CachingAllocator(), current_stream
        self.peak_reserved = self.highest_reserved = 0
        self.first_filled: tuple[Frame, ...] = ()  # where it first held more than one block
        self.sites: dict[int, tuple[int, CallSite]] = {}  # by allocation, with its size
        self._on_record, self._finish_work = on_record, finish_work
        self.set_fraction(1.0)

    def close(self) -> None:
        """A tensor that outlives its rank must not keep the rank alive."""
        self.index, self._on_record, self._finish_work = None, bool, bool
        self.current_stream = int

    def set_fraction(self, fraction: float) -> None:
        self.fraction, self.limit = fraction, int(fraction * self.capacity)
        self.size_worth_a_line = self.limit * _SHARE_WORTH_A_LINE

    def check_room(self, nbytes: int) -> None:
        """Raises torch's OutOfMemoryError unless this many more bytes fit."""
        if nbytes > 0 and self.used + nbytes > self.limit:
            self._finish_work()  # as torch's allocator does, since that may free memory
            if self.used + nbytes > self.limit:
                raise self._failure(nbytes + -nbytes % BLOCK)

    def change(self, nbytes: int) -> None:
        if nbytes <= 0:
            self.used += nbytes
            return
        if self.used + nbytes > self.limit:
            self.check_room(nbytes)
        self.used += nbytes
        self.total_allocated += nbytes
        if self.used > self.peak:
            self.peak = self.used
            if self.used > self.highest:
                if self.used > BLOCK and not self.first_filled:
                    self._note_the_line()
                self.highest, self.by_kind_at_highest = self.used, self.by_kind.copy()
                self.records += 1
                self._on_record()

    def take_block(self, size: int) -> Block | None:
        block = self.allocator.take(size, self.current_stream(), self.limit)
        if (reserved := self.allocator.reserved(self.used)) > self.peak_reserved:
            self.peak_reserved = reserved
            if reserved > self.highest_reserved:
                self.highest_reserved = reserved
                self._on_record()
        return block

    def _reserved(self) -> int:
        return min(self.allocator.reserved(self.used), self.capacity)

    def _note_the_line(self) -> None:
        """A gathered object brings its tensors along on their GPUs, mostly a few scalars."""
        if self.used > _SMALL_OBJECTS or not is_on_stack(API_FILE):
            self.first_filled = capture_site().frames

    def _failure(self, wanted: int) -> Exception:
        self.failures += 1
        error = torch.OutOfMemoryError(
            _OUT_OF_MEMORY.format(
                wanted=size_text(wanted),
                index=self.index,
                capacity=size_text(self.capacity),
                free=size_text(self.capacity - self.used),
                used=size_text(self.used),
                allowed=f"{size_text(self.limit)} allowed; " if self.fraction < 1 else "",
            )
        )
        shortage = Shortage(wanted, self.used, self.highest, self.limit, self._holders())
        vars(error)["dryrank_shortage"] = shortage
        return error

    def _holders(self) -> tuple[Holder, ...]:
        by_line: defaultdict[tuple[Frame, ...], list[int]] = defaultdict(list)
        for size, site in self.sites.copy().values():  # a storage may be freed at any moment
            if size:
                by_line[site.frames[:1]].append(size)
        holders = (Holder(sum(sizes), len(sizes), line) for line, sizes in by_line.items())
        return tuple(sorted(holders, reverse=True)[:_MOST_HOLDERS])

    def reset_peak(self) -> None:
        self.peak, self.peak_reserved = self.used, self._reserved()

    def reset_totals(self) -> None:
        self.total_allocated, self.failures = self.used, 0

    def statistics(self) -> dict[str, Any]:
        """Returns `torch.cuda.memory_stats`."""
        sizes = {
            "current": self.used,
            "peak": self.peak,
            "allocated": self.total_allocated,
            "freed": self.total_allocated - self.used,
        }
        zeros = dict.fromkeys(sizes, 0)
        counted = {"all": sizes, "large_pool": sizes, "small_pool": zeros}
        uncounted = dict.fromkeys(counted, zeros)
        peak = min(max(self.peak_reserved, self.peak, now := self._reserved()), self.capacity)
        reserved = {"current": now, "peak": peak, "allocated": peak, "freed": peak - now}
        return {
            **dict.fromkeys(("allocated_bytes", "active_bytes", "requested_bytes"), counted),
            "reserved_bytes": counted | {"all": reserved, "large_pool": reserved},
            **dict.fromkeys(("allocation", "segment", "active", "inactive_split"), uncounted),
            "inactive_split_bytes": uncounted,
            **dict.fromkeys(("oversize_allocations", "oversize_segments"), zeros),
            **dict.fromkeys(("num_alloc_retries", "num_sync_all_streams"), 0),
            **dict.fromkeys(("num_device_alloc", "num_device_free"), 0),
            "num_ooms": self.failures,
            "max_split_size": -1,
        }


class Allocation:
    """The tag that places a storage on a GPU. Its bytes count until the storage is freed."""

    __slots__ = ("_block", "_kind", "_records_before", "_size", "memory")

    def __init__(self, memory: DeviceMemory, size: int, site: CallSite | None = None) -> None:
        """Raises OutOfMemoryError if it does not fit. `__del__` then runs all the same."""
        self.memory, self._size, self._records_before = memory, 0, memory.records
        self._kind: MemoryKind | None = None
        self._block: Block | None = None
        size += -size % BLOCK  # `resize`, written out because every operator's output comes here
        memory.change(size)
        self._size = size
        if size > SMALL:
            self._block = memory.take_block(size)
        if size >= memory.size_worth_a_line:
            memory.sites[id(self)] = size, site or capture_site()

    def resize(self, size: int) -> None:
        memory = self.memory
        size += -size % BLOCK
        records, growth = memory.records, size - self._size
        memory.change(growth)
        self._size, self._records_before = size, records
        self._count(growth)
        if self._block is not None:
            memory.allocator.freed.append(self._block)
        self._block = memory.take_block(size)
        if size >= memory.size_worth_a_line:
            memory.sites[id(self)] = size, capture_site()
        else:
            memory.sites.pop(id(self), None)

    def label(self, kind: MemoryKind) -> None:
        """The first label stays."""
        if self._kind is None:
            self._kind = kind
            self._count(self._size)

    def _count(self, nbytes: int) -> None:
        if self._kind is not None:
            self.memory.by_kind[self._kind] += nbytes
            if self.memory.records > self._records_before:  # it was there at the highest peak
                self.memory.by_kind_at_highest[self._kind] += nbytes

    def __del__(self) -> None:
        self.memory.used -= self._size
        if self._kind is not None:
            self.memory.by_kind[self._kind] -= self._size
        if self._block is not None:
            self.memory.allocator.freed.append(self._block)
        self.memory.sites.pop(id(self), None)

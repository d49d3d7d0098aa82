"""Finding two uses of the same memory that nothing orders, whichever of them really came first."""

from __future__ import annotations

import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from emulator.cuda.queues import Queue, VectorClock
from emulator.model.trace.calls import QueuePlace
from emulator.model.trace.rank_events import MemoryAccess, StreamName, StreamRace


class Layout(NamedTuple):
    """The part of a storage that a launch uses."""

    offset: int  # in bytes
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    width: int  # of an element
    is_whole: bool = True  # otherwise the launch picks some of these elements by their indices


_new = tuple.__new__  # a named tuple's own constructor is slow, and each operand needs one
_TAG = "dryrank_uses"
_MOST_USES = 4096  # of one storage on one queue; older ones are forgotten
_MOST_FREED = 64
_SMALL = 1 << 20  # the caching allocator keeps blocks up to this size apart from larger ones
_MOST_WORK = 100_000  # to decide whether two strided views overlap


class Launched(NamedTuple):
    """An operator, a copy or a collective, at its place in a queue."""

    queue: Queue
    count: int  # type: ignore[assignment]
    access: MemoryAccess
    # The stream for which `record_stream` is needed. None if torch itself keeps the memory alive.
    stream: Any
    time: int


class _Use(NamedTuple):
    by: Launched
    is_write: bool

    @property
    def access(self) -> MemoryAccess:
        return self.by.access._replace(is_write=self.is_write)

    def race_with(
        self, later: MemoryAccess, place: QueuePlace, freed_to: StreamName | None = None
    ) -> StreamRace:
        own = QueuePlace(self.by.queue.id, self.by.count)
        return StreamRace(self.access, later, freed_to, (own, place), self.by.time)

    def comes_before(self, clock: VectorClock) -> bool:
        return self.by.count <= clock.get(self.by.queue, 0)


class FreedBlocks:
    """Memory that has gone back to a stream's pool while another stream may still be using it."""

    def __init__(self, name: StreamName, queue: Queue) -> None:
        self.stream_name, self.queue = name, queue
        self.blocks: list[tuple[int, _Use]] = []

    def add(self, size: int, uses: Iterable[_Use]) -> None:
        self.blocks += ((size, use) for use in uses if not use.comes_before(self.queue.clock))
        del self.blocks[:-_MOST_FREED]

    def that_fit(self, size: int) -> list[_Use]:
        """Which block the allocator picks depends on its history, so any that fits counts."""
        self.blocks = [each for each in self.blocks if not each[1].comes_before(self.queue.clock)]
        is_small = size <= _SMALL
        return [use for own, use in self.blocks if 0 < size <= own and (own <= _SMALL) == is_small]


class MemoryUses:
    """The latest read and write of each part of a storage, on each queue."""

    __slots__ = ("_by_queue", "_earlier_owners", "_pool", "_size", "futures", "recorded")

    def __init__(self, size: int, pool: FreedBlocks | None) -> None:
        """`pool` is that of the stream which allocated the memory, or None for the host's."""
        self._size, self._pool = size + -size % 512, pool
        self._by_queue: dict[Queue, dict[tuple[Layout, bool], Launched]] = {}
        self._earlier_owners = pool.that_fit(size) if pool and pool.blocks else None
        self.recorded: tuple[object, ...] = ()  # the streams given to `record_stream`
        self.futures: dict[Layout, Any] | None = None  # the event after which each is ready

    def __del__(self) -> None:
        if (pool := self._pool) is not None and not self._by_queue.keys() <= {pool.queue}:
            latest = (_latest_unrecorded(uses, self.recorded) for uses in self._by_queue.values())
            pool.add(self._size, filter(None, latest))

    def add(self, by: Launched, layout: Layout, is_write: bool) -> Iterable[StreamRace]:
        """Returns the races between this use and the earlier ones."""
        queue, by_queue = by.queue, self._by_queue
        if (own := by_queue.get(queue)) is None:
            own = by_queue[queue] = {}
        own.pop(key := (layout, is_write), None)  # so that they stay in the order of launching
        own[key] = by
        if len(own) > _MOST_USES:
            del own[next(iter(own))]
        if len(by_queue) == 1 and not self._earlier_owners:
            return ()
        found: list[tuple[_Use, StreamName | None]]
        found = [(use, None) for use in self.unordered(queue.clock, *key)]
        if is_write and self._earlier_owners and self._pool:
            earlier, self._earlier_owners, name = self._earlier_owners, None, self._pool.stream_name
            found += ((use, name) for use in earlier if not use.comes_before(queue.clock))
        if not found:
            return ()
        # A collective reads when it starts, and writes only what the other ranks have sent.
        access, place = _Use(by, is_write).access, queue.latest_place(includes_itself=is_write)
        return [use.race_with(access, place, freed_to) for use, freed_to in found]

    def unordered(self, clock: VectorClock, layout: Layout, is_write: bool) -> Iterator[_Use]:
        """Yields the uses that conflict with this one, and do not come before the clock."""
        for queue, uses in self._by_queue.items():
            seen = clock.get(queue, 0)
            for (other, other_is_write), by in reversed(uses.items()):
                if by.count <= seen:
                    break
                if (is_write or other_is_write) and overlap(layout, other):
                    yield _Use(by, other_is_write)


def _latest_unrecorded(
    uses: dict[tuple[Layout, bool], Launched], recorded: tuple[object, ...]
) -> _Use | None:
    for (_, is_write), by in reversed(uses.items()):
        if by.stream is not None and not any(by.stream is stream for stream in recorded):
            return _Use(by, is_write)
    return None


def uses_of(storage: torch.UntypedStorage) -> MemoryUses | None:
    uses: MemoryUses | None = storage.__dict__.get(_TAG)
    return uses


def track(storage: torch.UntypedStorage, pool: FreedBlocks | None) -> MemoryUses:
    """Begins the storage's record, which ends any earlier one as a free does."""
    storage.__dict__.pop(_TAG, None)
    uses = storage.__dict__[_TAG] = MemoryUses(storage.nbytes(), pool)
    return uses


def layout_of(tensor: torch.Tensor) -> Layout:
    width = tensor.itemsize
    offset = int(tensor.storage_offset()) * width
    return _new(Layout, (offset, tensor.shape, tensor.stride(), width, True))


def whole(storage: torch.UntypedStorage) -> Layout:
    return Layout(0, (storage.nbytes(),), (1,), 1)


def overlap(one: Layout, other: Layout) -> bool:
    """Returns False where that is not certain."""
    if 0 in one.shape or 0 in other.shape:
        return False
    if not (one.is_whole and other.is_whole):
        return one[:4] == other[:4] and one.is_whole != other.is_whole
    if one.offset == other.offset:
        return True
    if _end(one) <= other.offset or _end(other) <= one.offset:
        return False
    shares_memory: Callable[..., bool] = np.shares_memory
    try:
        return shares_memory(_as_array(one), _as_array(other), max_work=_MOST_WORK)
    except np.exceptions.TooHardError:
        return False


def _end(layout: Layout) -> int:
    offset, shape, strides, width, _ = layout
    return offset + width * (
        1 + sum((n - 1) * step for n, step in zip(shape, strides, strict=True))
    )


def _as_array(layout: Layout) -> Any:
    """The address is made up, since only the arithmetic on it matters."""
    offset, shape, strides, width, _ = layout
    interface = {"data": (4096 + offset, True), "typestr": f"|V{width}", "version": 3}
    interface |= {"shape": tuple(shape), "strides": tuple(step * width for step in strides)}
    return np.asarray(types.SimpleNamespace(__array_interface__=interface))

"""The memory that torch's caching allocator would reserve, which is more than tensors hold.

Each stream has a pool of segments. A tensor gets the smallest free block of its stream's pool that
fits, or else a new segment. A freed block merges with its free neighbours, and stays in its pool.
"""

from __future__ import annotations

import bisect
import os
from collections import defaultdict, deque

_MIB = 1 << 20
SMALL = _MIB  # tensors up to this size share segments of their own, and are only added up here
_ROUNDING, _MEDIUM, _MEDIUM_SEGMENT = 2 * _MIB, 10 * _MIB, 20 * _MIB
_SETTINGS = "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"


class Block:
    __slots__ = ("address", "after", "before", "is_free", "pool", "size")

    def __init__(self, pool: _Pool, address: int, size: int) -> None:
        self.pool, self.address, self.size, self.is_free = pool, address, size, False
        self.before: Block | None = None
        self.after: Block | None = None


_Pool = list[tuple[int, int, Block]]  # the free blocks, in order of size and address


class CachingAllocator:
    def __init__(self) -> None:
        self.freed: deque[Block] = deque()  # a storage may be freed at any moment, on any thread
        self._pools: defaultdict[int, _Pool] = defaultdict(list)
        self._in_segments = self._in_blocks = self._next_address = 0
        settings = "".join(os.environ.get(name, "") for name in _SETTINGS).replace(" ", "")
        self._has_segments = "expandable_segments:True" not in settings

    def reserved(self, used: int) -> int:
        self._collect()
        rest = max(used - self._in_blocks, 0)
        return self._in_segments + rest + -rest % _ROUNDING

    def take(self, size: int, stream: int, limit: int) -> Block | None:
        """Returns None for a tensor that needs no block."""
        if size <= SMALL or not self._has_segments:
            return None
        self._collect()
        pool = self._pools[stream]
        if (at := bisect.bisect_left(pool, (size,))) < len(pool):
            block = pool.pop(at)[2]
        else:
            block = self._new_segment(pool, size, limit)
        if (rest := block.size - size) > SMALL:
            spare, block.size = Block(pool, block.address + size, rest), size
            _link(spare, block.after)
            _link(block, spare)
            _add(spare)
        block.is_free = False
        self._in_blocks += block.size
        return block

    def empty_cache(self) -> None:
        """Only a segment that is wholly free can be given back."""
        self._collect()
        for pool in self._pools.values():
            kept = [entry for entry in pool if entry[2].before or entry[2].after]
            self._in_segments -= sum(it[0] for it in pool) - sum(it[0] for it in kept)
            pool[:] = kept

    def _new_segment(self, pool: _Pool, size: int, limit: int) -> Block:
        size = _MEDIUM_SEGMENT if size < _MEDIUM else size + -size % _ROUNDING
        if self._in_segments + size > limit:
            self.empty_cache()
        self._in_segments += size
        self._next_address += size
        return Block(pool, self._next_address - size, size)

    def _collect(self) -> None:
        while self.freed:
            block = self.freed.popleft()
            self._in_blocks -= block.size
            if (before := block.before) is not None and before.is_free:
                _remove(before)
                block.address, block.size = before.address, before.size + block.size
                _link(before.before, block)
            if (after := block.after) is not None and after.is_free:
                _remove(after)
                block.size += after.size
                _link(block, after.after)
            _add(block)


def _link(before: Block | None, after: Block | None) -> None:
    if before is not None:
        before.after = after
    if after is not None:
        after.before = before


def _add(block: Block) -> None:
    block.is_free = True
    bisect.insort(block.pool, (block.size, block.address, block))


def _remove(block: Block) -> None:
    del block.pool[bisect.bisect_left(block.pool, (block.size, block.address))]

"""Where tensors lie in memory, and finding among many those that another may overlap."""

from __future__ import annotations

import bisect
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from emulator.runtime import memory

T = TypeVar("T")

PLAIN = (torch.Tensor, torch.nn.Parameter)
_FEW = 4


def span(tensor: torch.Tensor) -> tuple[int, int]:
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()


def _as_array(tensor: torch.Tensor) -> NDArray[Any]:
    start, end = span(tensor)
    width = tensor.element_size()
    strides = [step * width for step in tensor.stride()]
    return np.ndarray(tensor.shape, f"V{width}", memory.raw(tensor, end - start), 0, strides)


def has_memory(tensor: torch.Tensor) -> bool:
    is_plain = type(tensor) in PLAIN and not tensor.is_nested
    dense = is_plain and tensor.layout is torch.strided and torch._C._has_storage(tensor)
    return dense and tensor.numel() > 0 and tensor.untyped_storage().nbytes() > 0


def overlaps(tensor: torch.Tensor, others: Sequence[torch.Tensor]) -> bool:
    if not others or not has_memory(tensor):
        return False
    start, end = span(tensor)
    for other in filter(has_memory, others):
        other_start, other_end = span(other)
        near = start < other_end and other_start < end
        if near and np.shares_memory(_as_array(tensor), _as_array(other)):
            return True
    return False


# Its start, a number that no other has, its end, and its holder.
_Entry = tuple[int, int, int, T]


class Index(Generic[T]):
    """Of things that hold tensors, by where those were when they were added."""

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._entries: dict[T, list[_Entry[T]]] = {}
        self._unplaced: dict[T, None] = {}  # with a tensor that has no memory to go by
        # By a power of two that is more than their lengths, and then in order.
        self._shelves: defaultdict[int, list[_Entry[T]]] = defaultdict(list)

    def add(self, holder: T, tensors: Sequence[torch.Tensor]) -> None:
        entries = self._entries[holder] = []
        for tensor in tensors:
            if has_memory(tensor):
                start, end = span(tensor)
                entries.append((start, next(self._numbers), end, holder))
                bisect.insort(self._shelf_of(entries[-1]), entries[-1])
            else:
                self._unplaced[holder] = None

    def discard(self, holder: T) -> None:
        self._unplaced.pop(holder, None)
        for entry in self._entries.pop(holder, ()):
            shelf = self._shelf_of(entry)
            del shelf[bisect.bisect_left(shelf, entry[:2])]

    def _shelf_of(self, entry: _Entry[T]) -> list[_Entry[T]]:
        return self._shelves[1 << (entry[2] - entry[0]).bit_length()]

    def near(self, tensor: torch.Tensor) -> Iterator[T]:
        """All that may overlap it, some of them more than once."""
        if len(self._entries) <= _FEW or not has_memory(tensor):
            yield from self._entries
            return
        yield from self._unplaced
        start, end = span(tensor)
        for longest, shelf in self._shelves.items():
            first, last = (bisect.bisect_left(shelf, (at,)) for at in (start - longest, end))
            yield from (shelf[at][3] for at in range(first, last) if shelf[at][2] > start)

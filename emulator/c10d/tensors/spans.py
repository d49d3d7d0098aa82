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

from emulator.cuda.placement import PLAIN_TYPES, no_torch_function, shares_storage
from emulator.runtime import memory

T = TypeVar("T")
_MOST_WITHOUT_A_SEARCH = 4


def tensors_in(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)


def span(tensor: torch.Tensor) -> tuple[int, int]:
    """Returns the address of the tensor's first byte, and the one after its last."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()


def _as_array(tensor: torch.Tensor) -> NDArray[Any]:
    start, end = span(tensor)
    width = tensor.element_size()
    strides = [step * width for step in tensor.stride()]
    return np.ndarray(tensor.shape, f"V{width}", memory.raw(tensor, end - start), 0, strides)


def has_memory(tensor: torch.Tensor) -> bool:
    is_plain = type(tensor) in PLAIN_TYPES and not tensor.is_nested
    is_dense = is_plain and tensor.layout is torch.strided and torch._C._has_storage(tensor)
    return is_dense and tensor.numel() > 0 and tensor.untyped_storage().nbytes() > 0


def overlaps(tensor: torch.Tensor, others: Sequence[torch.Tensor]) -> bool:
    if not others or not has_memory(tensor):
        return False
    start, end = span(tensor)
    for other in filter(has_memory, others):
        other_start, other_end = span(other)
        is_near = start < other_end and other_start < end
        if is_near and np.shares_memory(_as_array(tensor), _as_array(other)):
            return True
    return False


def share_memory(tensors: Sequence[torch.Tensor], others: Sequence[torch.Tensor]) -> bool:
    """Unlike `overlaps`, this also looks inside wrappers such as DTensor."""
    with no_torch_function():
        return any(
            overlaps(tensor, others) if has_memory(tensor) else shares_storage(tensor, others)
            for tensor in tensors
        )


_Entry = tuple[int, int, int, T]  # start, a serial number, end, holder


class SpanIndex(Generic[T]):
    """Finds things that hold tensors, by where those tensors were when they were added."""

    def __init__(self) -> None:
        self._serials = itertools.count()
        self._entries: dict[T, list[_Entry[T]]] = {}
        self._without_memory: dict[T, None] = {}  # the holders that every search must return
        # Sorted by start, in buckets whose key is a power of two above each entry's length.
        self._buckets: defaultdict[int, list[_Entry[T]]] = defaultdict(list)

    def add(self, holder: T, tensors: Sequence[torch.Tensor]) -> None:
        entries = self._entries[holder] = []
        for tensor in tensors:
            if has_memory(tensor):
                start, end = span(tensor)
                entries.append((start, next(self._serials), end, holder))
                bisect.insort(self._bucket_of(entries[-1]), entries[-1])
            else:
                self._without_memory[holder] = None

    def discard(self, holder: T) -> None:
        self._without_memory.pop(holder, None)
        for entry in self._entries.pop(holder, ()):
            bucket = self._bucket_of(entry)
            del bucket[bisect.bisect_left(bucket, entry[:2])]

    def _bucket_of(self, entry: _Entry[T]) -> list[_Entry[T]]:
        start, _, end, _ = entry
        return self._buckets[1 << (end - start).bit_length()]

    def near(self, tensor: torch.Tensor) -> Iterator[T]:
        """Yields every holder that may overlap the tensor, some of them more than once."""
        if len(self._entries) <= _MOST_WITHOUT_A_SEARCH or not has_memory(tensor):
            yield from self._entries
            return
        yield from self._without_memory
        start, end = span(tensor)
        for longest, bucket in self._buckets.items():
            first, last = (bisect.bisect_left(bucket, (at,)) for at in (start - longest, end))
            yield from (bucket[at][3] for at in range(first, last) if bucket[at][2] > start)

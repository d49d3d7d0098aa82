"""The marks on storages whose values are absent or made up, in a run without data.

An absent storage has addresses, since programs compare them, but no kernel touches its pages.
"""

from __future__ import annotations

import mmap
import sys
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from emulator.cuda.placement import no_torch_function, storages_of
from emulator.model.made_up import Grade

# Integers are tokens, indices and counts, which programs branch on, so more of them stay real.
_MOST_FLOATS, _MOST_INTEGERS = 1 << 14, 1 << 21

_TAG = "dryrank_mark"
_CPU = torch.device("cpu")
_MAP_NORESERVE = 0x4000 if sys.platform == "linux" else 0  # or the system would refuse the largest
_at_address: Any = torch._C._construct_storage_from_data_pointer
_swap: Any = getattr(UntypedStorage, "_swap_data_ptr_", None)


def is_large(elements: int, dtype: torch.dtype) -> bool:
    is_float = dtype.is_floating_point or dtype.is_complex
    return elements > (_MOST_FLOATS if is_float else _MOST_INTEGERS)


_unused: defaultdict[int, list[tuple[mmap.mmap, int]]] = defaultdict(list)  # by size


class _Addresses:
    """They are never unmapped, so a view that outlives its storage is harmless."""

    __slots__ = ("_mapping", "_unused", "start")

    def __init__(self, nbytes: int) -> None:
        size = 1 << max(nbytes - 1, 1).bit_length()
        self._unused = _unused[size]
        self._mapping, self.start = self._unused.pop() if self._unused else _reserve(size)

    def __del__(self) -> None:
        if hasattr(self, "start"):
            self._unused.append((self._mapping, self.start))


def _reserve(size: int) -> tuple[mmap.mmap, int]:
    try:
        mapping = mmap.mmap(-1, size, mmap.MAP_PRIVATE | _MAP_NORESERVE)
    except (OSError, OverflowError):
        cause = f"can't allocate memory: you tried to allocate {size} bytes"
        raise RuntimeError(f"DefaultCPUAllocator: {cause}") from None
    return mapping, np.frombuffer(mapping, "B", 1).ctypes.data


class Mark:
    """A small storage's grade changes when a kernel runs, as its values do, and not at launch."""

    __slots__ = ("addresses", "grade", "is_absent", "typical")

    def __init__(self) -> None:
        self.grade, self.is_absent = Grade.REAL, False
        self.typical = 0.0  # what the mean of absent integers or truth values is taken to be
        self.addresses: _Addresses | None = None


def find_mark(storage: UntypedStorage) -> Mark | None:
    mark: Mark | None = storage.__dict__.get(_TAG)
    return mark


def mark_of(storage: UntypedStorage) -> Mark:
    return find_mark(storage) or storage.__dict__.setdefault(_TAG, Mark())


def share_mark(storage: UntypedStorage, alias: UntypedStorage) -> None:
    alias.__dict__[_TAG] = mark_of(storage)


def marks_of(tensors: Iterable[Tensor]) -> list[Mark]:
    """Torch functions must be switched off, here and in all that takes tensors."""
    found = [storage.__dict__.get(_TAG) for tensor in tensors for storage in storages_of(tensor)]
    return [mark for mark in found if mark is not None]


def grade_of(tensors: Iterable[Tensor]) -> Grade:
    return max([mark.grade for mark in marks_of(tensors)], default=Grade.REAL)


def is_absent(*tensors: Tensor) -> bool:
    return any(mark.is_absent for mark in marks_of(tensors))


def is_real(tensor: Tensor) -> bool:
    with no_torch_function():
        return not grade_of((tensor,))


def raise_grade(tensor: Tensor, grade: Grade) -> None:
    for mark in map(mark_of, storages_of(tensor) if grade else ()):
        mark.grade = max(mark.grade, grade)


def overwrite_grade(tensor: Tensor, grade: Grade) -> None:
    """A tensor that is only part of its storage cannot lower the grade."""
    for storage in storages_of(tensor):
        if (mark := find_mark(storage)) and not mark.is_absent:
            is_whole = tensor.layout is torch.strided and tensor.nbytes == storage.nbytes()
            mark.grade = Grade.REAL if is_whole else mark.grade
    raise_grade(tensor, grade)


def mark_absent(storage: UntypedStorage, grade: Grade = Grade.MADE_UP, typical: float = 0) -> Mark:
    mark = mark_of(storage)
    mark.is_absent, mark.grade, mark.typical = True, grade, typical
    return mark


def absent_storage(nbytes: int, grade: Grade, typical: float) -> UntypedStorage:
    addresses = _Addresses(nbytes)
    storage: UntypedStorage = _at_address(addresses.start, _CPU, nbytes)
    mark_absent(storage, grade, typical).addresses = addresses
    return storage


def alias_of_absent(storage: UntypedStorage) -> UntypedStorage:
    """Returns a storage at the same address, which does not keep this one alive."""
    alias: UntypedStorage = _at_address(storage.data_ptr(), _CPU, storage.nbytes())
    share_mark(storage, alias)
    return alias


def resize_absent(storage: UntypedStorage, nbytes: int) -> None:
    """Any values that it had are lost."""
    mark = mark_absent(storage)
    _swap(storage, UntypedStorage(device="cpu"))
    mark.addresses = _Addresses(nbytes) if nbytes else None
    if mark.addresses is not None:
        _swap(storage, _at_address(mark.addresses.start, _CPU, nbytes))

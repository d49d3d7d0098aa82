"""Lending a large tensor's memory to a blocking all-reduce, in place of sending a copy."""

from __future__ import annotations

from typing import Any

import torch
import xxhash

from emulator.model.borrowed_buffers import LocalBuffer
from emulator.runtime import memory

_storage_address: Any = torch._C._data_address  # type: ignore[attr-defined]


class BorrowedTensor(LocalBuffer):
    """A copy-on-write clone pins the memory.

    Ranks on threads may share the tensor. If another rank changes or frees it meanwhile, the tensor
    moves to new memory, and the borrowed memory stays where it is.
    """

    def __init__(self, tensor: torch.Tensor) -> None:
        lent = memory.raw(tensor)
        self._tensor, self._address = tensor, _storage_address(tensor)
        self._clone: torch.Tensor | None = torch._lazy_clone(tensor)
        super().__init__(lent, xxhash.xxh3_64_intdigest(lent))

    def give_back(self, holds_the_result: bool) -> None:
        if holds_the_result and _storage_address(self._tensor) != self._address:
            memory.raw(self._tensor)[:] = self.memory
        self.memory.release()
        self._clone = None
        self._tensor.data_ptr()  # makes the tensor the sole owner of its memory again


def try_to_borrow(tensor: torch.Tensor) -> BorrowedTensor | None:
    """Returns None if others may know the address, as NumPy may, or could see the clone."""
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.is_contiguous()
    is_observed = torch._C._len_torch_dispatch_stack() or torch.autograd._profiler_enabled()
    if is_observed or not is_plain:
        return None
    storage = tensor.untyped_storage()
    if not storage.resizable() or storage.is_shared() or len(memory.raw(tensor)) < tensor.nbytes:
        return None
    try:
        return BorrowedTensor(tensor.detach())
    except RuntimeError:  # its allocator does not support copy-on-write
        return None

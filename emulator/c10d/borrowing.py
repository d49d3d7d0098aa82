"""Lending a large tensor to a blocking all-reduce, in place of sending a copy of it."""

from __future__ import annotations

from typing import Any

import torch
import xxhash

from emulator.model.borrowed_buffers import LocalBuffer
from emulator.runtime import memory

_address_of_storage: Any = torch._C._data_address  # type: ignore[attr-defined]


class BorrowedTensor(LocalBuffer):
    """A copy-on-write twin keeps the memory as it is.

    Ranks on threads may share the tensor. If another one changes or frees it meanwhile, the tensor
    moves and the loan stays.
    """

    def __init__(self, tensor: torch.Tensor) -> None:
        lent = memory.raw(tensor)
        self._tensor, self._home = tensor, _address_of_storage(tensor)
        self._twin: torch.Tensor | None = torch._lazy_clone(tensor)
        super().__init__(lent, xxhash.xxh3_64_intdigest(lent))

    def take_back(self, holds_the_result: bool) -> None:
        if holds_the_result and _address_of_storage(self._tensor) != self._home:
            memory.raw(self._tensor)[:] = self.memory
        self.memory.release()
        self._twin = None
        self._tensor.data_ptr()  # which makes it the sole owner again


def lend(tensor: torch.Tensor) -> BorrowedTensor | None:
    """None for one whose memory others know the address of, as NumPy may."""
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.is_contiguous()
    is_observed = torch._C._len_torch_dispatch_stack() or torch.autograd._profiler_enabled()
    if is_observed or not is_plain:
        return None
    storage = tensor.untyped_storage()
    if not storage.resizable() or storage.is_shared() or len(memory.raw(tensor)) < tensor.nbytes:
        return None
    try:
        return BorrowedTensor(tensor.detach())
    except RuntimeError:  # it is from an allocator that cannot share
        return None

"""A tensor's memory as bytes, which is how a backend sees it."""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Sequence

import torch

_WRITABLE = 0x200
_from_memory = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)
# From address 1, since Python takes no null pointer. To cut this is quicker than to call ctypes.
_ALL_MEMORY: memoryview = _from_memory(1, sys.maxsize, _WRITABLE)


def at_address(address: int, length: int) -> memoryview:
    return _ALL_MEMORY[address - 1 : address - 1 + length]


def raw(tensor: torch.Tensor, length: int | None = None) -> memoryview:
    """Consecutive bytes from the tensor's first element, whatever its strides.

    It stops where the storage does, and is valid only until the tensor is next changed.
    """
    storage, start = tensor.untyped_storage(), tensor.data_ptr()
    end, limit = (
        start + (tensor.nbytes if length is None else length),
        storage.data_ptr() + storage.nbytes(),
    )
    if end > limit:
        end = limit
    return _ALL_MEMORY[start - 1 : end - 1] if end > start > 0 else memoryview(bytearray())


def read_raw(tensor: torch.Tensor) -> bytes:
    length = tensor.nbytes
    return raw(tensor, length).tobytes().ljust(length, b"\0")


def write_raw(tensor: torch.Tensor, data: bytes) -> None:
    view = raw(tensor)
    if len(data) == len(view):
        view[:] = data
    else:
        view[: len(data)] = data[: len(view)]


def read(tensors: Sequence[torch.Tensor]) -> bytes:
    """The elements of all of them, in order."""
    return b"".join(read_raw(t if t.is_contiguous() else t.detach().contiguous()) for t in tensors)


def write(tensors: Sequence[torch.Tensor], data: bytes) -> None:
    start = 0
    for tensor in tensors:
        piece = data[start : start + tensor.nbytes]
        start += tensor.nbytes
        if tensor.is_contiguous():
            write_raw(tensor, piece)
        else:
            with torch.inference_mode():
                tensor.data.copy_(from_bytes(piece, tensor.dtype, tensor.shape))


def from_bytes(data: bytes, dtype: torch.dtype, shape: Sequence[int]) -> torch.Tensor:
    tensor = torch.zeros(tuple(shape), dtype=dtype, device="cpu")
    write_raw(tensor, data)
    return tensor


def dim_order(tensor: torch.Tensor) -> tuple[int, ...] | None:
    """Dimensions from the outermost in memory: () if contiguous, None with gaps or overlaps."""
    if tensor.is_contiguous():
        return ()
    order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    if not tensor.permute(order).is_contiguous():
        return None
    return tuple(dim for dim in order if tensor.size(dim) > 1)


@functools.cache
def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def type_name(dtype: torch.dtype) -> str:
    """As C++ prints it: Float, Long."""
    legacy = torch.empty(0, dtype=dtype, device="cpu").type()
    return legacy.removeprefix("torch.").removesuffix("Tensor")

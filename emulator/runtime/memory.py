"""A tensor's memory as bytes, which is how a backend sees it."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence

import torch

from emulator.model.chunks import LARGE, Chunk, copy_of, join

_WRITABLE = 0x200  # PyBUF_WRITE
_from_memory = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)


def at_address(address: int, length: int) -> memoryview:
    """Returns a writable view of exactly these bytes, which a live storage must own.

    `Tensor.numpy` would forbid resizing the storage afterwards, which FSDP depends on.
    """
    view: memoryview = _from_memory(address, length, _WRITABLE)
    return view


def raw(tensor: torch.Tensor, length: int | None = None) -> memoryview:
    """Returns consecutive bytes from the tensor's first element on, whatever its strides.

    The view stops where the storage does, and is valid only until the tensor is next changed.
    """
    storage, start = tensor.untyped_storage(), tensor.data_ptr()
    available = storage.data_ptr() + storage.nbytes() - start
    length = min(tensor.nbytes if length is None else length, available)
    return at_address(start, length) if start and length > 0 else memoryview(bytearray())


def read_raw(tensor: torch.Tensor) -> Chunk:
    view = raw(tensor, length := tensor.nbytes)
    return copy_of((view, bytes(length - len(view))), length)


def write_raw(tensor: torch.Tensor, *chunks: Chunk) -> None:
    """Fills the tensor's memory from its start, with as much of the chunks as it has room for."""
    view = raw(tensor)
    for chunk in chunks if len(view) >= LARGE else (join(chunks),):
        view[: len(chunk)] = chunk[: len(view)]
        view = view[len(chunk) :]


def read(tensors: Sequence[torch.Tensor]) -> Chunk:
    """Returns the elements of all the tensors, in logical order."""
    return join([read_raw(t if t.is_contiguous() else t.detach().contiguous()) for t in tensors])


def fill(tensor: torch.Tensor, *chunks: Chunk) -> None:
    """Writes the tensor's elements, in logical order."""
    if tensor.is_contiguous():
        write_raw(tensor, *chunks)
    else:
        with torch.inference_mode():
            tensor.data.copy_(from_bytes(join(chunks), tensor.dtype, tensor.shape))


def write(tensors: Sequence[torch.Tensor], data: Chunk) -> None:
    start = 0
    for tensor in tensors:
        fill(tensor, data[start : start + tensor.nbytes])
        start += tensor.nbytes


def from_bytes(data: Chunk, dtype: torch.dtype, shape: Sequence[int]) -> torch.Tensor:
    tensor = torch.zeros(tuple(shape), dtype=dtype, device="cpu")
    write_raw(tensor, data)
    return tensor


@functools.cache
def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")

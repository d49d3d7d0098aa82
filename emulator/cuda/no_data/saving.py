"""Saving and loading without data. An absent tensor is pickled as its shape, and none is read."""

from __future__ import annotations

import sys
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
import torch.serialization
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

from emulator.cuda import marks
from emulator.cuda.devices import current_gpus
from emulator.cuda.kernels.deferring import as_a_kernel
from emulator.cuda.kernels.outlines import Geometry, is_dense
from emulator.cuda.kernels.skipping import absent_tensor
from emulator.cuda.placement import no_torch_function, place, read_tag, tag_of
from emulator.model.made_up import Grade
from emulator.runtime.patches import Patches


def made_up_tensor(
    dtype: torch.dtype, size: Any, strides: Any, located: Tensor, requires_grad: bool
) -> Tensor:
    """`located` is an empty tensor of the same device, to which `map_location` has applied.

    Where there is no run without data, as in its caller, the result is a meta tensor.
    """
    like, gpus = Geometry(dtype, size, strides), current_gpus()
    if gpus is None or gpus.has_data or (located := _loaded(located)).is_meta:
        return like.empty("meta").requires_grad_(requires_grad)
    with as_a_kernel():
        if marks.is_large(torch.Size(size).numel(), dtype):
            tensor = absent_tensor(like)
        else:
            tensor = graded_tensor(like.filled(int(dtype.is_floating_point)), Grade.MADE_UP)
    gpu = tag_of(located)
    return (tensor if gpu is None else place(tensor, gpu)).requires_grad_(requires_grad)


def graded_tensor(tensor: Tensor, grade: int) -> Tensor:
    if (gpus := current_gpus()) is not None and not gpus.has_data:
        tensor = _loaded(tensor)
        with no_torch_function():
            marks.raise_grade(tensor, Grade(grade))
    return tensor


def _loaded(tensor: Any) -> Tensor:
    """A lazy unpickler gives objects that load their tensor when a torch function needs it."""
    return tensor if isinstance(tensor, Tensor) else torch.detach(tensor)


class _Reduced:
    def __init__(self, reduced: Any) -> None:
        self._reduced = reduced

    def __reduce__(self) -> Any:
        return self._reduced


def _reduce(reduce: Callable[..., Any], tensor: Tensor, *rest: Any) -> Any:
    with no_torch_function():
        is_plain = (gpus := current_gpus()) is not None and is_dense(tensor)
        if is_plain and marks.is_absent(tensor):
            with as_a_kernel():
                like = Geometry.of(torch.empty_like(tensor, device="meta"))
                located = torch.empty(0, device="cpu")
            located = located if (gpu := read_tag(tensor)) is None else place(located, gpu)
            geometry = like.dtype, tuple(like.size), like.strides
            return made_up_tensor, (*geometry, located, tensor.requires_grad)
        if gpus is not None and read_tag(tensor) is not None:
            gpus.wait_for_values()
        grade = marks.grade_of((tensor,)) if is_plain else Grade.REAL
    reduced = reduce(tensor, *rest)
    return (graded_tensor, (_Reduced(reduced), int(grade))) if grade else reduced


class _Reader:
    """Stands in for the reader of a file that `torch.save` wrote."""

    def __init__(self, reader: Any) -> None:
        self._reader = reader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._reader, name)

    def get_storage_from_record(self, name: str, nbytes: int, kind: Any) -> Tensor:
        dtype = sys._getframe(1).f_locals.get("dtype", torch.uint8)  # torch passes only the size
        if not marks.is_large(nbytes // dtype.itemsize, dtype):
            found: Tensor = self._reader.get_storage_from_record(name, nbytes, kind)
            return found
        with as_a_kernel():
            return absent_tensor(Geometry(torch.uint8, (nbytes,), (1,)))


def _load(load: Callable[..., Any], reader: Any, /, *args: Any, **kwargs: Any) -> Any:
    return load(reader if current_gpus() is None else _Reader(reader), *args, **kwargs)


def install(patches: Patches) -> None:
    patches.wrap(Tensor, "_reduce_ex_internal", _reduce)
    for kind in (Tensor, torch.nn.Parameter):
        ForkingPickler.register(kind, lambda tensor: _reduce(reduce_tensor, tensor))
        patches.callback(ForkingPickler.register, kind, reduce_tensor)
    patches.enter_context(torch.serialization.safe_globals([made_up_tensor, graded_tensor]))
    patches.wrap(torch.serialization, "_load", _load)

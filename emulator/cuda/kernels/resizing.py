"""Changing the size of a storage that is counted, borrowed or absent."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from emulator.cuda import marks
from emulator.cuda.devices import Gpus
from emulator.cuda.kernels.loans import prepare_to_resize
from emulator.cuda.uses import reallocate


def resize(gpus: Gpus, tensor: Tensor, size: Sequence[int], **options: Any) -> None:
    storage, elements = tensor.untyped_storage(), torch.Size(size).numel()
    before = storage.nbytes()
    needed = int((tensor.storage_offset() + elements) * tensor.itemsize)
    if needed > before:
        _prepare(gpus, storage, needed, marks.is_large(elements, tensor.dtype))
    torch.ops.aten.resize_.default._op(tensor, size, **options)
    if storage.nbytes() != before:
        reallocate(gpus, storage)


def resize_storage(
    gpus: Gpus, storage: UntypedStorage, size: int, real: Callable[[UntypedStorage, int], object]
) -> None:
    if size != storage.nbytes():
        if not _prepare(gpus, storage, size, marks.is_large(size // 8, torch.int64)):
            real(storage, size)
        reallocate(gpus, storage)


def _prepare(gpus: Gpus, storage: UntypedStorage, size: int, is_large: bool) -> bool:
    """Returns whether the storage is absent, in which case it now has the size."""
    mark = marks.find_mark(storage)
    is_absent = (mark is not None and mark.is_absent) or (is_large and not gpus.has_data)
    prepare_to_resize(gpus, storage, size)
    if is_absent:
        marks.resize_absent(storage, size)
    return is_absent

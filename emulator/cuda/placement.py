"""Which virtual GPU a tensor is on.

The tag is on the storage, so views, `.data` and parameters share their tensor's device.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

from emulator.cuda.allocations import Allocation, DeviceMemory
from emulator.cuda.devices import Gpus, current_gpus
from emulator.cuda.fake_devices import gpu_of
from emulator.cuda.pinned import PinnedBlock
from emulator.model.gpu_memory import MemoryKind
from emulator.model.source import CallSite
from emulator.runtime.call_sites import capture_site

PLAIN_TYPES = frozenset({Tensor, torch.nn.Parameter})
no_torch_function = torch._C.DisableTorchFunction

NO_TENSORS = frozenset({int, float, bool, type(None), torch.Size, torch.dtype})
_TAG = "dryrank_allocation"
_PINNED = "dryrank_is_pinned"
_untyped_storage = torch._C.TensorBase.untyped_storage
_functorch: Any = torch._C._functorch


def device_of(tensor: Tensor) -> int | None:
    """Like `tag_of`, but also infers the GPU of an untagged tensor that C++ has just created."""
    index = tag_of(tensor)
    if index is not None or (gpus := current_gpus()) is None:
        return index
    thread = gpus.thread
    if thread.op_device is not None:
        return thread.op_device
    if torch._C._current_graph_task_id() == -1 or capture_site().api is not None:
        return None
    weight = getattr(torch._C._current_autograd_node(), "variable", None)
    return thread.backward_device if weight is None else tag_of(weight)


def place(tensor: Tensor, index: int) -> Tensor:
    """Tags the tensor's storage, and so all its views."""
    gpus = current_gpus()
    assert gpus is not None, "only a rank with virtual GPUs can place a tensor"
    memory = gpus.memory(index)
    with no_torch_function():
        for storage in storages_of(tensor):
            tag_storage(storage, memory)
    return tensor


def tag_of(tensor: Tensor) -> int | None:
    """Returns the index of the tensor's GPU, or None for a CPU tensor."""
    with no_torch_function():
        return read_tag(tensor)


def read_tag(tensor: Tensor) -> int | None:
    """`tag_of`, for callers that have already disabled torch function modes."""
    storages = storages_of(tensor)
    for storage in storages:
        tag: Allocation | None = storage.__dict__.get(_TAG)
        if tag is not None:
            return tag.memory.index
    return None if storages else gpu_of(tensor.device)


def first_tag(values: Iterable[object]) -> int | None:
    with no_torch_function():
        return next((i for i in map(read_tag, tensors_among(values)) if i is not None), None)


def tag_untagged(
    gpus: Gpus, values: Iterable[object], index: int | None, site: CallSite | None = None
) -> None:
    """Places each tensor that has no tag yet on the given GPU."""
    if index is None:
        return
    memory = gpus.memory(index)
    if tensors := tensors_among(values):
        with no_torch_function():
            for tensor in tensors:
                for storage in storages_of(tensor):
                    if _TAG not in (tags := storage.__dict__):
                        tags[_TAG] = Allocation(memory, storage.nbytes(), site)


def label_storages(values: Iterable[object], kind: MemoryKind) -> None:
    with no_torch_function():
        for storage in (it for tensor in tensors_among(values) for it in storages_of(tensor)):
            if (tag := storage.__dict__.get(_TAG)) is not None:
                tag.label(kind)


def storage_device(storage: torch.UntypedStorage) -> int | None:
    tag: Allocation | None = vars(storage).get(_TAG)
    return None if tag is None else tag.memory.index


def tag_storage(storage: torch.UntypedStorage, memory: DeviceMemory, counts: bool = True) -> None:
    vars(storage)[_TAG] = Allocation(memory, storage.nbytes() if counts else 0)


def pin(tensor: Tensor) -> None:
    gpus = current_gpus()
    assert gpus is not None, "only a rank with virtual GPUs can pin a tensor"
    with no_torch_function():
        for storage in storages_of(tensor):
            vars(storage)[_PINNED] = PinnedBlock(gpus.pinned, storage.nbytes())


def is_pinned_storage(storage: torch.UntypedStorage) -> bool:
    if _PINNED in vars(storage):
        return True
    if (gpus := current_gpus()) is None or not gpus.pinned.has_registered:
        return False
    return _TAG not in vars(storage) and gpus.pinned.is_registered(storage.data_ptr())


def is_pinned(tensor: Tensor) -> bool:
    with no_torch_function():
        return any(map(is_pinned_storage, storages_of(tensor)))


def update_allocation_size(storage: torch.UntypedStorage, size: int) -> None:
    if (tag := vars(storage).get(_TAG)) is not None:
        tag.resize(size)


def storages_of(tensor: Any) -> tuple[torch.UntypedStorage, ...]:
    """Returns the storages with the tensor's values. A DTensor's are those of its local tensor."""
    if type(tensor) not in PLAIN_TYPES:
        if FakeTensor in (bases := type(tensor).__mro__):
            return ()  # its device tells its GPU
        if FunctionalTensor in bases:
            return storages_of(torch._from_functional_tensor(tensor.elem))
        if hasattr(tensor, "__tensor_flatten__"):
            parts = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
            return sum(map(storages_of, tensors_among(parts)), ())
    try:
        return (_untyped_storage(tensor),)
    except RuntimeError:
        if _functorch.is_functorch_wrapped_tensor(tensor):
            return storages_of(_functorch.get_unwrapped(tensor))
        if tensor.is_mkldnn or tensor.layout is torch.strided:
            return ()
        return storages_of(tensor._values() if tensor.is_sparse else tensor.detach().values())


def shares_storage(tensor: Tensor, others: Iterable[Tensor]) -> bool:
    with no_torch_function():
        own = storages_of(tensor)
        return any(a is b for other in others for a in storages_of(other) for b in own)


def tensors_among(values: Iterable[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if (kind := type(value)) in PLAIN_TYPES:
            found.append(value)
        elif kind in NO_TENSORS:
            continue
        elif Tensor in kind.__mro__:  # isinstance would call Parameter-like metaclasses
            found.append(value)
        elif issubclass(kind, (list, tuple)):
            found += tensors_among(value)
    return found

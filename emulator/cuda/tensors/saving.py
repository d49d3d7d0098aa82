"""Saving and loading. A file records `cuda:N` for a virtual GPU's tensor, as for a real one."""

from __future__ import annotations

from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
import torch.serialization
from torch.multiprocessing.reductions import reduce_storage

from emulator.cuda.devices import current_gpus
from emulator.cuda.placement import storage_device, tag_storage
from emulator.cuda.races import whole
from emulator.cuda.tensors.moves import as_device
from emulator.cuda.uses import read_back
from emulator.runtime.patches import Patches


def _location(locate: Callable[[Any], str], storage: Any) -> str:
    untyped = getattr(storage, "_untyped_storage", storage)
    if gpus := current_gpus():
        read_back(gpus, "torch.save", untyped, whole(untyped))
    index = storage_device(untyped)
    return locate(storage) if index is None else f"cuda:{index}"


def _restore(restore: Callable[..., Any], storage: Any, location: str) -> Any:
    if (gpus := current_gpus()) is None or not location.startswith("cuda"):
        return restore(storage, location)
    # torch's own check raises its usual error if this rank does not have that GPU.
    device = torch.serialization._validate_device(location, "cuda")
    tag_storage(storage, gpus.memory(gpus.index(device)))
    return storage


def _to(move: Callable[..., Any], storage: Any, *, device: Any, non_blocking: bool = False) -> Any:
    """Handles `storage.to`, which a `map_location` function may call."""
    if (gpus := current_gpus()) is None or as_device(device).type != "cuda":
        moved = move(storage, device=device, non_blocking=non_blocking)
        return storage.clone() if moved is storage and storage_device(moved) is not None else moved
    index = gpus.index(device)
    if storage_device(storage) != index:
        storage = storage.clone()
        tag_storage(storage, gpus.memory(index))
    return storage


def _copy(copy: Callable[..., Any], target: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Inside a function such as `deepcopy`, a new storage is about to be placed on the GPU."""
    if (gpus := current_gpus()) is None or gpus.thread.op_device is not None:
        return copy(target, *args, **kwargs)
    if gpus.has_tensors:
        gpus.queue_operators()
    with gpus.sending_to(storage_device(target)):
        return copy(target, *args, **kwargs)


def _cuda(move: Callable[..., Any], storage: Any, device: Any = None, *args: Any, **kw: Any) -> Any:
    if current_gpus() is None:
        return move(storage, device, *args, **kw)
    return storage.to(device="cuda" if device is None else device)


def _share(storage: Any) -> Any:
    """A tensor that multiprocessing passes on is on the same GPU in the other process."""
    if storage_device(storage) is not None and (gpus := current_gpus()):
        gpus.wait_for_values()
    reduced, index = reduce_storage(storage), storage_device(storage)
    return reduced if index is None else (_shared_on, (index, *reduced))


def _shared_on(index: int, rebuild: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    storage = rebuild(*args)
    if (gpus := current_gpus()) is not None:
        tag_storage(storage, gpus.memory(index), counts=False)  # it is the sender's memory
    return storage


def install(patches: Patches) -> None:
    ForkingPickler.register(torch.UntypedStorage, _share)
    patches.callback(ForkingPickler.register, torch.UntypedStorage, reduce_storage)
    patches.wrap(torch.serialization, "location_tag", _location)
    patches.wrap(torch.serialization, "default_restore_location", _restore)
    patches.wrap(torch.UntypedStorage, "to", _to)
    patches.wrap(torch.UntypedStorage, "cuda", _cuda)
    patches.wrap(torch.UntypedStorage, "copy_", _copy)

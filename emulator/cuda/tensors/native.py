"""Patches for C++ functions that bypass `GpuMode`, but create tensors or take a device."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from emulator.cuda.composites.tracers import is_dispatch_off
from emulator.cuda.devices import current_gpus
from emulator.cuda.fake_devices import fake_device, is_faking
from emulator.cuda.kernels.resizing import resize_storage
from emulator.cuda.placement import (
    first_tag,
    no_torch_function,
    tag_of,
    tag_storage,
    tag_untagged,
    tensors_among,
)
from emulator.cuda.tensors import moves
from emulator.cuda.tensors.calls import TorchFunction, run_on_args_device
from emulator.cuda.uses import read_back_tensor
from emulator.runtime.control_flow import is_traced
from emulator.runtime.patches import Patches

_REDUCER_METHODS = (
    "_get_local_used_map",
    "_run_allreduce_hook",
    "_run_comm_hook",
    "_delay_all_reduce",
)
_reducer_devices: weakref.WeakKeyDictionary[Any, int | None] = weakref.WeakKeyDictionary()
_multi_device_reducers: weakref.WeakSet[Any] = weakref.WeakSet()


def _call_on_device(
    index: int | None, call: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    if index is None or (gpus := current_gpus()) is None:
        return call(*args, **kwargs)
    gpus.queue_operators()
    with gpus.using_device(index):
        result = call(*args, **kwargs)
    tag_untagged(gpus, (result,), index)
    return result


def _call_on_args_device(call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return _call_on_device(first_tag((*args, *kwargs.values())), call, *args, **kwargs)


def _reading_directly(call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """For C++ that copies a result to the host, which here is no operator, and then reads it."""
    with gpus.reading_directly() if (gpus := current_gpus()) else contextlib.nullcontext():
        return call(*args, **kwargs)


def _unseen_by_streams(call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """TorchScript reads memory itself, and has constants that a dispatch mode cannot pass on."""
    if (gpus := current_gpus()) is None or not gpus.has_tensors:
        return call(*args, **kwargs)
    gpus.wait_for_values()
    with torch._C._DisableTorchDispatch():
        return call(*args, **kwargs)


def _to_number(convert: Callable[[Any], Any], tensor: Any) -> Any:
    """torch makes a tensor from a list of tensors with the dispatch mode off."""
    if is_dispatch_off() and (gpus := current_gpus()) and gpus.has_tensors:
        read_back_tensor(gpus, "a conversion to a number", tensor)
    return convert(tensor)


def _new_reducer(init: Callable[..., None], reducer: Any, /, *args: Any, **kwargs: Any) -> None:
    init(reducer, *args, **kwargs)
    _reducer_devices[reducer] = first_tag(args[:1])
    if len(set(map(tag_of, tensors_among(args[:1])))) > 1:
        _multi_device_reducers.add(reducer)


def _call_on_reducer_device(call: Callable[..., Any], reducer: Any, /, *args: Any) -> Any:
    return _call_on_device(_reducer_devices.get(reducer), call, reducer, *args)


def _rebuild_buckets(rebuild: Callable[..., Any], reducer: Any) -> Any:
    """C++ sees one device, and would put the gradients of several in one bucket."""
    return reducer not in _multi_device_reducers and _call_on_reducer_device(rebuild, reducer)


def _call_on_bucket_device(call: Callable[..., Any], bucket: Any) -> Any:
    return _call_on_device(first_tag(bucket.parameters()), call, bucket)


def _assign_buckets(assign: Callable[..., Any], tensors: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Splits DDP's buckets, so that each holds the gradients of one device."""
    buckets, limits = assign(tensors, *args, **kwargs)
    if len(args) > 2 or "tensor_indices" in kwargs:
        return buckets, limits
    parts: dict[tuple[int, int | None], list[int]] = {}
    for number, bucket in enumerate(buckets):
        for member in bucket:
            parts.setdefault((number, tag_of(tensors[member])), []).append(member)
    return list(parts.values()), [limits[number] for number, _ in parts]


def _barrier(barrier: Callable[..., Any], group: Any, /, *args: Any, **kwargs: Any) -> Any:
    """C++ makes a tensor on the device that the options name, to choose the backend with."""
    options = args[0] if args else kwargs.get("opts")
    gpus = current_gpus()
    if gpus is None or not isinstance(options, dist.BarrierOptions):
        return barrier(group, *args, **kwargs)
    device, options.device = options.device, moves.CPU
    try:
        with gpus.in_a_backend():
            index = gpus.index(device) if device is not None and device.type == "cuda" else None
            return _call_on_device(index, barrier, group, options)
    finally:
        options.device = device


def _group_by_device(group: Callable[..., Any], lists: Any, with_indices: bool = False) -> Any:
    gpus = current_gpus()
    if gpus is None or not gpus.has_tensors:
        return group(lists, with_indices)
    grouped: dict[Any, Any] = {}
    for (device, dtype), (columns, indices) in group(lists, True).items():
        for row, tensor in enumerate(columns[0]):
            index = tag_of(tensor)
            key = device if index is None else moves.as_device(index), dtype
            if key not in grouped:
                grouped[key] = [[] for _ in columns], []
            for column, kept in zip(columns, grouped[key][0], strict=True):
                kept += column[row : row + 1]
            if with_indices:
                grouped[key][1].append(indices[row])
    return grouped


def _make_wrapper(make: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    at = next((at for at, it in enumerate(args) if isinstance(it, torch.device)), None)
    gpus, device = current_gpus(), kwargs.get("device") if at is None else args[at]
    if gpus is None or device is None or (device := moves.as_device(device)).type != "cuda":
        return make(*args, **kwargs)
    real = fake_device(gpus.index(device)) if is_faking() else moves.CPU
    if at is None:
        kwargs["device"] = real
    with no_torch_function():
        wrapper = make(*(real if i == at else it for i, it in enumerate(args)), **kwargs)
    if not hasattr(wrapper, "__tensor_flatten__"):  # otherwise its inner tensors place it
        with no_torch_function():
            tag_storage(wrapper.untyped_storage(), gpus.memory(gpus.index(device)), counts=False)
    return wrapper


def _new_tensor(new: Callable[..., Any], kind: type, /, *args: Any, **kwargs: Any) -> Any:
    """A dispatch mode would give the new tensor a Python object before it has its subclass."""
    is_seen = kind is torch.Tensor or current_gpus() is None or is_traced()
    with contextlib.nullcontext() if is_seen else torch._C._DisableTorchDispatch():
        return new(kind, *args, **kwargs)


def _is_reduce_op_getter(script: Any) -> bool:
    """Whether this is `ReduceOp.op`, which the c10d kernels call and which touches no tensor."""
    return bool(script.name == "op") and "c10d.ReduceOp" in str(script.schema)


def _run_script(run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if (gpus := current_gpus()) is None or _is_reduce_op_getter(args[0]):
        return run(*args, **kwargs)
    return run_on_args_device(
        gpus, TorchFunction(functools.partial(_unseen_by_streams, run), "TorchScript"), args, kwargs
    )


def _resize_storage(resize: Callable[..., Any], storage: Any, size: int) -> Any:
    if (gpus := current_gpus()) is None or not isinstance(size, int) or size < 0:
        return resize(storage, size)
    resize_storage(gpus, storage, size, resize)
    return storage


def install(patches: Patches) -> None:
    for name in ("_broadcast_coalesced", "_verify_params_across_processes"):
        patches.wrap(dist, name, _call_on_args_device)
    patches.wrap(dist, "_compute_bucket_assignment_by_size", _assign_buckets)
    patches.wrap(dist.Reducer, "__init__", _new_reducer)
    patches.wrap(dist.Reducer, "_rebuild_buckets", _rebuild_buckets)
    patches.wrap(dist.Reducer, "_rebuild_buckets", _reading_directly)
    patches.wrap(dist, "_verify_params_across_processes", _reading_directly)
    for name in _REDUCER_METHODS:
        patches.wrap(dist.Reducer, name, _call_on_reducer_device)
    for name in ("buffer", "gradients"):
        patches.wrap(dist.GradBucket, name, _call_on_bucket_device)
    patches.wrap(dist.ProcessGroup, "barrier", _barrier)
    patches.wrap(torch._C, "_group_tensors_by_device_and_dtype", _group_by_device)
    patches.wrap(torch.Tensor, "_make_wrapper_subclass", _make_wrapper)
    maker = vars(torch.Tensor)["_make_wrapper_subclass"]
    patches.set(torch.Tensor, "_make_wrapper_subclass", staticmethod(maker))
    patches.wrap(torch.Tensor, "__new__", _new_tensor)
    for kind in (torch._C.ScriptFunction, torch._C.ScriptMethod):
        patches.wrap(kind, "__call__", _run_script)
    for name in ("save", "save_to_buffer"):
        patches.wrap(torch._C.ScriptModule, name, _unseen_by_streams)
    for name in ("__bool__", "__complex__", "__float__", "__index__", "__int__"):
        patches.wrap(torch.Tensor, name, _to_number)
    patches.wrap(torch.UntypedStorage, "resize_", _resize_storage)

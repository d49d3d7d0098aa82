"""Handlers for functions that take a device: factories, `.to()`, `.cuda()` and the like."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor

from emulator.cuda import large_tensors
from emulator.cuda.devices import Gpus
from emulator.cuda.fake_devices import as_seen, fake_device
from emulator.cuda.placement import is_pinned, pin, tag_of, tag_untagged
from emulator.cuda.tensors.calls import (
    Args,
    Kwargs,
    TorchFunction,
    move_gradient_back,
    run_on_args_device,
    run_on_cpu,
    run_on_gpu,
)
from emulator.runtime.control_flow import is_traced

CPU = torch.device("cpu")
_TO = TorchFunction.of(Tensor.to)
_MAY_SHARE = frozenset({"as_tensor", "asarray"})
_FROM_PYTHON = _MAY_SHARE | {"tensor"}
_SPARSE_FACTORIES = frozenset({"sparse_coo_tensor", "sparse_csr_tensor", "sparse_csc_tensor"})


def _is_index(value: object) -> bool:
    return isinstance(value, (int, np.integer)) and not isinstance(value, bool)


def as_device(device: Any) -> torch.device:
    """Reads a bare index as a CUDA device. torch's C++ would find no accelerator for it."""
    if isinstance(device, torch.device):
        return device
    return torch.device("cuda", int(device)) if _is_index(device) else torch.device(device)


def _destination(gpus: Gpus, device: Any, is_fake: bool) -> tuple[torch.device, int | None]:
    """Returns the real device that holds the data, and the index of the virtual GPU, if any."""
    named = as_seen(as_device(device))
    if named.type != "cuda":
        return named, None
    index = gpus.index(named)
    return fake_device(index) if is_fake or is_traced() else CPU, index


def run_with_device(gpus: Gpus, call: TorchFunction, args: Args, kwargs: Kwargs) -> Any:
    """Handles any function that was called with `device=` or `pin_memory=`."""
    if kwargs.get("pin_memory"):
        return _pinned(run_with_device(gpus, call, args, kwargs | {"pin_memory": False}))
    if (device := kwargs.get("device")) is None:
        return run_on_args_device(gpus, call, args, kwargs)
    real, index = _destination(gpus, device, bool(args) and isinstance(args[0], FakeTensor))
    if call.name in _MAY_SHARE and args:
        if isinstance(args[0], Tensor):
            args = (_move(gpus, args[0], device, {}), *args[1:])
        elif index is not None:
            args = (call.func(args[0], dtype=kwargs.get("dtype"), device=CPU).clone(), *args[1:])
    elif call.name in _SPARSE_FACTORIES:
        args = tuple(_move(gpus, a, device, {}) if isinstance(a, Tensor) else a for a in args)
    with gpus.sending_to(index):
        if index is None:
            return run_on_cpu(call, args, kwargs)
        result = run_on_gpu(gpus, index, call, args, kwargs | {"device": real})
    tag_untagged(gpus, (result,), index)
    is_from_python = call.name in _FROM_PYTHON and not (args and isinstance(args[0], Tensor))
    if is_from_python and gpus.has_queues and not (gpus.is_capturing or is_traced()):
        gpus.current_stream(index).synchronize()  # it is a blocking copy from the host
    return result


def _move(gpus: Gpus, tensor: Tensor, device: Any, options: Kwargs) -> Tensor:
    source, (real, index) = (
        tag_of(tensor),
        _destination(gpus, device, isinstance(tensor, FakeTensor)),
    )
    options = options | {"device": real}
    if source != index:
        options["copy"] = True
        if index is not None:
            large_tensors.check_result_fits(gpus, index, "clone", (tensor,), options)
    device_index = source if index is None else index
    if device_index is None:
        return Tensor.to(tensor, **options)  # the caller may be a subclass's own `to`
    with gpus.sending_to(index):
        moved: Tensor = run_on_gpu(gpus, device_index, _TO, (tensor,), options)
    tag_untagged(gpus, (moved,), index)
    if source != index:
        move_gradient_back(moved, source)
    return moved


def _to(gpus: Gpus, call: TorchFunction, args: Args, kwargs: Kwargs) -> Any:
    tensor, *rest = args
    options = dict(kwargs)
    other = options.pop("other", None) if "other" in options else options.pop("tensor", None)
    if rest and isinstance(rest[0], Tensor):
        other = rest.pop(0)
    if other is not None:
        rest = [apparent_device(other), other.dtype, *rest]
    if rest and not isinstance(rest[0], torch.dtype):
        options.update(zip(("device", "dtype", "non_blocking", "copy"), rest, strict=False))
    if (device := options.pop("device", None)) is None:
        return run_on_args_device(gpus, call, args, kwargs)
    return _move(gpus, tensor, device, options)


def run_operator(gpus: Gpus, call: TorchFunction, args: Args, kwargs: Kwargs) -> Any:
    """Handles an overload with a `device`, which a traced graph may pass by position."""
    names = [it.name for it in call.func._schema.arguments]  # type: ignore[attr-defined]
    at = names.index("device")
    args, kwargs = args[:at], dict(zip(names[at:], args[at:], strict=False)) | kwargs
    if call.name != "to":
        return run_with_device(gpus, call, args, kwargs)
    taken = {k: v for k, v in kwargs.items() if v is not None and k not in ("layout", "pin_memory")}
    return _to(gpus, _TO, args, taken)


def _cuda(gpus: Gpus, call: TorchFunction, args: Args, kwargs: Kwargs) -> Any:
    options = dict(zip(("device", "non_blocking"), args[1:], strict=False)) | kwargs
    device = options.pop("device", None)
    device = as_device("cuda" if device is None else device)
    if device.type != "cuda":
        raise RuntimeError("Invalid device, must be cuda device")
    return _move(gpus, args[0], device, options)


def _cpu(gpus: Gpus, call: TorchFunction, args: Args, kwargs: Kwargs) -> Any:
    if tag_of(args[0]) is None:
        return call.func(*args, **kwargs)
    return _move(gpus, args[0], CPU, kwargs)


def _type_as(gpus: Gpus, call: TorchFunction, args: Args, kwargs: Kwargs) -> Any:
    tensor, other = *args, *kwargs.values()
    return _move(gpus, tensor, apparent_device(other), {"dtype": other.dtype})


def _type(gpus: Gpus, call: TorchFunction, args: Args, kwargs: Kwargs) -> Any:
    tensor, index = args[0], tag_of(args[0])
    wanted = args[1] if len(args) > 1 else kwargs.get("dtype")
    if wanted is None:
        name = call.func(tensor)
        return name if index is None else name.replace("torch.", "torch.cuda.")
    if isinstance(wanted, torch.dtype):
        return run_on_args_device(gpus, call, args, kwargs)
    name = wanted if isinstance(wanted, str) else f"{wanted.__module__}.{wanted.__name__}"
    if name.startswith("torch.cuda."):
        dtype = operator.attrgetter(name.removeprefix("torch.cuda."))(torch).dtype
        return _move(gpus, tensor, "cuda" if index is None else index, {"dtype": dtype})
    return call.func(tensor if index is None else _move(gpus, tensor, CPU, {}), *args[1:], **kwargs)


def apparent_device(tensor: Tensor) -> torch.device:
    index = tag_of(tensor)
    return tensor.device if index is None else torch.device("cuda", index)


def _device(gpus: Gpus, call: TorchFunction, args: Args, kwargs: Kwargs) -> Any:
    given = *args, *kwargs.values()
    return as_device(given[0]) if len(given) == 1 else call.func(*args, **kwargs)


def _parse_to(gpus: Gpus, call: TorchFunction, args: Args, kwargs: Kwargs) -> Any:
    """Module.to reads its arguments with this."""
    if args and isinstance(args[0], Tensor):
        args = apparent_device(args[0]), args[0].dtype, *args[1:]
    elif args and _is_index(args[0]):
        args = as_device(args[0]), *args[1:]
    elif _is_index(kwargs.get("device")):
        kwargs = kwargs | {"device": as_device(kwargs["device"])}
    return call.func(*args, **kwargs)


def _pinned(tensor: Tensor) -> Tensor:
    if tag_of(tensor) is not None:
        raise RuntimeError("Only dense CPU tensors can be pinned")
    pin(tensor)
    return tensor


def _is_pinned(gpus: Gpus, call: TorchFunction, args: Args, kwargs: Kwargs) -> bool:
    return is_pinned(args[0])


def _pin_memory(gpus: Gpus, call: TorchFunction, args: Args, kwargs: Kwargs) -> Any:
    tensor = args[0]
    if tag_of(tensor) is not None:
        name = tensor.type().replace("torch.", "torch.cuda.")
        raise RuntimeError(f"cannot pin '{name}' only dense CPU tensors can be pinned")
    return tensor if _is_pinned(gpus, call, args, kwargs) else _pinned(tensor.clone())


HANDLERS: dict[str, Callable[[Gpus, TorchFunction, Args, Kwargs], Any]] = {
    "to": _to,
    "cuda": _cuda,
    "cpu": _cpu,
    "type": _type,
    "type_as": _type_as,
    "device": _device,
    "_parse_to": _parse_to,
    "pin_memory": _pin_memory,
    "is_pinned": _is_pinned,
}

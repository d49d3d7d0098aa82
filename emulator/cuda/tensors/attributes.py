"""Handlers for tensor attributes and methods that depend on the device, such as `.is_cuda`."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import Any

import torch

from emulator.cuda.devices import Gpus, call_in_gpu_mode
from emulator.cuda.placement import tag_of, tag_untagged
from emulator.cuda.tensors.calls import Args, Kwargs, TorchFunction, device_name, run_on_args_device
from emulator.cuda.uses import read_back_tensor, record_stream

Handler = Callable[[Gpus, TorchFunction, Args, Kwargs], Any]

# The suffixes that follow the values in a tensor's repr. The device goes before them.
_REPR_SUFFIXES = re.compile(r"(,\s+(size|dtype|layout|grad_fn|requires_grad)=.*)?\)$", re.DOTALL)


@functools.cache
def _cuda(index: int) -> torch.device:
    return torch.device("cuda", index)


def _if_on_gpu(value_for: Callable[[int], object]) -> Handler:
    def handler(gpus: Gpus, call: TorchFunction, args: Args, kwargs: Kwargs) -> Any:
        index = tag_of(args[0]) if gpus.has_tensors else None
        return call.func(*args, **kwargs) if index is None else value_for(index)

    return handler


def _no_numpy(index: int) -> None:
    raise TypeError(
        f"can't convert cuda:{index} device type tensor to numpy. "
        "Use Tensor.cpu() to copy the tensor to host memory first."
    )


def pass_through(gpus: Gpus, call: TorchFunction, args: Args, kwargs: Kwargs) -> Any:
    return call.func(*args, **kwargs)


def _numpy(gpus: Gpus, call: TorchFunction, args: Args, kwargs: Kwargs) -> Any:
    if (index := tag_of(args[0])) is None:
        return _read_by_the_host(gpus, call, args, kwargs)
    if not kwargs.get("force"):
        _no_numpy(index)
    return _read_by_the_host(gpus, call, args, kwargs).copy()


def _read_by_the_host(gpus: Gpus, call: TorchFunction, args: Args, kwargs: Kwargs) -> Any:
    """For a function that reads a tensor's memory without any operator."""
    if gpus.has_tensors:
        read_back_tensor(gpus, call.name.strip("_"), args[0])
    return call.func(*args, **kwargs)


def _record_stream(gpus: Gpus, call: TorchFunction, args: Args, kwargs: Kwargs) -> None:
    tensor, stream = *args, *kwargs.values()
    if tag_of(tensor) is None:
        call.func(tensor, stream)
    record_stream(gpus, tensor, stream)


def _repr(gpus: Gpus, call: TorchFunction, args: Args, kwargs: Kwargs) -> Any:
    text = _read_by_the_host(gpus, call, args, kwargs)
    if (index := tag_of(args[0])) is None or not (suffixes := _REPR_SUFFIXES.search(text)):
        return text
    return f"{text[: suffixes.start()]}, device='cuda:{index}'{suffixes[0]}"


def _grad(gpus: Gpus, call: TorchFunction, args: Args, kwargs: Kwargs) -> Any:
    gradient = call.func(*args)
    if gradient is not None and gpus.has_tensors and tag_of(gradient) is None:
        tag_untagged(gpus, (gradient,), tag_of(args[0]))
    return gradient


def _set_grad(gpus: Gpus, call: TorchFunction, args: Args, kwargs: Kwargs) -> Any:
    tensor, gradient = args
    if isinstance(gradient, torch.Tensor) and torch._C._current_graph_task_id() == -1:
        expected, actual = device_name(tag_of(tensor)), device_name(tag_of(gradient))
        if expected != actual:
            raise RuntimeError(
                f"attempting to assign a gradient with device type '{actual}' to a tensor with "
                f"device type '{expected}'. Please ensure that the gradient and the tensor are on "
                "the same device"
            )
    return call.func(*args)


def _register_hook(gpus: Gpus, call: TorchFunction, args: Args, kwargs: Kwargs) -> Any:
    tensor, hook = *args, *kwargs.values()
    if (index := tag_of(tensor)) is None:
        return call.func(tensor, hook)

    @functools.wraps(hook)
    def tagging_hook(gradient: torch.Tensor) -> Any:
        tag_untagged(gpus, (gradient,), index)
        return hook(gradient)

    return call.func(tensor, tagging_hook)


def _pack_sequence(gpus: Gpus, call: TorchFunction, args: Args, kwargs: Kwargs) -> Any:
    """The batch sizes stay on the CPU."""
    with gpus.sending_to(None):
        data, sizes = call.func(*args, **kwargs)
    tag_untagged(gpus, (data,), tag_of(args[0]))
    return data, sizes


def _dlpack(gpus: Gpus, call: TorchFunction, args: Args, kwargs: Kwargs) -> Any:
    if tag_of(args[0]) is not None:
        gpus.rank.refuse("handing a GPU's tensor to another library (DLPack)")
    return call.func(*args, **kwargs)


def _format(gpus: Gpus, call: TorchFunction, args: Args, kwargs: Kwargs) -> Any:
    """Only a scalar is read here. The rest go to their repr, where a subclass may first wait."""
    tensor = args[0]
    if tag_of(tensor) is None or (type(tensor) is torch.Tensor and tensor.dim() == 0):
        return _read_by_the_host(gpus, call, args, kwargs)
    return call_in_gpu_mode(object.__format__, *args)


def _set(gpus: Gpus, call: TorchFunction, args: Args, kwargs: Kwargs) -> Any:
    """`set_(storage)` takes the storage's device, and a bare `set_()` keeps the old device."""
    handler = pass_through if len(args) > 1 or kwargs else run_on_args_device
    return handler(gpus, call, args, kwargs)


# The functions that read a tensor's memory with no operator to show it.
READ_MEMORY_DIRECTLY: dict[str, Handler] = {
    "__array__": _numpy,
    "numpy": _numpy,
    "tolist": _read_by_the_host,
    "__dlpack__": _dlpack,
    "__repr__": _repr,
    "__format__": _format,
}
HANDLERS: dict[str, Handler] = {
    "get device": _if_on_gpu(_cuda),
    "get is_cuda": _if_on_gpu(lambda _: True),
    "get is_cpu": _if_on_gpu(lambda _: False),
    "get_device": _if_on_gpu(int),
    "record_stream": _record_stream,
    **READ_MEMORY_DIRECTLY,
    "get grad": _grad,
    "get _grad": _grad,
    "set grad": _set_grad,
    "register_hook": _register_hook,
    "set_": _set,
    "_pack_padded_sequence": _pack_sequence,
    "_pad_packed_sequence": _pack_sequence,
    # These create no tensor, or their results are tagged elsewhere.
    **dict.fromkeys(("backward", "grad", "set data", "set _grad", "__reduce_ex__"), pass_through),
    **dict.fromkeys(("size", "dim", "numel", "stride", "is_contiguous", "__len__"), pass_through),
    **dict.fromkeys(
        ("is_floating_point", "is_complex", "is_inference", "untyped_storage", "__hash__"),
        pass_through,
    ),
}

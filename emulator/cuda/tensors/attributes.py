"""What a tensor on a virtual GPU says of itself, and what it declines to do."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import Any

import torch

from emulator.cuda.devices import Gpus
from emulator.cuda.tensors.calls import Args, Call, Kwargs, device_name, ordinary
from emulator.cuda.tensors.placement import claim, tag_of

Handler = Callable[[Gpus, Call, Args, Kwargs], Any]

# The device comes first among the notes that follow the values.
_NOTES = re.compile(r"(,\s+(size|dtype|layout|grad_fn|requires_grad)=.*)?\)$", re.DOTALL)


@functools.cache
def _cuda(index: int) -> torch.device:
    return torch.device("cuda", index)


def _on_a_gpu(answer: Callable[[int], object]) -> Handler:
    def handler(gpus: Gpus, call: Call, args: Args, kwargs: Kwargs) -> Any:
        index = tag_of(args[0]) if gpus.has_tensors else None
        return call.func(*args, **kwargs) if index is None else answer(index)

    return handler


def _no_numpy(index: int) -> None:
    raise TypeError(
        f"can't convert cuda:{index} device type tensor to numpy. "
        "Use Tensor.cpu() to copy the tensor to host memory first."
    )


def as_it_is(gpus: Gpus, call: Call, args: Args, kwargs: Kwargs) -> Any:
    return call.func(*args, **kwargs)


def _numpy(gpus: Gpus, call: Call, args: Args, kwargs: Kwargs) -> Any:
    if (index := tag_of(args[0])) is None:
        return call.func(*args, **kwargs)
    return call.func(*args, **kwargs).copy() if kwargs.get("force") else _no_numpy(index)


def _tolist(gpus: Gpus, call: Call, args: Args, kwargs: Kwargs) -> Any:
    if gpus.is_capturing and tag_of(args[0]) is not None:
        gpus.forbid_in_capture()
    return call.func(*args, **kwargs)


def _repr(gpus: Gpus, call: Call, args: Args, kwargs: Kwargs) -> Any:
    text = call.func(*args, **kwargs)
    if (index := tag_of(args[0])) is None or not (notes := _NOTES.search(text)):
        return text
    return f"{text[: notes.start()]}, device='cuda:{index}'{notes[0]}"


def _grad(gpus: Gpus, call: Call, args: Args, kwargs: Kwargs) -> Any:
    gradient = call.func(*args)
    if gradient is not None and gpus.has_tensors:
        claim(gpus, (gradient,), tag_of(args[0]))
    return gradient


def _set_grad(gpus: Gpus, call: Call, args: Args, kwargs: Kwargs) -> Any:
    tensor, gradient = args
    if isinstance(gradient, torch.Tensor) and torch._C._current_graph_task_id() == -1:
        own, given = device_name(tag_of(tensor)), device_name(tag_of(gradient))
        if own != given:
            raise RuntimeError(
                f"attempting to assign a gradient with device type '{given}' to a tensor with "
                f"device type '{own}'. Please ensure that the gradient and the tensor are on the "
                "same device"
            )
    return call.func(*args)


def _register_hook(gpus: Gpus, call: Call, args: Args, kwargs: Kwargs) -> Any:
    tensor, hook = *args, *kwargs.values()
    if (index := tag_of(tensor)) is None:
        return call.func(tensor, hook)

    @functools.wraps(hook)
    def placing(gradient: torch.Tensor) -> Any:
        claim(gpus, (gradient,), index)
        return hook(gradient)

    return call.func(tensor, placing)


def _pack_sequence(gpus: Gpus, call: Call, args: Args, kwargs: Kwargs) -> Any:
    """The batch sizes stay on the CPU."""
    data, sizes = call.func(*args, **kwargs)
    claim(gpus, (data,), tag_of(args[0]))
    return data, sizes


def _outside_torch(gpus: Gpus, call: Call, args: Args, kwargs: Kwargs) -> Any:
    if tag_of(args[0]) is not None:
        gpus.rank.refuse("handing a GPU's tensor to another library (DLPack)")
    return call.func(*args, **kwargs)


def _format(gpus: Gpus, call: Call, args: Args, kwargs: Kwargs) -> Any:
    text = call.func(*args, **kwargs)
    is_repr = text.startswith(("tensor(", "Parameter containing"))
    return _repr(gpus, call._replace(func=repr), args[:1], {}) if is_repr else text


def _set(gpus: Gpus, call: Call, args: Args, kwargs: Kwargs) -> Any:
    """The tensor takes on the device of its new storage. An empty one is where the old one was."""
    return (as_it_is if len(args) > 1 or kwargs else ordinary)(gpus, call, args, kwargs)


HANDLERS: dict[str, Handler] = {
    "get device": _on_a_gpu(_cuda),
    "get is_cuda": _on_a_gpu(lambda _: True),
    "get is_cpu": _on_a_gpu(lambda _: False),
    "get_device": _on_a_gpu(int),
    "record_stream": _on_a_gpu(lambda _: None),
    "__array__": _on_a_gpu(_no_numpy),
    "numpy": _numpy,
    "tolist": _tolist,
    "__dlpack__": _outside_torch,
    "__repr__": _repr,
    "__format__": _format,
    "get grad": _grad,
    "get _grad": _grad,
    "set grad": _set_grad,
    "register_hook": _register_hook,
    "set_": _set,
    "_pack_padded_sequence": _pack_sequence,
    "_pad_packed_sequence": _pack_sequence,
    # These make no tensor, or see to its place themselves.
    **dict.fromkeys(("backward", "grad", "set data", "set _grad", "__reduce_ex__"), as_it_is),
    **dict.fromkeys(("size", "dim", "numel", "stride", "is_contiguous", "__len__"), as_it_is),
    **dict.fromkeys(("is_floating_point", "is_complex", "untyped_storage", "__hash__"), as_it_is),
}

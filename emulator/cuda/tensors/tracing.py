"""Patches through which fake tensors, and the graphs traced with them, keep their GPUs."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorConverter
from torch._subclasses.meta_utils import MetaTensorDescriber
from torch.fx.node import map_aggregate

from emulator.cuda.devices import HOST, current_gpus
from emulator.cuda.fake_devices import as_seen, fake_device
from emulator.cuda.placement import tag_of, tag_untagged
from emulator.runtime.function_modes import all_modes
from emulator.runtime.patches import Patches

_DEVICE = vars(FakeTensor)["device"]


def _device(tensor: FakeTensor) -> Any:
    """It is a property in Python, so no function mode hears of it."""
    gpus, device = current_gpus(), _DEVICE.fget(tensor)
    is_seen = gpus and torch._C._is_torch_function_mode_enabled() and gpus.mode in all_modes()
    return as_seen(device) if is_seen else device


def _new(new: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if (gpus := current_gpus()) is None:
        return new(*args, **kwargs)

    def hidden(value: Any) -> Any:
        if isinstance(value, (str, torch.device)) and torch.device(value).type == "cuda":
            return fake_device(gpus.index(torch.device(value)))
        return value

    return new(*map(hidden, args), **{name: hidden(value) for name, value in kwargs.items()})


def _describe(describe: Callable[..., Any], describer: Any, tensor: Any, **options: Any) -> Any:
    """A real tensor may be made fake within a call, where it looks like a CPU tensor."""
    description = describe(describer, tensor, **options)
    if (index := tag_of(tensor)) is None:
        return description
    return dataclasses.replace(description, device=fake_device(index))


def _from_real(convert: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """torch computes small constants for real, out of the dispatch mode's sight."""
    gpus = current_gpus()
    if gpus and kwargs.get("make_constant") and gpus.thread.destination != HOST:
        tag_untagged(gpus, args, gpus.thread.op_device)
    return convert(*args, **kwargs)


def _create_node(create: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    node = create(*args, **kwargs)
    node.args, node.kwargs = map_aggregate((node.args, node.kwargs), as_seen)
    return node


def install(patches: Patches) -> None:
    patches.set(FakeTensor, "device", _DEVICE.getter(_device))
    patches.wrap(FakeTensor, "__new__", _new)
    patches.wrap(FakeTensorConverter, "from_real_tensor", _from_real)
    patches.wrap(MetaTensorDescriber, "describe_tensor", _describe)
    patches.wrap(torch.fx.Graph, "create_node", _create_node)

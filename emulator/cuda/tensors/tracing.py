"""Patches through which fake tensors, and the graphs traced with them, keep their GPUs."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorConverter, FakeTensorMode
from torch._subclasses.meta_utils import MetaTensorDescriber
from torch.fx.node import map_aggregate

from emulator.cuda.devices import HOST, current_gpus
from emulator.cuda.fake_devices import WITHOUT_GPUS, as_seen, fake_device, gpu_of
from emulator.cuda.placement import tag_of, tag_untagged
from emulator.model.source import Origin, origin
from emulator.runtime.function_modes import all_modes
from emulator.runtime.import_hooks import once_imported
from emulator.runtime.patches import Patches

_DEVICE = vars(FakeTensor)["device"]


def _device(tensor: FakeTensor) -> Any:
    """It is a property in Python, so no function mode hears of it."""
    gpus, device = current_gpus(), _DEVICE.fget(tensor)
    is_seen = gpus and torch._C._is_torch_function_mode_enabled() and gpus.mode in all_modes()
    return as_seen(device) if is_seen else device


def _new_mode(init: Callable[..., None], mode: Any, /, *args: Any, **kwargs: Any) -> None:
    """A tracer that torch starts within a call takes that call's tensors for the CPU's."""
    init(mode, *args, **kwargs)
    if (gpus := current_gpus()) and gpus.thread.op_device is not None:
        setattr(mode, WITHOUT_GPUS, True)


def _new_tensor(new: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if (gpus := current_gpus()) is None:
        return new(*args, **kwargs)
    mode = next((it for it in (*args, *kwargs.values()) if isinstance(it, FakeTensorMode)), None)

    def hidden(value: Any) -> Any:
        device = as_seen(torch.device(value)) if isinstance(value, (str, torch.device)) else None
        if device is None or device.type != "cuda":
            return value
        gpus.has_tensors = True
        return fake_device(gpus.index(device), mode)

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


def _device_hint(hint: Callable[..., str], tensor: Any, *args: Any, **kwargs: Any) -> str:
    """A few operators' shapes and dtypes depend on the kind of device."""
    return (
        "cuda"
        if isinstance(tensor, FakeTensor) and gpu_of(tensor.fake_device) is not None
        else hint(tensor, *args, **kwargs)
    )


def _create_node(create: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    node = create(*args, **kwargs)
    node.args, node.kwargs = map_aggregate((node.args, node.kwargs), as_seen)
    return node


def _export(export: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Exporting sets torch's globals, so a rank on a thread must not wait in the midst of it."""
    if (gpus := current_gpus()) is None:
        return export(*args, **kwargs)
    gpus.wait_for_values()
    try:
        return export(*args, **kwargs)
    except Exception as error:
        traced = getattr(error, "real_stack", None) or ()  # the frames that Dynamo was reading
        if any(origin(frame.filename) is Origin.DRYRANK for frame in traced):
            gpus.rank.refuse("torch.export with strict=True, which traces into the virtual GPUs")
        raise


def _patch_export(patches: Patches, module: Any) -> None:
    patches.wrap(module, "_export", _export)


def install(patches: Patches) -> None:
    patches.set(FakeTensor, "device", _DEVICE.getter(_device))
    patches.wrap(FakeTensor, "__new__", _new_tensor)
    patches.wrap(FakeTensorMode, "__init__", _new_mode)
    patches.wrap(FakeTensorConverter, "from_real_tensor", _from_real)
    patches.wrap(MetaTensorDescriber, "describe_tensor", _describe)
    patches.wrap(torch._meta_registrations, "device_hint", _device_hint)
    patches.wrap(torch.fx.Graph, "create_node", _create_node)
    once_imported(patches, "torch.export._trace", _patch_export)

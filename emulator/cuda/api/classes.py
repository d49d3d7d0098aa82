"""The classes of `torch.cuda` and `torch.accelerator`, and what a rank gets when it calls one."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import torch

from emulator.cuda import graphs, refusals
from emulator.cuda.api.declared import declared_functions
from emulator.cuda.api.properties import DeviceProperties
from emulator.cuda.devices import Gpus
from emulator.cuda.generators import Generator
from emulator.cuda.placement import tag_of
from emulator.cuda.stand_ins import (
    Override,
    absent,
    class_stand_in,
    function_stand_in,
    with_originals,
)
from emulator.cuda.streams import CUDA_TYPE, Event, Stream
from emulator.cuda.tensors import moves
from emulator.runtime.patches import Patches

_TENSOR_TYPES = (
    *("Float", "Double", "Half", "BFloat16"),
    *("Long", "Int", "Short", "Char", "Byte", "Bool"),
)


def _is_gpu(device: Any) -> bool:
    return device is None or moves.as_device(device).type == "cuda"


def _new_cuda_stream(
    gpus: Gpus,
    device: Any = None,
    priority: int = 0,
    *,
    stream_id: int = 0,
    device_index: int = 0,
    device_type: int = 0,
    stream_ptr: int | None = None,
) -> Stream:
    if stream_id or device_index or device_type:
        return gpus.stream_numbered(stream_id, device_index)
    if stream_ptr is not None:
        return gpus.stream_numbered(stream_ptr, device)
    return gpus.stream_from_pool(device, priority)


def _new_external_stream(gpus: Gpus, stream_ptr: int, device: Any = None, **rest: int) -> Stream:
    return _new_cuda_stream(gpus, device, stream_ptr=stream_ptr, **rest)


def _new_stream(gpus: Gpus, *args: Any, priority: int = 0, **kwargs: Any) -> Stream | None:
    """torch takes either a device, or the three numbers of a stream that exists."""
    if len(args) + len(kwargs) > 1:
        ids = dict(zip(("stream_id", "device_index", "device_type"), args, strict=False)) | kwargs
        return _new_cuda_stream(gpus, **ids) if ids.get("device_type") == CUDA_TYPE else None
    device = args[0] if args else kwargs.get("device")
    return gpus.stream_from_pool(device, priority) if _is_gpu(device) else None


def _new_cuda_event(
    gpus: Gpus,
    enable_timing: bool = False,
    blocking: bool = False,
    interprocess: bool = False,
    external: bool = False,
) -> Event:
    return Event(gpus, enable_timing)


def _new_event(gpus: Gpus, device: Any = None, **options: bool) -> Event | None:
    return _new_cuda_event(gpus, **options) if _is_gpu(device) else None


def _new_generator(gpus: Gpus, device: Any = "cpu") -> Generator | None:
    is_for_a_gpu = device is not None and _is_gpu(device)
    return Generator(gpus.index(device)) if is_for_a_gpu else None


def _new_tensor(tensor_type: Any, gpus: Gpus, *args: Any, device: Any = None) -> Any:
    return tensor_type(*args).cuda(device)


def _is_tensor(tensor_type: Any, value: object) -> bool:
    return isinstance(value, tensor_type) and tag_of(value) is not None


# By their paths within `torch`: how to make an instance, and its class.
_OF_ANY_DEVICE: dict[str, tuple[Override, type]] = {
    "Stream": (_new_stream, Stream),
    "Event": (_new_event, Event),
    "Generator": (_new_generator, Generator),
}
_OF_A_GPU: dict[str, tuple[Override, type]] = {
    "cuda.Stream": (_new_cuda_stream, Stream),
    "cuda.ExternalStream": (_new_external_stream, Stream),
    "cuda.Event": (_new_cuda_event, Event),
    "cuda.CUDAGraph": (graphs.CUDAGraph, graphs.CUDAGraph),
    "cuda.graph": (graphs.GraphCapture, graphs.GraphCapture),
    "accelerator.Graph": (graphs.AcceleratorGraph, graphs.AcceleratorGraph),
    "cuda._CudaDeviceProperties": (refusals.refusing("making device properties"), DeviceProperties),
}


def _refuse_the_rest(path: str, original: type, virtual: type) -> None:
    """Gives the virtual class a refusal for each method of torch's that it lacks."""
    declared = (name for base in original.__mro__ for name in declared_functions(base.__name__))
    own = (name for name in dir(original) if callable(getattr(original, name)))
    for name in {*declared, *own}:
        if not (name.startswith("__") or hasattr(virtual, name)):
            refusal = refusals.refusing(f"torch.{path}.{name}")
            setattr(virtual, name, function_stand_in(absent(name), refusal))


def _aliases() -> Iterator[tuple[object, object]]:
    for _, original, (make, virtual) in with_originals(_OF_ANY_DEVICE):
        yield original, class_stand_in(original, make, virtual.__instancecheck__)
    for path, original, (make, virtual) in with_originals(_OF_A_GPU):
        _refuse_the_rest(path, original, virtual)
        yield original, class_stand_in(original, make, virtual.__instancecheck__, virtual)
    for path, original, refusal in with_originals(refusals.CLASSES):
        _refuse_the_rest(path, original, members := type(original.__name__, (), {}))
        yield original, class_stand_in(original, refusal, lambda _: False, members)
    for name in _TENSOR_TYPES:
        original, tensor_type = (getattr(module, f"{name}Tensor") for module in (torch.cuda, torch))
        make = functools.partial(_new_tensor, tensor_type)
        yield original, class_stand_in(original, make, functools.partial(_is_tensor, tensor_type))


ALIASES = list(_aliases())
# A subclass derives from torch's own class, whose base would ask the driver for its object.
_FOR_SUBCLASSES = [
    (
        original,
        function_stand_in(original.__new__, refusals.refusing(f"a subclass of torch.{path}")),
    )
    for path, original, _ in with_originals(_OF_A_GPU)
    if "__new__" in vars(original) and original.__module__ != "torch._C"
]


def install(patches: Patches) -> None:
    for original, refusal in _FOR_SUBCLASSES:
        patches.set(original, "__new__", staticmethod(refusal))

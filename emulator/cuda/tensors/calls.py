"""Running an ordinary torch function for a virtual GPU, and the errors for mixing devices."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from emulator.cuda import large_tensors
from emulator.cuda.composites.tracers import is_dispatch_off
from emulator.cuda.devices import Gpus, current_gpus
from emulator.cuda.generators import Generator
from emulator.cuda.kernels.outlines import map_tensors
from emulator.cuda.operators.missing import refuse_missing_kernel
from emulator.cuda.placement import (
    NO_TENSORS,
    PLAIN_TYPES,
    no_torch_function,
    read_tag,
    shares_storage,
    tag_untagged,
    tensors_among,
)
from emulator.cuda.tensors import autocast

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

# The result is on the first argument's device, and the other arguments may be on any device.
_FOLLOWS_FIRST_ARG = frozenset(
    {"copy_", "view_as", "reshape_as", "expand_as", "resize_as_", "is_same_size"}
    | {"is_set_to", "result_type", "_has_compatible_shallow_copy_type", "tensor_split", "ctc_loss"}
    | {"module_load", "new_tensor", "new_full", "new_zeros", "new_ones", "new_empty"}
    | {"view", "reshape", "expand", "repeat", "narrow", "split"}
)
_RECURRENT = frozenset({"lstm", "gru", "rnn_tanh", "rnn_relu"})
_INDEXING = frozenset({"__getitem__", "__setitem__", "index", "index_put", "index_put_"})
_is_autocasting = torch._C._is_any_autocast_enabled


class TorchFunction(NamedTuple):
    """A torch function, and what is known of it from its name."""

    func: Callable[..., Any]
    name: str

    @property
    def is_distributed(self) -> bool:
        return (getattr(self.func, "__module__", None) or "").startswith("torch.distributed")

    @classmethod
    def of(cls, func: Any) -> TorchFunction:
        name = getattr(func, "__name__", "").partition(".")[0]
        if name in ("__get__", "__set__"):
            name = f"{name.strip('_')} {getattr(func.__self__, '__name__', '')}"
        return cls(func, name)


_COPY = TorchFunction.of(Tensor.copy_)


def run_on_args_device(gpus: Gpus, call: TorchFunction, args: Args, kwargs: Kwargs) -> Any:
    """The default handler, which places the results on the device of the arguments."""
    if not gpus.has_tensors:
        return call.func(*args, **kwargs)
    tensors = tensors_among((*args, *kwargs.values()) if kwargs else args)
    with no_torch_function():
        devices = list(map(read_tag, tensors))
    index = devices[0] if devices else None
    if devices.count(index) != len(devices):
        return _run_on_mixed_devices(gpus, call, args, kwargs, tensors, devices)
    if index is None:
        return run_on_cpu(call, args, kwargs)
    result = run_on_gpu(gpus, index, call, args, kwargs)
    # An in-place result is tagged already, and a foreach operation's list is slow to walk.
    if not (args and result is args[0]) and type(result) not in NO_TENSORS:
        tag_untagged(gpus, (result,), index)
    return result


def run_on_cpu(call: TorchFunction, args: Args, kwargs: Kwargs) -> Any:
    if kwargs and isinstance(kwargs.get("generator"), Generator):
        raise RuntimeError("Expected a 'cpu' device type for generator but found 'cuda'")
    return call.func(*args, **kwargs)


def run_on_gpu(gpus: Gpus, index: int, call: TorchFunction, args: Args, kwargs: Kwargs) -> Any:
    thread, func = gpus.thread, call.func
    gpus.check(index)
    if call.name in large_tensors.LAYOUTS:
        large_tensors.check_result_fits(gpus, index, call.name, args, kwargs)
    if (generator := kwargs.get("generator")) and not isinstance(generator, Generator):
        raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
    before = thread.op_device, thread.generator
    thread.op_device, thread.generator = index, generator or thread.generator
    try:
        if _is_autocasting():
            func = functools.partial(autocast.run, func, call.name)
        if not thread.has_queue_mode:
            gpus.queue_operators()
        elif is_dispatch_off():
            gpus.current_stream(index).wait_for_values()  # the dispatch mode will not see this
        if not gpus.has_data:
            return func(*args, **kwargs)
        with gpus.rank.processor_time.paused():  # this is the GPU's time, not the host's
            return func(*args, **kwargs)
    except RuntimeError as error:
        refuse_missing_kernel(gpus, error)
        large_tensors.explain_full_host(gpus, index, error)
        raise
    finally:
        thread.op_device, thread.generator = before


def _run_on_mixed_devices(
    gpus: Gpus,
    call: TorchFunction,
    args: Args,
    kwargs: Kwargs,
    tensors: list[Tensor],
    devices: list[int | None],
) -> Any:
    if call.name == "_foreach_copy_":  # as in torch, each pair is a copy of its own
        for pair in zip(args[0], args[1], strict=True):
            run_on_args_device(gpus, _COPY, (*pair, *args[2:]), kwargs)
        return args[0]
    if call.name.startswith("_foreach_"):
        return _run_foreach_by_position(gpus, call, args, kwargs)
    # In a backward pass or a nested call, an untagged tensor may be a GPU tensor that C++ made.
    is_lenient = torch._C._current_graph_task_id() != -1 or gpus.thread.op_device is not None
    with no_torch_function():
        index = _common_device(call.name, tensors, devices, is_lenient)
        cpu_inputs = [t for t, device in zip(tensors, devices, strict=True) if device is None]
    if index is None:
        gpus.queue_operators()
        with gpus.sending_to(None):
            return call.func(*args, **kwargs)
    before, gpus.thread.cpu_inputs = gpus.thread.cpu_inputs, cpu_inputs
    is_a_copy = call.name == "copy_" and bool(cpu_inputs)
    if torch.is_grad_enabled() and not is_lenient:
        args, kwargs = map_tensors(
            args, kwargs, functools.partial(_with_gradient_on_host, cpu_inputs)
        )
    try:
        with gpus.sending_to(index) if is_a_copy else contextlib.nullcontext():
            result = run_on_gpu(gpus, index, call, args, kwargs)
    finally:
        gpus.thread.cpu_inputs = before
    tag_untagged(
        gpus, [t for t in tensors_among([result]) if not shares_storage(t, cpu_inputs)], index
    )
    return result


def _with_gradient_on_host(cpu_inputs: list[Tensor], tensor: Tensor) -> Tensor:
    with no_torch_function():
        if tensor.requires_grad and any(tensor is each for each in cpu_inputs):
            tensor = tensor.view_as(tensor)
            move_gradient_back(tensor, None)
    return tensor


def move_gradient_back(moved: Tensor, source: int | None) -> None:
    """Autograd saw no move between devices, so it would not copy the gradient."""
    if (node := moved.grad_fn) is not None:
        node.register_hook(functools.partial(_move_back, source))


def _move_back(index: int | None, gradients: Args, _: Args) -> Args | None:
    gpus = current_gpus()
    if gpus is None or gradients[0] is None:
        return None
    with no_torch_function(), gpus.sending_to(index):
        copy = gradients[0].to("cpu", copy=True)
    tag_untagged(gpus, (copy,), index)
    return (copy,)


def _common_device(
    name: str, tensors: list[Tensor], devices: list[int | None], is_lenient: bool
) -> int | None:
    if name in _FOLLOWS_FIRST_ARG or any(tensor.is_meta for tensor in tensors):
        return devices[0]
    if name in _INDEXING:
        has_indices = name in ("__getitem__", "index") and any(t.dim() for t in tensors[1:])
        if devices[0] is None and has_indices and not is_lenient:
            raise RuntimeError(
                "indices should be either on cpu or on the same device as the indexed tensor (cpu)"
            )
        return devices[0]
    if name == "scaled_dot_product_attention" and type(tensors[-1]) not in PLAIN_TYPES:
        tensors, devices = tensors[:3], devices[:3]  # such as `CausalBias`, which has no values
    if name in _RECURRENT and not tensors[1].is_floating_point():  # a packed sequence's sizes
        tensors, devices = [tensors[0], *tensors[2:]], [devices[0], *devices[2:]]
    counted = [
        device
        for tensor, device in zip(tensors, devices, strict=True)
        if device is not None or not (is_lenient or tensor.dim() == 0)
    ]
    first, *others = dict.fromkeys(counted)
    if others:
        raise RuntimeError(
            "Expected all tensors to be on the same device, but found at least two devices, "
            f"{device_name(first)} and {device_name(others[0])}!"
        )
    return first


def _run_foreach_by_position(gpus: Gpus, call: TorchFunction, args: Args, kwargs: Kwargs) -> Any:
    """A foreach operation's lists may span devices, if the tensors at each position agree."""
    results: list[Any] = []
    for position in range(len(args[0])):
        sliced = tuple([arg[position]] if isinstance(arg, (list, tuple)) else arg for arg in args)
        results += run_on_args_device(gpus, call._replace(name=""), sliced, kwargs) or ()
    return args[0] if call.name.endswith("_") else tuple(results)


def device_name(index: int | None) -> str:
    return "cpu" if index is None else f"cuda:{index}"

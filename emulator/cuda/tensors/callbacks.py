"""Patches for where torch calls Python without `GpuMode` on the stack, or with untagged tensors."""

from __future__ import annotations

import contextlib
import functools
import itertools
import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.utils._device
from torch import Tensor
from torch.autograd.function import BackwardCFunction, Function

from emulator.cuda.backward_streams import BackwardStreams
from emulator.cuda.devices import ATTACHED, call_in_gpu_mode, current_gpus
from emulator.cuda.placement import first_tag, shares_storage, tag_of, tag_untagged
from emulator.cuda.tensors import moves
from emulator.cuda.tensors.calls import TorchFunction
from emulator.runtime.patches import Patches

_APPLY = vars(Function)["apply"]


def _run_backward(run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if (gpus := current_gpus()) is None:
        return run(*args, **kwargs)
    inputs = args[4] if len(args) > 4 else kwargs.get("inputs", ())
    thread, index = gpus.thread, first_tag(args)
    if gpus.has_tensors:
        gpus.queue_operators()
    if thread.backward is not None:
        gpus.current_stream()  # which moves on to the streams of the node round this pass
    before, streams = (
        (thread.backward_device, thread.backward, thread.has_queue_mode),
        thread.streams,
    )
    thread.backward_device = index
    outer_node, thread.outer_node = thread.outer_node, torch._C._current_autograd_node()
    thread.backward = (
        None if thread.history.has_only(streams) else BackwardStreams(thread.history, streams)
    )
    try:
        with contextlib.nullcontext() if index is None else gpus.rank.processor_time.paused():
            gradients = call_in_gpu_mode(run, *args, **kwargs)
    finally:
        if thread.backward is not None:
            gpus.switch_streams(streams)
        thread.outer_node = outer_node
        # Autograd restores the stack of modes.
        thread.backward_device, thread.backward, thread.has_queue_mode = before
    for source, gradient in zip(inputs or (), gradients or (), strict=False):
        leaf = source if isinstance(source, Tensor) else getattr(source.node, "variable", None)
        tag_untagged(gpus, (gradient,), index if leaf is None else tag_of(leaf))
    return gradients


def _apply_function(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Records the outputs' devices, so that backward can tag their gradients."""
    result = _APPLY.__get__(None, cls)(*args, **kwargs)
    if current_gpus():
        outputs = result if isinstance(result, tuple) else (result,)
        with torch._C.DisableTorchFunction():
            nodes: list[Any] = [output.grad_fn for output in outputs if isinstance(output, Tensor)]
        for node in nodes:
            if getattr(node, "_forward_cls", None) is cls:
                node.dryrank_devices = [first_tag([output]) for output in outputs]
                break
    return result


def _apply_backward(apply: Callable[..., Any], node: Any, /, *args: Any) -> Any:
    if gpus := current_gpus():
        gradients = args[0] if len(args) == 1 and isinstance(args[0], list) else args
        # An `apply` that was looked up before the run has recorded no devices.
        devices = vars(node).get("dryrank_devices", itertools.repeat(gpus.thread.backward_device))
        for gradient, index in zip(gradients, devices, strict=False):
            tag_untagged(gpus, (gradient,), index)
    return apply(node, *args)


def _pack(pack: Callable[[Tensor], Any], tensor: Tensor) -> Any:
    """Autograd saves an operation's results before the mode has seen them."""
    if (gpus := current_gpus()) and not shares_storage(tensor, gpus.thread.cpu_inputs):
        tag_untagged(gpus, (tensor,), gpus.thread.op_device)
    if not torch._C._is_torch_function_all_disabled():
        return call_in_gpu_mode(pack, tensor)
    with torch._C._EnableTorchFunction():  # a composite's stand-in has turned it off
        return call_in_gpu_mode(pack, tensor)


def _push_saving_hooks(push: Callable[..., None], pack: Any, unpack: Any) -> None:
    push(functools.partial(_pack, pack) if current_gpus() else pack, unpack)


def _run_thread(run: Callable[[Any], None], thread: Any) -> None:
    if (gpus := ATTACHED.get(getattr(thread, "dryrank_owner", None))) is None:
        return run(thread)
    with gpus.mode:
        return run(thread)


def _with_default_device(
    handle: Any, context: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None
) -> Any:
    """torch keeps the default device's mode below `GpuMode`, so `GpuMode` never sees it."""
    gpus, kwargs = current_gpus(), kwargs or {}
    is_for_a_gpu = context.device.type == "cuda" and kwargs.get("device") is None
    if gpus and is_for_a_gpu and func in torch.utils._device._device_constructors():
        kwargs = kwargs | {"device": context.device}
        return moves.run_with_device(gpus, TorchFunction.of(func), args, kwargs)
    return handle(context, func, types, args, kwargs)


def install(patches: Patches) -> None:
    patches.wrap(torch.autograd, "_engine_run_backward", _run_backward)
    patches.set(Function, "apply", classmethod(_apply_function))
    for name in {"apply", "apply_boxed"} & vars(BackwardCFunction).keys():
        patches.wrap(BackwardCFunction, name, _apply_backward)
    patches.wrap(torch._C._autograd, "_push_saved_tensors_default_hooks", _push_saving_hooks)
    patches.wrap(threading.Thread, "_bootstrap_inner", _run_thread)
    patches.set(torch.utils._device, "CURRENT_DEVICE", torch.utils._device.CURRENT_DEVICE)
    patches.wrap(torch.utils._device.DeviceContext, "__torch_function__", _with_default_device)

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

from emulator.cuda.devices import ATTACHED, call_in_gpu_mode, current_gpus
from emulator.cuda.tensors import moves
from emulator.cuda.tensors.calls import TorchFunction
from emulator.cuda.tensors.placement import first_tag, shares_storage, tag_of, tag_untagged
from emulator.runtime.patches import Patches
from emulator.runtime.threads.relays import is_relay

_APPLY = vars(Function)["apply"]


def _run_backward(run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if (gpus := current_gpus()) is None:
        return run(*args, **kwargs)
    inputs = args[4] if len(args) > 4 else kwargs.get("inputs", ())
    thread, index = gpus.thread, first_tag(args)
    before, thread.backward_device = thread.backward_device, index
    try:
        with contextlib.nullcontext() if index is None else gpus.rank.processor_time.paused():
            gradients = call_in_gpu_mode(run, *args, **kwargs)
    finally:
        thread.backward_device = before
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
    return call_in_gpu_mode(pack, tensor)


def _push_saving_hooks(push: Callable[..., None], pack: Any, unpack: Any) -> None:
    push(functools.partial(_pack, pack) if current_gpus() else pack, unpack)


def _add_callback(add: Callable[..., Any], future: Any, callback: Callable[..., Any]) -> Any:
    """A future's callback may run inside any call that waits, where the mode is off the stack."""
    return add(
        future, functools.partial(call_in_gpu_mode, callback) if current_gpus() else callback
    )


def _make_future(init: Callable[..., None], future: Any, *, devices: Any = None) -> None:
    """`devices` only tells torch which real streams to synchronise."""
    init(future, devices=None if current_gpus() else devices)


def _start_thread(start: Callable[[Any], None], thread: Any) -> None:
    if (gpus := current_gpus()) and gpus.on_torch_function is not None and is_relay(thread):
        gpus.on_torch_function("Thread.start", (), {})
    start(thread)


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
    for name in ("then", "add_done_callback"):
        patches.wrap(torch._C.Future, name, _add_callback)
    patches.wrap(torch.futures.Future, "__init__", _make_future)
    patches.wrap(threading.Thread, "start", _start_thread)
    patches.wrap(threading.Thread, "_bootstrap_inner", _run_thread)
    patches.set(torch.utils._device, "CURRENT_DEVICE", torch.utils._device.CURRENT_DEVICE)
    patches.wrap(torch.utils._device.DeviceContext, "__torch_function__", _with_default_device)

"""Patches for DeviceMesh and DTensor, whose dispatcher uses GPUs inside a torch function."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

from emulator.cuda.devices import Gpus, call_in_gpu_mode, current_gpus
from emulator.runtime.import_hooks import once_imported
from emulator.runtime.patches import Patches

_DISPATCHER_METHODS = (
    "_propagate_op_sharding_dispatch_slow_path",
    "_dispatch_get_local_results_slow_path",
    "_dispatch_fast_path_python_tail",
)


def _get_tracker_device(tracker: Any) -> Any:
    """Returns the current rank's device. Ranks that are threads share one RNG tracker."""
    gpus, device = current_gpus(), vars(tracker)["_device"]
    return torch.device("cuda", gpus.current_device) if gpus and device.type == "cuda" else device


def _set_tracker_device(tracker: Any, device: torch.device) -> None:
    vars(tracker)["_device"] = device


def run_dtensor_rng_op(
    gpus: Gpus, call: object, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Draws from the shard's own offset, and then moves the offset past the whole tensor."""
    start, end, operator, *rest = args
    generator = gpus.generator(gpus.current_device)
    offset = generator.get_offset()
    generator.set_offset(offset + start)
    try:
        return call_in_gpu_mode(operator, *rest, **kwargs)
    finally:
        generator.set_offset(offset + end)


def _new_mesh(init: Callable[..., None], mesh: Any, /, *args: Any, **kwargs: Any) -> None:
    """Hides the GPUs from a CPU mesh, for which torch would otherwise create an extra group."""
    gpus = current_gpus()
    if gpus is None or (args[0] if args else kwargs.get("device_type")) != "cpu":
        return init(mesh, *args, **kwargs)
    before, gpus.thread.hides_gpus = gpus.thread.hides_gpus, True
    try:
        return init(mesh, *args, **kwargs)
    finally:
        gpus.thread.hides_gpus = before


def _patch_dispatcher(patches: Patches, package: Any) -> None:
    for name in _DISPATCHER_METHODS:
        patches.wrap(package._dispatch.OpDispatcher, name, call_in_gpu_mode)


def prepare(patches: Patches) -> None:
    """Runs even without GPUs, because C++ caches the dispatcher's methods for later runs."""
    once_imported(patches, "torch.distributed.tensor", _patch_dispatcher)


def _patch_dtensor(patches: Patches, package: Any) -> None:
    patches.wrap(package._op_schema, "_rebuild_tensor_from_dtensor_meta", call_in_gpu_mode)
    from_local = functools.partial(call_in_gpu_mode, package.DTensor.from_local)
    patches.set(package.DTensor, "from_local", staticmethod(from_local))
    patches.set(package._random, "_rng_tracker", None)
    device = property(_get_tracker_device, _set_tracker_device)
    patches.set(package._random._RNGStateTracker, "_device", device)


def install(patches: Patches) -> None:
    patches.wrap(DeviceMesh, "__init__", _new_mesh)
    once_imported(patches, "torch.distributed.tensor", _patch_dtensor)

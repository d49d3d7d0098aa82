"""Meshes, and DTensor's dispatcher, which names a device and works its generator within a call."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

from emulator.cuda.devices import Gpus, gpus_here, seeing_gpus
from emulator.runtime.import_hooks import once_imported
from emulator.runtime.patches import Patches

_PYTHON_PARTS = (
    "_propagate_op_sharding_dispatch_slow_path",
    "_dispatch_get_local_results_slow_path",
    "_dispatch_fast_path_python_tail",
)


def _trackers_device(tracker: Any) -> Any:
    """There is one tracker to a process, so ranks that are threads share it."""
    gpus, device = gpus_here(), vars(tracker)["_device"]
    return torch.device("cuda", gpus.current_device) if gpus and device.type == "cuda" else device


def _set_trackers_device(tracker: Any, device: torch.device) -> None:
    vars(tracker)["_device"] = device


def draw_a_shard(gpus: Gpus, call: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`run_dtensor_rng_op`: draws from the shard's own offset, and then skips the whole tensor."""
    start, end, operator, *rest = args
    generator = gpus.generator(gpus.current_device)
    offset = generator.get_offset()
    generator.set_offset(offset + start)
    try:
        return seeing_gpus(operator, *rest, **kwargs)
    finally:
        generator.set_offset(offset + end)


def _new_mesh(init: Callable[..., None], mesh: Any, /, *args: Any, **kwargs: Any) -> None:
    """Beside a GPU, torch gives even a CPU mesh a new group. A CPU program must not notice ours."""
    gpus = gpus_here()
    if gpus is None or (args[0] if args else kwargs.get("device_type")) != "cpu":
        return init(mesh, *args, **kwargs)
    before, gpus.thread.is_blind = gpus.thread.is_blind, True
    try:
        return init(mesh, *args, **kwargs)
    finally:
        gpus.thread.is_blind = before


def _follow_the_dispatcher(patches: Patches, package: Any) -> None:
    for name in _PYTHON_PARTS:
        patches.wrap(package._dispatch.OpDispatcher, name, seeing_gpus)


def prepare(patches: Patches) -> None:
    """In a run without GPUs too: C++ keeps the methods that it first finds, for later runs."""
    once_imported(patches, "torch.distributed.tensor", _follow_the_dispatcher)


def _follow(patches: Patches, package: Any) -> None:
    patches.wrap(package._op_schema, "_rebuild_tensor_from_dtensor_meta", seeing_gpus)
    from_local = functools.partial(seeing_gpus, package.DTensor.from_local)
    patches.set(package.DTensor, "from_local", staticmethod(from_local))
    patches.set(package._random, "_rng_tracker", None)
    device = property(_trackers_device, _set_trackers_device)
    patches.set(package._random._RNGStateTracker, "_device", device)


def install(patches: Patches) -> None:
    patches.wrap(DeviceMesh, "__init__", _new_mesh)
    once_imported(patches, "torch.distributed.tensor", _follow)

"""DTensor's dispatcher, which names its mesh's device and works its generator, within a call."""

from __future__ import annotations

import sys
from typing import Any

import torch

from emulator.intercept.gpus.devices import Gpus, gpus_here, seeing_gpus
from emulator.intercept.patches import Patches

_DISPATCH = "torch.distributed.tensor._dispatch"
_PYTHON_PARTS = (
    "_propagate_op_sharding_dispatch_slow_path",
    "_dispatch_get_local_results_slow_path",
    "_dispatch_fast_path_python_tail",
)
_waiting: list[Patches] = []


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


def follow() -> None:
    """DTensor is slow to import, so it is only touched once someone else has."""
    if not (_waiting and _DISPATCH in sys.modules):
        return
    if not hasattr(dispatch := sys.modules[_DISPATCH], "OpDispatcher"):
        return  # its import is still under way
    patches, random = _waiting.pop(), dispatch.random
    for name in _PYTHON_PARTS:
        patches.wrap(dispatch.OpDispatcher, name, seeing_gpus)
    patches.set(random, "_rng_tracker", None)
    patches.set(
        random._RNGStateTracker, "_device", property(_trackers_device, _set_trackers_device)
    )


def install(patches: Patches) -> None:
    _waiting.append(patches)
    patches.callback(_waiting.clear)
    follow()

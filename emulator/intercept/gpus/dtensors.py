"""DTensor's random operators, which work a GPU's generator from within the dispatcher."""

from __future__ import annotations

import sys
from typing import Any

import torch

from emulator.intercept.gpus.devices import gpus_here, seeing_gpus
from emulator.intercept.patches import Patches

_waiting: list[Patches] = []


def _trackers_device(tracker: Any) -> Any:
    """There is one tracker to a process, so ranks that are threads share it."""
    gpus, device = gpus_here(), vars(tracker)["_device"]
    return torch.device("cuda", gpus.current_device) if gpus and device.type == "cuda" else device


def _set_trackers_device(tracker: Any, device: torch.device) -> None:
    vars(tracker)["_device"] = device


def follow() -> None:
    """DTensor is slow to import, so it is only touched once someone else has."""
    dispatch: Any = sys.modules.get("torch.distributed.tensor._dispatch")
    if not (_waiting and hasattr(dispatch, "OpDispatcher")):
        return
    patches, random = _waiting.pop(), dispatch.random
    patches.wrap(dispatch.OpDispatcher, "_dispatch_get_local_results_slow_path", seeing_gpus)
    patches.set(random, "_rng_tracker", None)
    patches.set(
        random._RNGStateTracker, "_device", property(_trackers_device, _set_trackers_device)
    )


def install(patches: Patches) -> None:
    _waiting.append(patches)
    patches.callback(_waiting.clear)
    follow()

"""Lets torch's profiler accept the CUDA activity. The work is recorded as CPU activity."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import ProfilerActivity, ProfilerState, profiler

from emulator.cuda.devices import current_gpus
from emulator.runtime.patches import Patches


def _supported_activities(real: Callable[[], set[Any]]) -> set[Any]:
    gpus = current_gpus()
    return {ProfilerActivity.CPU, ProfilerActivity.CUDA} if gpus and gpus.count else real()


def _new_session(init: Callable[..., None], session: Any, /, *args: Any, **kwargs: Any) -> None:
    """Profiles only the CPU. Otherwise C++ opens the real driver, or warns for each operator."""
    init(session, *args, **kwargs)
    if current_gpus() and session.enabled and session.use_device == "cuda":
        session.profiler_kind = ProfilerState.KINETO
        session.kineto_activities = {ProfilerActivity.CPU}


def install(patches: Patches) -> None:
    for module in (torch.autograd, profiler):
        patches.wrap(module, "_supported_activities", _supported_activities)
    patches.wrap(profiler.profile, "__init__", _new_session)

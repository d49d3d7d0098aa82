"""Functions of `torch.cuda` that keep state for the whole process, or that ask NVML.

A few more are here only for speed. The others run as they are, on the stand-ins for the bindings.
"""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import ProfilerActivity, ProfilerState, profiler

from emulator.cuda import refusals
from emulator.cuda.api import bindings, memory
from emulator.cuda.api.properties import properties_of, uuid_of
from emulator.cuda.devices import Gpus, current_gpus
from emulator.cuda.generators import Generator
from emulator.cuda.stand_ins import Override, function_stand_in, with_originals
from emulator.cuda.streams import Stream
from emulator.runtime.patches import Patches

_find_device_module = torch.get_device_module.__wrapped__
_SENSORS = ("utilization", "memory_usage", "temperature", "power_draw", "clock_rate")


def _lazy_call(gpus: Gpus, callable: Callable[[], object], **kwargs: bool) -> None:
    if gpus.is_initialized:
        callable()
    else:
        gpus.lazy_calls.append(callable)


def _generator(gpus: Gpus, device: Any = None) -> Generator:
    return gpus.generator(gpus.index(device))


def _set_rng_state(gpus: Gpus, new_state: torch.Tensor, device: Any = None) -> None:
    _generator(gpus, device).set_state(new_state)


def _manual_seed(gpus: Gpus, seed: int) -> None:
    gpus.generator(gpus.current_device).manual_seed(seed)


def _seed(gpus: Gpus) -> None:
    gpus.generator(gpus.current_device).seed()


def _uuids(gpus: Gpus) -> list[str]:
    return [f"GPU-{uuid_of(gpus, number)}" for number in range(gpus.rank.job.gpus)]


def _stream_for_copies(gpus: Gpus, device: torch.device) -> Stream | None:
    return gpus.current_stream(device) if device.type == "cuda" else None


# The keys are attribute paths within `torch`.
FUNCTIONS: dict[str, Override] = {
    **memory.FUNCTIONS,
    **refusals.FUNCTIONS,
    "cuda.is_available": lambda gpus: gpus.count > 0 and not gpus.thread.hides_gpus,
    "cuda.device_count": lambda gpus: gpus.count,
    "cuda.is_initialized": lambda gpus: gpus.is_initialized,
    "cuda._is_in_bad_fork": lambda gpus: gpus.is_in_a_bad_fork,
    "cuda._lazy_call": _lazy_call,
    "cuda.get_device_properties": properties_of,
    "cuda.current_device": Gpus.index,
    "cuda._exchange_device": bindings.exchange_device,
    "cuda._maybe_exchange_device": bindings.exchange_device,
    "cuda.synchronize": Gpus.synchronize,
    "cuda.current_stream": Gpus.current_stream,
    "cuda.default_stream": Gpus.default_stream,
    "cuda.set_rng_state": _set_rng_state,
    "cuda.manual_seed": _manual_seed,
    "cuda.manual_seed_all": Gpus.seed_all,
    "cuda.seed": _seed,
    "cuda.seed_all": lambda gpus: gpus.seed_all(gpus.generator(0).seed()),
    "cuda.get_rng_state": lambda gpus, device=None: _generator(gpus, device).get_state(),
    "cuda._raw_device_count_nvml": lambda gpus: gpus.rank.job.gpus,
    "cuda._raw_device_uuid_nvml": _uuids,
    **{f"cuda.{name}": lambda gpus, device=None: 0 for name in _SENSORS},
    # torch caches the results of these two for the whole process, which ranks may share.
    "get_device_module": lambda gpus, device=None: _find_device_module(device),
    "nn.parallel._functions._get_stream": _stream_for_copies,
}
ALIASES = [
    (original, function_stand_in(original, override))
    for _, original, override in with_originals(FUNCTIONS)
]
_CUDNN_IS_ACCEPTABLE = function_stand_in(
    torch.backends.cudnn.is_acceptable, lambda gpus, tensor: False
)


class _CudaModule(types.ModuleType):
    """Gives each rank its own value of the two globals of `torch.cuda` that others read."""

    def __getattribute__(self, name: str) -> Any:
        if name in ("_initialized", "default_generators") and (gpus := current_gpus()):
            if name == "_initialized":
                return gpus.is_initialized
            return tuple(map(gpus.generator, range(gpus.count)))
        return super().__getattribute__(name)


def _supported_activities(real: Callable[[], set[Any]]) -> set[Any]:
    gpus = current_gpus()
    return {ProfilerActivity.CPU, ProfilerActivity.CUDA} if gpus and gpus.count else real()


def _new_profile(init: Callable[..., None], profile: Any, /, *args: Any, **kwargs: Any) -> None:
    """Profiles only the CPU. Otherwise C++ opens the real driver, or warns for each operator."""
    init(profile, *args, **kwargs)
    if current_gpus() and profile.enabled and profile.use_device == "cuda":
        profile.profiler_kind = ProfilerState.KINETO
        profile.kineto_activities = {ProfilerActivity.CPU}


def install(patches: Patches) -> None:
    patches.set(torch.backends.cudnn, "is_acceptable", _CUDNN_IS_ACCEPTABLE)
    for module in (torch.autograd, profiler):
        patches.wrap(module, "_supported_activities", _supported_activities)
    patches.wrap(profiler.profile, "__init__", _new_profile)
    patches.callback(setattr, torch.cuda, "__class__", type(torch.cuda))
    torch.cuda.__class__ = _CudaModule

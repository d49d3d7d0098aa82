"""The CUDA functions of `torch._C`. Each that this torch declares is answered here or refused."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import Any

import torch

from emulator.backends.nccl import rules as nccl
from emulator.cuda import refusals, roofline
from emulator.cuda.api import libraries, memory
from emulator.cuda.api.declared import declared_functions
from emulator.cuda.api.properties import DeviceProperties
from emulator.cuda.devices import Gpus, current_gpus
from emulator.cuda.stand_ins import Override, absent, function_stand_in
from emulator.cuda.streams import Stream
from emulator.runtime.call_sites import capture_site
from emulator.runtime.patches import Patches

_NCCL_VERSION = nccl.VERSION[0] << 32 | nccl.VERSION[1] << 16 | nccl.VERSION[2]
_FOR_A_GPU = re.compile(r"_(cuda|accelerator|nccl|gds|host)_|_activate_gpu_trace")
# The stub file omits these, and only a CUDA build has them.
_UNDECLARED = (
    *("_cuda_attach_out_of_memory_observer", "_cuda_getHipblasltVersion"),
    *("_cuda_lock_mutex", "_cuda_unlock_mutex", "_cuda_tunableop_get_rotating_buffer_size"),
    *(f"_cuda_tunableop_{verb}_cublaslt_requested_algo_count" for verb in ("get", "set")),
    "_cuda_CUDAAllocator_AllocatorState",
)
_WORK_WITHOUT_A_GPU = frozenset(
    {"_accelerator_getAllocatorSettings", "_accelerator_setAllocatorSettings"}
    | {"_cuda_getCompiledVersion"}
)
# What only tunes or debugs a real GPU is remembered, and has no effect. Getter, setter, default.
_SETTINGS = (
    ("_cuda_get_sync_debug_mode", "_cuda_set_sync_debug_mode", 0),
    ("_cuda_cudaCachingAllocator_is_enabled", "_cuda_cudaCachingAllocator_enable", True),
    ("_cuda_getMemoryMetadata", "_cuda_setMemoryMetadata", ""),
    ("_cuda_get_cudnn_benchmark_limit", "_cuda_set_cudnn_benchmark_limit", 10),
    ("_cuda_get_conv_benchmark_empty_cache", "_cudnn_set_conv_benchmark_empty_cache", True),
    ("_cuda_tunableop_is_enabled", "_cuda_tunableop_enable", False),
    ("_cuda_tunableop_tuning_is_enabled", "_cuda_tunableop_tuning_enable", True),
    ("_cuda_record_untuned_is_enabled", "_cuda_record_untuned_enable", False),
)


def _get_setting(name: str, default: object, gpus: Gpus) -> object:
    return gpus.settings.get(name, default)


def _set_setting(name: str, gpus: Gpus, value: object, /) -> None:
    gpus.settings[name] = value


def exchange_device(gpus: Gpus, device: int) -> int:
    if device < 0:
        return -1
    before, gpus.current_device = gpus.current_device, device
    return before


def _set_device(gpus: Gpus, device: int) -> None:
    if exchange_device(gpus, device) >= 0:
        gpus.claim(gpus.current_device)


def initialize(gpus: Gpus) -> None:
    gpus.initialize()


def _accelerator(gpus: Gpus, check: bool = False) -> torch.device:
    return torch.device("cuda" if gpus.count else "cpu")


def _arch_flags(gpus: Gpus) -> str:
    return "sm_{}{}".format(*gpus.rank.job.gpu.capability)


def _ids(stream: Stream) -> tuple[int, int, int]:
    return stream.stream_id, stream.device_index, stream.device_type


def _set_stream(gpus: Gpus, stream_id: int, device_index: int, device_type: int) -> None:
    gpus.set_stream(gpus.stream_numbered(stream_id, device_index))


def _sleep(gpus: Gpus, cycles: int) -> None:
    def spin() -> None:
        (stream := gpus.current_stream()).prepare_launch()
        stream.launch(roofline.cycles_time(gpus.rank.job.gpu, cycles), capture_site())
        stream.finish_launch()

    if gpus.thread.capture is None:
        spin()
    else:
        gpus.thread.capture.steps.append(spin)


_ANSWERED: dict[str, Override] = {
    **memory.BINDINGS,
    **{get: functools.partial(_get_setting, get, default) for get, _, default in _SETTINGS},
    **{put: functools.partial(_set_setting, get) for get, put, _ in _SETTINGS},
    "_get_accelerator": _accelerator,
    "_accelerator_getAccelerator": lambda gpus: torch.device("cuda"),
    "_cuda_init": initialize,
    "_cuda_isInBadFork": lambda gpus: gpus.is_in_a_bad_fork,
    "_cuda_hasPrimaryContext": lambda gpus, device: gpus.has_used(device),
    "_cuda_getArchFlags": _arch_flags,
    "_cuda_canDeviceAccessPeer": lambda gpus, device, peer_device: device != peer_device,
    "_nccl_version": lambda gpus: _NCCL_VERSION,
    "_nccl_version_suffix": lambda gpus: b"",
    # Devices.
    "_cuda_getDeviceCount": lambda gpus: gpus.count,
    "_accelerator_hooks_device_count": lambda gpus: gpus.count,
    **dict.fromkeys(("_cuda_getDevice", "_accelerator_getDeviceIndex"), Gpus.index),
    **dict.fromkeys(("_cuda_setDevice", "_accelerator_setDeviceIndex"), _set_device),
    **dict.fromkeys(("_cuda_exchangeDevice", "_cuda_maybeExchangeDevice"), exchange_device),
    "_accelerator_exchangeDevice": exchange_device,
    "_accelerator_maybeExchangeDevice": exchange_device,
    "_accelerator_hooks_get_current_device": Gpus.index,
    "_accelerator_hooks_set_current_device": _set_device,
    "_accelerator_hooks_exchange_device": exchange_device,
    "_accelerator_hooks_maybe_exchange_device": exchange_device,
    "_accelerator_getDefaultGenerator": lambda gpus, device: gpus.generator(gpus.index(device)),
    # Streams.
    "_cuda_getCurrentStream": lambda gpus, device: _ids(gpus.current_stream(device)),
    "_cuda_getDefaultStream": lambda gpus, device: _ids(gpus.default_stream(device)),
    "_cuda_getCurrentRawStream": lambda gpus, device: gpus.current_stream(device).cuda_stream,
    "_cuda_getStreamFromExternal": lambda gpus, at, device: _ids(gpus.stream_numbered(at, device)),
    "_cuda_setStream": _set_stream,
    "_accelerator_getStream": Gpus.current_stream,
    "_accelerator_setStream": lambda gpus, stream: _set_stream(gpus, *_ids(stream)),
    **dict.fromkeys(("_cuda_synchronize", "_accelerator_synchronizeDevice"), Gpus.synchronize),
    "_cuda_sleep": _sleep,
    "_cuda_isCurrentStreamCapturing": lambda gpus: gpus.is_capturing,
    "_graph_pool_handle": lambda gpus: gpus.new_graph_pool(),
}


def _refused() -> dict[str, Override]:
    built = (name for name, value in vars(torch._C).items() if not isinstance(value, type))
    names = filter(_FOR_A_GPU.match, {*built, *declared_functions()})
    refused = {
        name for name in names if not (name in _WORK_WITHOUT_A_GPU and name in vars(torch._C))
    }
    refused.update(name for name in _UNDECLARED if name not in vars(torch._C))
    return {name: refusals.refusing_the_caller(f"torch._C.{name}") for name in sorted(refused)}


_STAND_INS: dict[str, Any] = {
    name: function_stand_in(vars(torch._C).get(name) or absent(name), override)
    for name, override in (_refused() | _ANSWERED).items()
}
_ONLY_IN_CUDA_BUILDS = _STAND_INS | libraries.MODULES | {"_CudaDeviceProperties": DeviceProperties}
ALIASES: list[tuple[object, Callable[..., Any]]] = [
    (vars(torch._C)[name], stand_in)
    for name, stand_in in _STAND_INS.items()
    if name in vars(torch._C)
]


def _binding_of_a_cuda_build(name: str) -> object:
    """torch tells its build by which names it finds, so only ranks with GPUs find these."""
    if name in _ONLY_IN_CUDA_BUILDS and current_gpus():
        return _ONLY_IN_CUDA_BUILDS[name]
    raise AttributeError(f"module 'torch._C' has no attribute {name!r}")


def install(patches: Patches) -> None:
    patches.set(torch._C, "__getattr__", _binding_of_a_cuda_build)

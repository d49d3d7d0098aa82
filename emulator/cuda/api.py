"""The functions and classes of `torch.cuda` and `torch.accelerator`, for virtual GPUs."""

from __future__ import annotations

import contextlib
import functools
import operator
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.autograd import ProfilerActivity, ProfilerState, profiler

from emulator.cuda import graphs, memory_api, refusals, roofline
from emulator.cuda.devices import Gpus, current_gpus
from emulator.cuda.generators import Generator
from emulator.cuda.placement import tag_of
from emulator.cuda.stand_ins import Override, class_stand_in, function_stand_in
from emulator.cuda.streams import Event, Stream
from emulator.cuda.tensors import moves
from emulator.runtime.call_sites import capture_site
from emulator.runtime.patches import Patches

_CUDA = torch.device("cuda")
_find_device_module = torch.get_device_module.__wrapped__
_TENSOR_TYPES = (
    *("Float", "Double", "Half", "BFloat16"),
    *("Long", "Int", "Short", "Char", "Byte", "Bool"),
)


def _no_op(gpus: Gpus, *args: object, **kwargs: object) -> None:
    return None


def _returning(value: object) -> Override:
    return lambda gpus, *args, **kwargs: value


def _initialize(gpus: Gpus) -> None:
    gpus.initialize()


def _exchange_device(gpus: Gpus, device: int) -> int:
    if device < 0:
        return -1
    before, gpus.current_device = gpus.current_device, device
    return before


def _set_device(gpus: Gpus, device: int) -> None:
    if _exchange_device(gpus, device) >= 0:
        gpus.claim(gpus.current_device)


def _generator(gpus: Gpus, device: Any = None) -> Generator:
    return gpus.generator(gpus.index(device))


def _set_rng_state(gpus: Gpus, new_state: torch.Tensor, device: Any = None) -> None:
    _generator(gpus, device).set_state(new_state)


def _manual_seed(gpus: Gpus, seed: int) -> None:
    gpus.generator(gpus.current_device).manual_seed(seed)


def _seed(gpus: Gpus) -> None:
    gpus.generator(gpus.current_device).seed()


def _empty_cache(gpus: Gpus) -> None:
    """`cudaFree` waits for the whole GPU, and is called only if the cache holds something."""
    for index in gpus.with_cached_memory():
        gpus.synchronize(index)


def _sleep(gpus: Gpus, cycles: int) -> None:
    def spin() -> None:
        (stream := gpus.current_stream()).prepare_launch()
        stream.launch(roofline.cycles_time(gpus.rank.job.gpu, cycles), capture_site())
        stream.finish_launch()

    if gpus.thread.capture is None:
        spin()
    else:
        gpus.thread.capture.steps.append(spin)


def _stream_for_copies(gpus: Gpus, device: torch.device) -> Stream | None:
    return gpus.current_stream(device) if device.type == "cuda" else None


_FUNCTIONS: dict[str, Override] = {
    **memory_api.FUNCTIONS,
    "cuda.is_available": lambda gpus: gpus.count > 0 and not gpus.thread.hides_gpus,
    "cuda.device_count": lambda gpus: gpus.count,
    "cuda.is_initialized": lambda gpus: gpus.is_initialized,
    "cuda.init": _initialize,
    "cuda.current_device": Gpus.index,
    "cuda._exchange_device": _exchange_device,
    "cuda._maybe_exchange_device": _exchange_device,
    "cuda.can_device_access_peer": lambda gpus, device, peer_device: device != peer_device,
    "cuda.synchronize": Gpus.synchronize,
    "cuda.current_stream": Gpus.current_stream,
    "cuda.default_stream": Gpus.default_stream,
    "cuda.set_stream": lambda gpus, stream: stream and gpus.set_stream(stream),
    "cuda.is_current_stream_capturing": lambda gpus: gpus.is_capturing,
    "cuda.graph_pool_handle": _returning((0, 1)),
    "cuda.get_rng_state": lambda gpus, device=None: _generator(gpus, device).get_state(),
    "cuda.set_rng_state": _set_rng_state,
    "cuda.manual_seed": _manual_seed,
    "cuda.manual_seed_all": Gpus.seed_all,
    "cuda.seed": _seed,
    "cuda.seed_all": lambda gpus: gpus.seed_all(gpus.generator(0).seed()),
    "cuda.initial_seed": lambda gpus: _generator(gpus).initial_seed(),
    "cuda.nccl.version": _returning((2, 28, 9)),
    "cuda.get_sync_debug_mode": _returning(0),
    **{f"cuda.{name}": _returning(0) for name in ("utilization", "memory_usage", "temperature")},
    **{f"cuda.{name}": _returning(0) for name in ("power_draw", "clock_rate")},
    "cuda.empty_cache": _empty_cache,
    "cuda._sleep": _sleep,
    **{f"cuda.{name}": _no_op for name in ("ipc_collect", "set_sync_debug_mode")},
    **{f"cuda.nvtx.{name}": _returning(0) for name in ("range_push", "range_pop", "range_start")},
    **{f"cuda.{name}": _no_op for name in ("nvtx.range_end", "nvtx.mark")},
    **{f"cuda.{name}": _no_op for name in ("profiler.start", "profiler.stop")},
    # torch caches the results of these two for the whole process, which ranks may share.
    "get_device_module": lambda gpus, device=None: _find_device_module(device),
    "nn.parallel._functions._get_stream": _stream_for_copies,
}
# Functions of `torch._C`. Some builds lack them, but torch's Python code calls them in every build.
_BINDINGS: dict[str, Override] = {
    **memory_api.BINDINGS,
    "_cuda_setDevice": _set_device,
    "_host_emptyCache": _no_op,
    "_get_accelerator": lambda gpus, check=False: _CUDA if gpus.count else moves.CPU,
    "_accelerator_getAccelerator": lambda gpus: _CUDA,
    "_accelerator_getDeviceIndex": Gpus.index,
    "_accelerator_setDeviceIndex": _set_device,
    "_accelerator_exchangeDevice": _exchange_device,
    "_accelerator_maybeExchangeDevice": _exchange_device,
    "_accelerator_getStream": Gpus.current_stream,
    "_accelerator_setStream": Gpus.set_stream,
    "_accelerator_synchronizeDevice": Gpus.synchronize,
    "_accelerator_emptyCache": _empty_cache,
    "_accelerator_emptyHostCache": _no_op,
}


def _is_gpu(device: Any) -> bool:
    return device is None or moves.as_device(device).type == "cuda"


def _new_stream(gpus: Gpus, device: Any = None, priority: int = 0, **ids: int) -> Stream | None:
    return gpus.stream_from_pool(device, priority) if _is_gpu(device) and not ids else None


def _new_cuda_event(gpus: Gpus, enable_timing: bool = False, *args: bool, **kwargs: bool) -> Event:
    return Event(gpus, enable_timing)


def _new_event(gpus: Gpus, device: Any = None, **options: bool) -> Event | None:
    return _new_cuda_event(gpus, **options) if _is_gpu(device) else None


def _new_generator(gpus: Gpus, device: Any = "cpu") -> Generator | None:
    is_for_a_gpu = device is not None and _is_gpu(device)
    return Generator(gpus.index(device)) if is_for_a_gpu else None


def _new_tensor(tensor_type: Any, gpus: Gpus, *args: Any, device: Any = None) -> Any:
    return tensor_type(*args).cuda(device)


def _is_tensor(tensor_type: Any, value: object) -> bool:
    return isinstance(value, tensor_type) and tag_of(value) is not None


def _classes() -> Iterator[tuple[object, object]]:
    for original, make, virtual in (
        (torch.cuda.Stream, _new_stream, Stream),
        (torch.Stream, _new_stream, Stream),
        (torch.cuda.Event, _new_cuda_event, Event),
        (torch.Event, _new_event, Event),
        (torch.Generator, _new_generator, Generator),
        (torch.cuda.CUDAGraph, graphs.CUDAGraph, graphs.CUDAGraph),
        (torch.cuda.graph, graphs.GraphCapture, graphs.GraphCapture),
    ):
        yield original, class_stand_in(original, make, virtual.__instancecheck__)
    for original, refusal in _with_originals(refusals.CLASSES):
        yield original, class_stand_in(original, refusal, lambda _: False)
    for name in _TENSOR_TYPES:
        original, tensor_type = (getattr(module, f"{name}Tensor") for module in (torch.cuda, torch))
        make = functools.partial(_new_tensor, tensor_type)
        yield original, class_stand_in(original, make, functools.partial(_is_tensor, tensor_type))


def _with_originals(overrides: dict[str, Override]) -> Iterator[tuple[Any, Override]]:
    """Pairs each override with its original, and skips those that this torch lacks."""
    for path, override in overrides.items():
        with contextlib.suppress(AttributeError):
            yield operator.attrgetter(path)(torch), override


ALIASES = [
    *_classes(),
    *(
        (original, function_stand_in(original, override))
        for original, override in _with_originals(_FUNCTIONS | refusals.FUNCTIONS)
    ),
]


def _missing_binding(*args: object) -> None:
    raise AttributeError("this build of torch has no CUDA")


_BINDING_STAND_INS = {
    name: function_stand_in(getattr(torch._C, name, _missing_binding), override)
    for name, override in _BINDINGS.items()
}


_CUDNN_IS_ACCEPTABLE = function_stand_in(torch.backends.cudnn.is_acceptable, _returning(False))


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
    for name, stand_in in _BINDING_STAND_INS.items():
        patches.set(torch._C, name, stand_in)
    patches.set(torch.backends.cudnn, "is_acceptable", _CUDNN_IS_ACCEPTABLE)
    for module in (torch.autograd, profiler):
        patches.wrap(module, "_supported_activities", _supported_activities)
    patches.wrap(profiler.profile, "__init__", _new_profile)
    patches.callback(setattr, torch.cuda, "__class__", type(torch.cuda))
    torch.cuda.__class__ = _CudaModule

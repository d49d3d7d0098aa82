"""Features that need a real GPU. Each is refused by name before it can touch one."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch

from emulator.cuda.devices import Gpus, current_gpus
from emulator.cuda.stand_ins import Override, function_stand_in
from emulator.runtime.import_hooks import once_imported
from emulator.runtime.patches import Patches

_set_default_tensor_type = torch.set_default_tensor_type
_PACKAGES = ("torch.cuda", "torch.accelerator", "torch.backends")
_SYMMETRIC_MEMORY_FUNCTIONS = frozenset(
    {"empty", "rendezvous", "get_symm_mem_workspace", "get_mem_pool", "get_mempool_allocator"}
    | {"set_backend"}
)


def refusing(what: str) -> Override:
    return lambda gpus, /, *args, **kwargs: gpus.rank.refuse(what)


def refusing_the_caller(binding: str) -> Override:
    """The refusal names the function that the program called, if that was not the binding."""

    def refuse(gpus: Gpus, /, *args: object, **kwargs: object) -> None:
        what, frame = binding, sys._getframe(2)
        while (module := frame.f_globals.get("__name__", "")).startswith(
            _PACKAGES
        ) and frame.f_back:
            what, frame = f"{module}.{frame.f_code.co_name}", frame.f_back
        gpus.rank.refuse(what)

    return refuse


def _lazy_init(gpus: Gpus) -> None:
    """C++ calls this too, before it uses a real GPU. The calling frame then does not name it."""
    if "_lazy_init" not in sys._getframe(2).f_code.co_names:
        gpus.rank.refuse("native code that needs a real GPU")
    gpus.initialize()


def _set_default_type(gpus: Gpus, t: Any) -> None:
    if "cuda" in (t if isinstance(t, str) else t.__module__):
        gpus.rank.refuse("a CUDA type as the default tensor type; torch.set_default_device works")
    _set_default_tensor_type(t)


# The keys of both tables are attribute paths within `torch`.
FUNCTIONS: dict[str, Override] = {
    "cuda._lazy_init": _lazy_init,
    "cuda._compile_kernel": refusing("a custom CUDA kernel (torch.cuda._compile_kernel)"),
    "cuda.jiterator._create_jit_fn": refusing("a custom CUDA kernel (torch.cuda.jiterator)"),
    **dict.fromkeys(
        ("cuda.memory._snapshot", "cuda.memory_snapshot"),
        refusing("a snapshot of the CUDA allocator"),
    ),
    "set_default_tensor_type": _set_default_type,
    **{
        path: refusing(f"torch.{path}")
        for path in (
            *("cuda._get_pynvml_handler", "cuda.memory._use_uvm", "cuda.gds.gds_deregister_buffer"),
            "cuda.green_contexts.get_num_locality_domains",
            "cuda.green_contexts.is_localization_supported",
        )
    },
    **{
        f"cuda.graphs.register_graph_{moment}_hook": refusing("a hook on every CUDA graph")
        for moment in (
            "capture_start",
            "capture_end",
            "replay_start",
            "replay_end",
            "instantiate",
            "destroy",
        )
    },
    **{
        f"nn.parallel.comm.{name}": refusing("nn.DataParallel (torch.nn.parallel.comm)")
        for name in ("scatter", "gather", "broadcast", "broadcast_coalesced")
    },
}
CLASSES: dict[str, Override] = {
    path: refusing(f"torch.{path}")
    for path in (
        *("cuda.CUDAPluggableAllocator", "cuda.MemPool", "cuda.HostMemPool"),
        *("cuda.GreenContext", "cuda.gds.GdsFile", "cuda.LocalizedAllocator"),
    )
}


def _build(build: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Refuses a CUDA extension, whose kernels would fail silently even if they compiled."""
    if gpus := current_gpus():
        arguments = inspect.signature(build).bind(*args, **kwargs).arguments
        has_kernels = any(str(file).endswith((".cu", ".cuh")) for file in arguments["sources"])
        if has_kernels or arguments.get("with_cuda"):
            gpus.rank.refuse(f"the CUDA extension {arguments['name']}")
    return build(*args, **kwargs)


def _refuse_builds(patches: Patches, cpp_extension: Any) -> None:
    patches.wrap(cpp_extension, "_jit_compile", _build)


def _refuse_symmetric_memory(patches: Patches, module: Any) -> None:
    refusal = refusing("symmetric memory (torch.distributed._symmetric_memory)")
    for name in _SYMMETRIC_MEMORY_FUNCTIONS & vars(module).keys():
        patches.set(module, name, function_stand_in(getattr(module, name), refusal))


def install(patches: Patches) -> None:
    once_imported(patches, "torch.utils.cpp_extension", _refuse_builds)
    once_imported(patches, "torch.distributed._symmetric_memory", _refuse_symmetric_memory)

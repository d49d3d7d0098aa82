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
_SYMMETRIC_MEMORY_FUNCTIONS = frozenset(
    {"empty", "rendezvous", "get_symm_mem_workspace", "get_mem_pool", "get_mempool_allocator"}
    | {"set_backend"}
)


def _refusing(what: str) -> Override:
    return lambda gpus, *args, **kwargs: gpus.rank.refuse(what)


def _refuse_lazy_init(gpus: Gpus) -> None:
    """Replaces `_lazy_init`, which every CUDA function without a stand-in calls first."""
    caller = sys._getframe(2)
    module, name = caller.f_globals.get("__name__", ""), caller.f_code.co_name
    is_named = module.startswith("torch.cuda")
    gpus.rank.refuse(f"{module}.{name}" if is_named else "native code that needs a real GPU")


def _set_default_type(gpus: Gpus, t: Any) -> None:
    if "cuda" in (t if isinstance(t, str) else t.__module__):
        gpus.rank.refuse("a CUDA type as the default tensor type; torch.set_default_device works")
    _set_default_tensor_type(t)


# The keys of both tables are attribute paths within `torch`.
FUNCTIONS: dict[str, Override] = {
    "cuda._lazy_init": _refuse_lazy_init,
    "cuda._compile_kernel": _refusing("a custom CUDA kernel (torch.cuda._compile_kernel)"),
    "cuda.jiterator._create_jit_fn": _refusing("a custom CUDA kernel (torch.cuda.jiterator)"),
    "cuda.memory._snapshot": _refusing("a snapshot of the CUDA allocator"),
    "set_default_tensor_type": _set_default_type,
    **{
        path: _refusing(f"torch.{path}")
        for path in ("cuda.caching_allocator_alloc", "accelerator.get_device_capability")
    },
    **{
        f"nn.parallel.comm.{name}": _refusing("nn.DataParallel (torch.nn.parallel.comm)")
        for name in ("scatter", "gather", "broadcast", "broadcast_coalesced")
    },
}
CLASSES: dict[str, Override] = {
    path: _refusing(f"torch.{path}")
    for path in (
        "accelerator.Graph",
        "cuda.CUDAPluggableAllocator",
        "cuda.ExternalStream",
        "cuda.MemPool",
    )
}


def _refuse_kernel(gpus: Gpus, kernel: Any, /, *args: Any, **kwargs: Any) -> None:
    name = getattr(kernel, "base_fn", kernel).__name__  # an autotuner wraps `base_fn`
    gpus.rank.refuse(f"the custom GPU kernel {name}")


def _refuse_launches(patches: Patches, runtime: Any) -> None:
    for kind in (runtime.JITFunction, runtime.Autotuner):
        patches.set(kind, "run", function_stand_in(kind.run, _refuse_kernel))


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
    refusal = _refusing("symmetric memory (torch.distributed._symmetric_memory)")
    for name in _SYMMETRIC_MEMORY_FUNCTIONS & vars(module).keys():
        patches.set(module, name, function_stand_in(getattr(module, name), refusal))


def install(patches: Patches) -> None:
    once_imported(patches, "triton.runtime", _refuse_launches)  # CUDA builds include Triton
    once_imported(patches, "torch.utils.cpp_extension", _refuse_builds)
    once_imported(patches, "torch.distributed._symmetric_memory", _refuse_symmetric_memory)

"""Taking over a composite operator in the dispatcher, where calls from C++ arrive too."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from emulator.cuda.composites import attention, flex, rms_norm
from emulator.cuda.composites.tracers import gpus_that_run
from emulator.cuda.placement import no_torch_function
from emulator.runtime.patches import Patches

_aten = torch.ops.aten
# Each takes the rank's Gpus, then the operator's arguments.
COMPOSITES: dict[Any, Callable[..., Any]] = {
    _aten.scaled_dot_product_attention.default: attention.scaled_dot_product_attention,
    _aten._fused_rms_norm.default: rms_norm.fused_rms_norm,
}


def _kernel(func: Any, on_gpu: Callable[..., Any]) -> Callable[..., Any]:
    def kernel(first: Tensor, *args: Any, **kwargs: Any) -> Any:
        with no_torch_function():
            if (gpus := gpus_that_run(first)) is not None:
                return on_gpu(gpus, first, *args, **kwargs)
            return func.decompose(first, *args, **kwargs)

    return kernel


def install(patches: Patches) -> None:
    attention.install(patches)
    flex.install(patches)
    library = torch.library.Library("aten", "IMPL")
    patches.callback(library._destroy)
    for func, on_gpu in COMPOSITES.items():
        library.impl(func, _kernel(func, on_gpu), "AutogradCPU")

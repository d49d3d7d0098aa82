"""Whether an operator will reach a virtual GPU's kernels."""

from __future__ import annotations

import torch
from torch import Tensor

from emulator.cuda.devices import Gpus, current_gpus
from emulator.cuda.placement import tag_of
from emulator.runtime.control_flow import is_traced


def is_dispatch_off() -> bool:
    is_excluded = torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.Python)
    return is_excluded or not torch._C._len_torch_dispatch_stack()


def gpus_that_run(tensor: Tensor) -> Gpus | None:
    """Returns None unless an operator on this tensor gets the stand-ins for CUDA's kernels."""
    gpus = current_gpus()
    if gpus is None or not gpus.has_tensors or tag_of(tensor) is None:
        return None
    is_transformed = torch._C._are_functorch_transforms_active()
    return None if is_transformed or is_dispatch_off() or is_traced() else gpus

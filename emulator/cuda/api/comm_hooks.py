"""DDP takes its bfloat16 hooks only from a CUDA build of torch.

`torch.version.cuda` stays None everywhere else, since libraries read it to load their own kernels.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from emulator.cuda.devices import current_gpus
from emulator.runtime.patches import Patches

_ANY_VERSION = "12.0"


def _check_as_a_cuda_build(check: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    with Patches() as patches:
        if current_gpus() is not None and torch.version.cuda is None:
            patches.set(torch.version, "cuda", _ANY_VERSION)
        check(*args, **kwargs)


def install(patches: Patches) -> None:
    patches.wrap(DistributedDataParallel, "_check_comm_hook", _check_as_a_cuda_build)

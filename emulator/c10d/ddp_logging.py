"""What DDP's C++ logger says of its backend, which it knows only as a custom one."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from emulator.backends.call_policy import CallPolicy
from emulator.c10d.python_backends import backend_of
from emulator.runtime.patches import Patches

# C++ reads the process's variables, and a rank that is a thread has its own.
_VARIABLES = "MASTER_ADDR", "MASTER_PORT", "TORCH_DISTRIBUTED_DEBUG", "CUDA_VISIBLE_DEVICES"


def _logging_data(get: Callable[[Any], dict[str, object]], model: Any) -> dict[str, object]:
    data = get(model)
    if (backend := backend_of(model.process_group)) is None:
        return data
    policy: CallPolicy = backend.group.policy
    if model.is_multi_device_module:  # C++ sees all virtual GPUs as one device
        data["is_multi_device_module"] = 1
    data["backend_name"] = policy.traits.name
    data |= {name.lower(): os.environ.get(name, "N/A") for name in _VARIABLES}
    return data | policy.logging_data(os.environ, backend.options)


def install(patches: Patches) -> None:
    patches.wrap(DistributedDataParallel, "_get_ddp_logging_data", _logging_data)

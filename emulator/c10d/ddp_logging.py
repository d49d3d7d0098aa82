"""What DDP's C++ logger says of its backend, which it only knows as a custom one."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from emulator.c10d.backends import backend_of
from emulator.runtime.patches import Patches

# C++ reads the process's variables, and a rank that is a thread has its own.
_VARIABLES = "MASTER_ADDR", "MASTER_PORT", "TORCH_DISTRIBUTED_DEBUG", "CUDA_VISIBLE_DEVICES"
_BACKENDS_VARIABLES = {
    "gloo": ("GLOO_SOCKET_IFNAME", "GLOO_DEVICE_TRANSPORT"),
    "nccl": ("NCCL_SOCKET_IFNAME", "NCCL_DEBUG", "NCCL_NTHREADS", "NCCL_IB_TIMEOUT"),
}
# These are also read with TORCH_ in front, which comes first.
_RENAMED = {"nccl": ("NCCL_BLOCKING_WAIT", "NCCL_ASYNC_ERROR_HANDLING")}


def _logging_data(get: Callable[[Any], dict[str, object]], model: Any) -> dict[str, object]:
    data = get(model)
    if (backend := backend_of(model.process_group)) is None:
        return data
    data["backend_name"] = name = backend.group.backend
    for variable in (*_VARIABLES, *_BACKENDS_VARIABLES.get(name, ())):
        data[variable.lower()] = os.environ.get(variable, "N/A")
    for variable in _RENAMED.get(name, ()):
        data[variable.lower()] = os.getenv(f"TORCH_{variable}", os.getenv(variable, "N/A"))
    if name == "gloo":
        data["gloo_num_threads"] = backend.options._threads
    return data


def install(patches: Patches) -> None:
    patches.wrap(DistributedDataParallel, "_get_ddp_logging_data", _logging_data)

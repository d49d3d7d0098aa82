"""How a fake tensor, with which `torch.export` traces, is on a virtual GPU.

One that was really on CUDA would abort a CPU build, and would start a real GPU in a CUDA build. So
torch is given a CPU device with a high index, which it propagates and compares like any other.
"""

from __future__ import annotations

from typing import Any

import torch

WITHOUT_GPUS = "dryrank_without_gpus"  # marks a fake mode whose tensors are all on the CPU
_FIRST = 64  # a device's index has 7 bits
_FAKE = torch._C._TorchDispatchModeKey.FAKE


def is_faking() -> bool:
    return torch._C._get_dispatch_mode(_FAKE) is not None


def fake_device(index: int, mode: object = None) -> torch.device:
    """`mode` is the fake tensor's, which is by default the active one."""
    if getattr(mode or torch._C._get_dispatch_mode(_FAKE), WITHOUT_GPUS, False):
        return torch.device("cpu")
    return torch.device("cpu", _FIRST + index % _FIRST)


def gpu_of(device: torch.device) -> int | None:
    """The inverse of `fake_device`."""
    is_fake = device.type == "cpu" and (device.index or 0) >= _FIRST
    return device.index - _FIRST if is_fake else None


def as_seen(value: Any) -> Any:
    """Returns the device as the program sees it, and any other value as it is."""
    index = gpu_of(value) if isinstance(value, torch.device) else None
    return value if index is None else torch.device("cuda", index)

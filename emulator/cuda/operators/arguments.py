"""What all stand-in kernels do with their arguments."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

StandIns = dict[str, Callable[..., Any]]  # by the overload's name, such as "mm.dtype"
HALVES = (torch.float16, torch.bfloat16)


class NoStandIn(Exception):
    """CUDA may accept this call, but nothing here computes it. The text completes "with ..."."""


def check(condition: object, message: str) -> None:
    """Raises an error that the real kernel raises too."""
    if not condition:
        raise RuntimeError(message)


def working_dtype(tensor: Tensor) -> torch.dtype:
    return torch.float64 if tensor.dtype is torch.float64 else torch.float32


def widened(tensor: Tensor) -> Tensor:
    """In the precision in which a GPU accumulates."""
    return tensor.to(working_dtype(tensor))


def into_out(kernel: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Returns the kernel's `out=` overload."""

    def write(*args: Any, out: Tensor, **kwargs: Any) -> Tensor:
        result = kernel(*args, **kwargs)
        check(
            result.dtype == out.dtype,
            f"Expected out tensor to have dtype {result.dtype}, but got {out.dtype} instead",
        )
        return (out if out.shape == result.shape else out.resize_(result.shape)).copy_(result)

    return write

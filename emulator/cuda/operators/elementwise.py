"""Small operators that CUDA has in more forms than the CPU."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from emulator.cuda.operators.arguments import StandIns, check, into_out

_aten = torch.ops.aten


def _histc(values: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    """For integers, CUDA finds the bin with integer arithmetic, and counts in the input's dtype."""
    if values.is_floating_point() or values.is_complex() or values.dtype is torch.bool:
        return torch.histc(values, bins, min, max)
    check(bins > 0, "bins must be > 0")
    numbers, low, high = values.flatten().long(), int(min), int(max)
    if low == high and len(numbers):
        low, high = int(numbers.min()), int(numbers.max())
    if low == high:
        low, high = low - 1, high + 1
    check(low < high, "max must be larger than min")
    chosen = (numbers[(low <= numbers) & (numbers <= high)] - low) * bins // (high - low)
    return chosen.clamp_(max=bins - 1).bincount(minlength=bins).to(values.dtype)


def _nansum(values: Tensor, *args: Any, dtype: torch.dtype | None = None) -> Any:
    if not values.is_complex():
        return _aten.nansum(values, *args, dtype=dtype)
    wide = values.to(torch.promote_types(values.dtype, torch.complex64))
    return _aten.sum.dim_IntList(wide.masked_fill(wide.isnan(), 0), *args or (None,)).to(
        dtype or values.dtype
    )


def _softmax(kernel: Callable[..., Tensor], values: Tensor, dim: int, to_float: bool) -> Tensor:
    return kernel(values.float() if to_float else values, dim, False)


def _softmax_backward(kernel: Callable[..., Tensor], gradient: Tensor, *args: Any) -> Tensor:
    *rest, input_dtype = args
    return kernel(gradient, *rest, gradient.dtype).to(input_dtype)


def _masked_scale(values: Tensor, mask: Tensor, scale: float) -> Tensor:
    return values * mask * scale


def _fused_dropout(values: Tensor, kept: float, generator: None = None) -> tuple[Tensor, Tensor]:
    mask = torch.empty_like(values, dtype=torch.uint8).bernoulli_(kept)
    return _masked_scale(values, mask, 1 / kept), mask


def _adam(update: Callable[..., None], parameters: list[Tensor], *args: Any, **kwargs: Any) -> None:
    """CUDA can keep the averages of float32 parameters in bfloat16."""
    gradients, *averages, steps = args
    if not (parameters and parameters[0].dtype is torch.float32):
        return update(parameters, *args, **kwargs)
    wide = [[it.float() if it.dtype is torch.bfloat16 else it for it in each] for each in averages]
    update(parameters, gradients, *wide, steps, **kwargs)
    for kept, new in zip(itertools.chain(*averages), itertools.chain(*wide), strict=True):
        if kept is not new:
            kept.copy_(new)
    return None


STAND_INS: StandIns = {
    **{
        f"{name}{variant}": functools.partial(_adam, getattr(_aten, name))
        for name in ("_fused_adam_", "_fused_adamw_")
        for variant in ("", ".tensor_lr")
    },
    "histc": _histc,
    "histc.out": into_out(_histc),
    "nansum": _nansum,
    **{
        name: functools.partial(_softmax, getattr(_aten, name).default._op)
        for name in ("_softmax", "_log_softmax")
    },
    **{
        name: functools.partial(_softmax_backward, getattr(_aten, name).default._op)
        for name in ("_softmax_backward_data", "_log_softmax_backward_data")
    },
    "_masked_scale": _masked_scale,
    "_fused_dropout": _fused_dropout,
}

"""The fused RMS norm, and the operators of SyncBatchNorm."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from emulator.cuda.operators.arguments import StandIns, check, into_out, widened, working_dtype


def _last_dims(shape: Sequence[int]) -> list[int]:
    return list(range(-len(shape), 0))


def reciprocal_rms(input: Tensor, shape: Sequence[int], eps: float | None) -> Tensor:
    eps = torch.finfo(working_dtype(input)).eps if eps is None else eps
    return (widened(input).square().mean(_last_dims(shape), keepdim=True) + eps).rsqrt()


def _rms_norm(
    input: Tensor, shape: Sequence[int], weight: Tensor | None, eps: float | None
) -> tuple[Tensor, Tensor]:
    check(
        list(input.shape[-len(shape) :]) == list(shape)
        and (weight is None or list(weight.shape) == list(shape)),
        f"Given normalized_shape={list(shape)}, expected a weight of that shape and an input "
        f"that ends with it, but got input of size {list(input.shape)}",
    )
    output = input * (rstd := reciprocal_rms(input, shape, eps))
    return (output if weight is None else output.mul_(weight)).to(input.dtype).contiguous(), rstd


def rms_norm_backward(
    grad_out: Tensor,
    input: Tensor,
    shape: Sequence[int],
    rstd: Tensor,
    weight: Tensor | None,
    wanted: Sequence[bool],
) -> tuple[Tensor | None, Tensor | None]:
    normed, gradient = input * rstd, widened(grad_out)
    grad_input = grad_weight = None
    if wanted[0]:
        pull = gradient if weight is None else gradient * weight
        along = (pull * normed).mean(_last_dims(shape), keepdim=True)
        grad_input = ((pull - normed * along) * rstd).to(input.dtype).contiguous()
    if wanted[1] and weight is not None:
        grad_weight = (gradient * normed).sum_to_size(shape).to(weight.dtype)
    return grad_input, grad_weight


def _other_dims(input: Tensor) -> list[int]:
    return [0, *range(2, input.dim())]


def _by_channel(values: Tensor, input: Tensor) -> Tensor:
    return values.reshape(1, -1, *[1] * (input.dim() - 2))


def _stats(input: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(widened(input), _other_dims(input), correction=0)
    return mean, (variance + eps).rsqrt()


def _gather_stats_with_counts(
    input: Tensor,
    mean: Tensor,
    invstd: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    weights = counts.to(mean.dtype).reshape(-1, 1)
    total = weights.sum()
    overall = (mean * weights).sum(0) / total
    within = torch.where(weights > 0, invstd.pow(-2) - eps, 0)
    squares = ((within + (mean - overall).square()) * weights).sum(0)
    for running, value in ((running_mean, overall), (running_var, squares / (total - 1))):
        if running is not None:
            running.lerp_(value.to(running.dtype), momentum)
    return overall, (squares / total + eps).rsqrt()


def _gather_stats(input: Tensor, mean: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    with_counts: list[Any] = [*rest[:-1], mean.new_full((len(mean),), rest[-1])]
    return _gather_stats_with_counts(input, mean, *with_counts)


def _elemt(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    invstd: Tensor,
    eps: float,
) -> Tensor:
    scale = invstd if weight is None else invstd * weight
    output = (input - _by_channel(mean, input)) * _by_channel(scale, input)
    return (output if bias is None else output + _by_channel(bias, input)).to(input.dtype)


def _backward_reduce(
    grad_out: Tensor,
    input: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None,
    input_g: bool,
    weight_g: bool,
    bias_g: bool,
) -> tuple[Tensor | None, ...]:
    gradient, dims = widened(grad_out), _other_dims(input)
    sum_dy = gradient.sum(dims)
    sum_dy_xmu = (gradient * (input - _by_channel(mean, input))).sum(dims)
    dtype = sum_dy.dtype if weight is None else weight.dtype
    return (
        sum_dy if input_g else None,
        sum_dy_xmu if input_g else None,
        (sum_dy_xmu * invstd).to(dtype) if weight_g else None,
        sum_dy.to(dtype, copy=True) if bias_g else None,
    )


def _backward_elemt(
    grad_out: Tensor,
    input: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None,
    sum_dy: Tensor,
    sum_dy_xmu: Tensor,
    count: Tensor,
) -> Tensor:
    total = count.sum()
    slope = _by_channel(invstd.square() * sum_dy_xmu / total, input)
    shifted = grad_out - _by_channel(sum_dy / total, input)
    scale = _by_channel(invstd if weight is None else invstd * weight, input)
    return ((shifted - (input - _by_channel(mean, input)) * slope) * scale).to(input.dtype)


STAND_INS: StandIns = {
    "_fused_rms_norm": _rms_norm,
    "_fused_rms_norm_backward": rms_norm_backward,
    "batch_norm_stats": _stats,
    "batch_norm_gather_stats": _gather_stats,
    "batch_norm_gather_stats_with_counts": _gather_stats_with_counts,
    "batch_norm_elemt": _elemt,
    "batch_norm_elemt.out": into_out(_elemt),
    "batch_norm_backward_reduce": _backward_reduce,
    "batch_norm_backward_elemt": _backward_elemt,
}

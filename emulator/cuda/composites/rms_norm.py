"""On a GPU, the RMS norm is one operator in each pass, for which DTensor has rules of its own."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from emulator.cuda.devices import Gpus
from emulator.cuda.operators.norms import reciprocal_rms, rms_norm_backward

_forward = torch.ops.aten._fused_rms_norm.default
_backward: Any = torch.ops.aten._fused_rms_norm_backward.default


class FusedRmsNorm(torch.autograd.Function):
    """torch's own derivative is out of reach, since the operator is a composite for the CPU."""

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, shape: Sequence[int], weight: Tensor | None, eps: float | None
    ) -> tuple[Tensor, Tensor]:
        with torch._C.DisableTorchFunction(), torch._C._AutoDispatchBelowAutograd():
            output, rstd = _forward(input, shape, weight, eps)
        ctx.shape, ctx.eps = shape, eps
        ctx.save_for_backward(input, rstd, weight)
        ctx.mark_non_differentiable(rstd)
        ctx.set_materialize_grads(False)
        return output, rstd

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        if gradient is None:
            return None, None, None, None
        input, rstd, weight = ctx.saved_tensors
        wanted, backward = [ctx.needs_input_grad[0], ctx.needs_input_grad[2]], _backward
        if torch.is_grad_enabled():  # the gradients must be differentiable in their turn
            rstd, backward = reciprocal_rms(input, ctx.shape, ctx.eps), rms_norm_backward
        grad_input, grad_weight = backward(gradient, input, ctx.shape, rstd, weight, wanted)
        return grad_input, None, grad_weight, None


def fused_rms_norm(
    gpus: Gpus, input: Tensor, shape: Sequence[int], weight: Tensor | None, eps: float | None
) -> Any:
    is_fusable = input.is_floating_point() and (weight is None or weight.dtype == input.dtype)
    if not is_fusable or forward_ad._current_level >= 0:
        return _forward.decompose(input, shape, weight, eps)
    return FusedRmsNorm.apply(input, shape, weight, eps)  # type: ignore[no-untyped-call]

"""`flex_attention` on a GPU is one operator in each pass, as the compiler would make it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from emulator.cuda.composites.tracers import gpus_that_run
from emulator.cuda.operators import mods
from emulator.cuda.operators.arguments import check, working_dtype
from emulator.cuda.operators.flex import FlexInputs
from emulator.runtime.import_hooks import once_imported
from emulator.runtime.patches import Patches

_INDICES = [torch.int64] * 4


def _with_tensors(inputs: FlexInputs, tensors: tuple[Tensor, ...]) -> FlexInputs:
    """The inverse of `_tensors_of`, for inputs whose lists have the right lengths."""
    rest = iter(tensors[3:])
    score_buffers, mask_buffers, blocks = (
        [next(rest) for _ in each]
        for each in (inputs.score_buffers, inputs.mask_buffers, inputs.blocks)
    )
    return FlexInputs(*tensors[:3], *inputs[3:])._replace(  # type: ignore[call-arg, arg-type]
        score_buffers=score_buffers, mask_buffers=mask_buffers, blocks=blocks
    )


def _tensors_of(inputs: FlexInputs) -> tuple[Tensor, ...]:
    return *inputs[:3], *inputs.score_buffers, *inputs.mask_buffers, *inputs.blocks


class FlexAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: FlexInputs, wants_max: bool, *tensors: Tensor) -> Any:
        output, logsumexp, max_scores = torch.ops.dryrank.flex_attention(*inputs, wants_max)
        ctx.save_for_backward(output, logsumexp, *tensors)
        ctx.outline = _with_tensors(inputs, (None,) * len(tensors))  # type: ignore[arg-type]
        ctx.mark_non_differentiable(max_scores)
        ctx.set_materialize_grads(False)
        return output, logsumexp, max_scores

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor | None, pull: Tensor | None, _: None) -> Any:
        output, logsumexp, *tensors = ctx.saved_tensors
        inputs = _with_tensors(ctx.outline, tuple(tensors))
        wanted = [at for at in range(len(inputs.score_buffers)) if ctx.needs_input_grad[5 + at]]
        grad_output = torch.zeros_like(output) if grad_output is None else grad_output
        found = torch.ops.dryrank.flex_attention_backward(
            *inputs, output, logsumexp, grad_output, pull, wanted
        )
        gradients = dict(zip((0, 1, 2, *(3 + at for at in wanted)), found, strict=True))
        return None, None, *map(gradients.get, range(len(tensors)))


def _attend(
    unfused: Callable[..., Any],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor],
    block_mask: tuple[Any, ...],
    scale: float,
    options: dict[str, Any],
) -> Any:
    """Replaces the higher-order operator. `block_mask` is what `BlockMask.as_tuple` returns."""
    if gpus_that_run(query) is None:
        return unfused(query, key, value, score_mod, block_mask, scale, options)
    if torch.is_autocast_enabled("cuda") and query.dtype is not torch.float64:
        query, key, value = (it.to(torch.get_autocast_dtype("cuda")) for it in (query, key, value))
    try:
        scoring = mods.record(score_mod, working_dtype(query), *_INDICES)
        masking = mods.record(block_mask[-1], *_INDICES)
    except (RuntimeError, TypeError):  # it needs values, or has a fault that torch will name
        return unfused(query, key, value, score_mod, block_mask, scale, options)
    blocks = [tensor for tensor in block_mask[2:6] if tensor is not None]
    inputs = FlexInputs(query, key, value, blocks, block_mask[-3:-1], scale, *scoring, *masking)
    tensors = _tensors_of(inputs)
    check(
        block_mask[7] is not None
        or not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)),
        "BlockMask q_indices is None. Backward pass requires q_indices to be computed. "
        "Please create the BlockMask with compute_q_blocks=True",
    )
    return FlexAttention.apply(inputs, options["OUTPUT_MAX"], *tensors)  # type: ignore[no-untyped-call]


def _patch(patches: Patches, module: Any) -> None:
    patches.wrap(module, "flex_attention_hop", _attend)
    # Under `torch.compile`, which runs eagerly, torch would warn that it was not compiled.
    patches.set(module, "_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG", True)


def install(patches: Patches) -> None:
    once_imported(patches, "torch.nn.attention.flex_attention", _patch)

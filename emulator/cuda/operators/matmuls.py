"""Matrix products with an `out_dtype`, in groups, and of scaled float8 matrices."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from emulator.cuda.operators.arguments import HALVES, NoStandIn, StandIns, check, into_out

_FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_BLOCK = 128
_ROW_WISE, _BY_1X128, _BY_128X128 = 1, 4, 5  # of `ScalingType`


def _with_out_dtype(product: Callable[..., Tensor], /, *args: Any, **factors: Any) -> Tensor:
    *added, left, right, dtype = args
    check(
        left.dtype == right.dtype,
        f"mat1 and mat2 must have the same dtype, but got {left.dtype} and {right.dtype}",
    )
    check(
        dtype == left.dtype or (dtype is torch.float32 and left.dtype in HALVES),
        "out_dtype must be the same as input dtype or fp32 for fp16/bf16 inputs",
    )
    check(
        all(it.dtype in (dtype, left.dtype) for it in added),
        "self dtype must match either out_dtype or mat1 dtype",
    )
    return product(*(it.to(dtype) for it in (*added, left, right)), **factors)


def _grouped(left: Tensor, right: Tensor, offs: Tensor | None = None, *rest: Any) -> Tensor:
    """torch leaves what is past the last group unwritten, which would differ from run to run."""
    result: Tensor = torch.ops.aten._grouped_mm(left, right, offs, *rest)
    if offs is not None and left.dim() != right.dim():
        (result if left.dim() == 2 else result.mT)[int(offs[-1]) if len(offs) else 0 :] = 0
    return result


def _check_float8(left: Tensor, right: Tensor, *scales: Tensor) -> None:
    if any(it.dtype is torch.float4_e2m1fn_x2 for it in (left, right)) or any(
        scale.itemsize == 1 for scale in scales
    ):
        raise NoStandIn("the scales of an MX or NVFP4 format")
    check(
        left.dtype in _FLOAT8 and right.dtype in _FLOAT8,
        f"Expected mat1 and mat2 to be Float8 matrices, got {left.dtype} and {right.dtype}",
    )
    check(
        torch.float8_e4m3fn in (left.dtype, right.dtype),
        "Multiplication of two Float8_e5m2 matrices is not supported",
    )
    check(
        all(scale.dtype is torch.float32 for scale in scales),
        "Invalid scaling configuration. Both scales must be float (fp32) tensors.",
    )
    check(
        right.shape[-2] % 16 == 0 and right.shape[-1] % 16 == 0,
        f"mat2 shape {tuple(right.shape)} must be divisible by 16",
    )


def _dequantized(matrix: Tensor, scale: Tensor) -> Tensor:
    """Along each dimension there is one scale, one for each element, or one for each block."""
    scale = scale.reshape(1, 1) if scale.numel() == 1 else scale
    problem = (
        f"Invalid scaling configuration. A scale of shape {list(scale.shape)} "
        f"does not fit a matrix of shape {list(matrix.shape)}."
    )
    check(scale.dim() == 2, problem)
    for dim, size in enumerate(matrix.shape):
        if scale.shape[dim] not in (1, size):
            check(scale.shape[dim] == -(-size // _BLOCK), problem)
            scale = scale.repeat_interleave(_BLOCK, dim).narrow(dim, 0, size)
    return matrix.float() * scale


def _scaled(
    left: Tensor,
    right: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> Tensor:
    check(left.dim() == right.dim() == 2, "mat1 and mat2 must be matrices")
    _check_float8(left, right, scale_a, scale_b)
    result = _dequantized(left, scale_a) @ _dequantized(right, scale_b)
    if bias is not None:
        result += bias.flatten()
    if (dtype := out_dtype or left.dtype) in _FLOAT8:
        result *= 1 if scale_result is None else scale_result
        result.clamp_(torch.finfo(dtype).min, torch.finfo(dtype).max)
    return result.to(dtype)


def _only_scale(scales: Sequence[Tensor], contraction_dim: Sequence[int]) -> Tensor:
    if len(scales) != 1 or list(contraction_dim) not in ([], [1, 0], [-1, -2]):
        raise NoStandIn("two levels of scales, or other contracted dimensions")
    return scales[0]


def _by_blocks_of_rows(scale: Tensor, recipe: int, depth: int) -> Tensor:
    """Returns the scales as (rows, depth). Those of square blocks come transposed and padded."""
    return scale[: -(-depth // _BLOCK)].T if recipe == _BY_128X128 else scale


def _scaled_by_recipe(*args: Any) -> Tensor:
    left, right, scales_a, recipe_a, _, scales_b, recipe_b, _, bias, dtype, *rest = args
    scale_a, scale_b = (_only_scale(it, rest[0] if rest else ()) for it in (scales_a, scales_b))
    scale_a = _by_blocks_of_rows(scale_a, recipe_a[0], left.shape[-1])
    if recipe_b[0] in (_BY_1X128, _BY_128X128):
        scale_b = _by_blocks_of_rows(scale_b, recipe_b[0], left.shape[-1]).T
    elif recipe_b[0] == _ROW_WISE:
        scale_b = scale_b.reshape(1, -1)
    return _scaled(left, right, scale_a, scale_b, bias, None, dtype)


def _scaled_grouped(
    left: Tensor,
    right: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> Tensor:
    _check_float8(left, right, scale_a, scale_b)
    check(
        out_dtype in (None, torch.bfloat16),
        "Only bf16 high precision output types are supported for grouped gemm",
    )
    if offs is not None and left.dim() == right.dim() == 2:  # each group has scales of its own
        result = _grouped(left.float(), right.float(), offs, bias)
        result *= scale_a.view(len(offs), len(left), 1) * scale_b.view(len(offs), 1, -1)
    else:
        left, right = left.float() * scale_a[..., None], right.float() * scale_b[..., None, :]
        result = _grouped(left, right, offs, bias)
    return result.bfloat16()


def _scaled_grouped_by_recipe(*args: Any) -> Tensor:
    left, right, scales_a, _, _, scales_b, _, _, *rest = args
    offs, bias, dtype, dims = itertools.islice(itertools.chain(rest, itertools.repeat(None)), 4)
    scale_a, scale_b = (_only_scale(it, dims or ()) for it in (scales_a, scales_b))
    return _scaled_grouped(left, right, scale_a, scale_b, offs, bias, None, dtype)


_WITH_OUT_DTYPE: StandIns = {
    f"{name}.dtype": functools.partial(_with_out_dtype, getattr(torch, name))
    for name in ("mm", "bmm", "addmm", "baddbmm")
}
_SCALED: StandIns = {
    "_scaled_mm": _scaled,
    "_scaled_mm_v2": _scaled_by_recipe,
    "_scaled_grouped_mm": _scaled_grouped,
    "_scaled_grouped_mm_v2": _scaled_grouped_by_recipe,
}
STAND_INS: StandIns = {
    **_WITH_OUT_DTYPE,
    **{f"{name}_out": into_out(kernel) for name, kernel in _WITH_OUT_DTYPE.items()},
    **_SCALED,
    **{f"{name}.out": into_out(kernel) for name, kernel in _SCALED.items()},
    "_grouped_mm": _grouped,
}

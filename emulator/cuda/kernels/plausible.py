"""The values that stand in for those of a skipped operator. They are the same on all ranks."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor

from emulator.cuda import marks
from emulator.cuda.kernels.outlines import Args, Kwargs, map_tensors
from emulator.cuda.kernels.schemas import Operator
from emulator.cuda.placement import tensors_among
from emulator.model.made_up import Grade

_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2
_REDUCTION = getattr(torch.Tag, "reduction", None)
_UNSCALE = "_amp_foreach_non_finite_check_and_unscale_"
_FINITE_CHECKS = frozenset({"isnan", "isinf", "isposinf", "isneginf", _UNSCALE})
# Other kernels may trust their arguments for the sizes, and so cannot run on one element.
_ON_ONE_ELEMENT = frozenset({"_local_scalar_dense", "equal", "allclose", "is_nonzero", "fill_"})
_COPIES = frozenset({"clone", "_to_copy", "copy_", "cat", "stack", "index_select", "gather"})
_SCATTERS = frozenset({"scatter", "scatter_"})
_CHOOSE_INDICES = frozenset({"argmax", "argmin", "argsort", "multinomial"})


def grade_of_results(operator: Operator, args: Args, of_inputs: Grade) -> Grade:
    return min(of_inputs, Grade.ASSUMED_FINITE) if _checks_finite(operator, args) else of_inputs


def _checks_finite(operator: Operator, args: Args) -> bool:
    """torch makes `isfinite` of `x == x` and `abs(x) != inf`."""
    if operator.name in ("eq", "ne", "lt"):
        other = args[1]
        if isinstance(other, Tensor):
            return other.is_set_to(args[0])
        return type(other) is float and math.isinf(other)
    return operator.name in _FINITE_CHECKS


def keeps_its_values(operator: Operator) -> bool:
    """Whether what the operator writes in place is best left as it was: nothing has overflowed."""
    return operator.name == _UNSCALE


@functools.lru_cache(maxsize=64)
def _spread(count: int) -> Tensor:
    """From 0.5 to 1.5, beginning with 1. Equal scores would send all tokens to one expert."""
    return (torch.arange(count, dtype=torch.float64, device="cpu") * _GOLDEN_RATIO + 0.5) % 1 + 0.5


def is_float(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def fill(tensor: Tensor, typical: float = 0) -> None:
    """torch's modes must be switched off."""
    if is_float(tensor.dtype) and 0 not in tensor.stride():
        tensor.data.copy_(_spread(tensor.numel()).view(tensor.shape))
    else:
        tensor.data.fill_(1 if is_float(tensor.dtype) else round(typical))


def fill_result(
    tensor: Tensor, operator: Operator, args: Args, kwargs: Kwargs, typical: float
) -> None:
    if tensor.dtype is torch.int64 and (choices := _choices(operator, args, kwargs)):
        dim = operator.argument("dim", args, kwargs)
        is_along = type(dim) is int and tensor.dim() == args[0].dim() > 0
        rows = tensor.movedim(dim, -1) if is_along else tensor
        rows.copy_(torch.arange(rows.numel(), device="cpu").view(rows.shape) % choices)
    else:
        fill(tensor, typical)


def _choices(operator: Operator, args: Args, kwargs: Kwargs) -> int:
    """Among how many an operator that returns indices chooses. They are chosen in turn."""
    names = [it.name for it in operator.func._schema.returns]
    if operator.name not in _CHOOSE_INDICES and "indices" not in names:
        return 0
    dim = -1 if operator.name == "multinomial" else operator.argument("dim", args, kwargs)
    return int(args[0].shape[dim] if type(dim) is int and args[0].dim() else args[0].numel())


def typical_result(operator: Operator, args: Args, kwargs: Kwargs) -> Any:
    """Returns the mean of an integer result, as far as the means of the inputs tell, or else 0.

    So a check for NaN finds none, and a one-hot mask gives each expert its share of the tokens.
    """
    name, read = operator.name, operator.tensors_at(operator.read, args, kwargs)
    if name in ("ones", "ones_like", "new_ones"):
        return 1
    if name in _SCATTERS:
        return _mean(args[0]) + args[2].numel() / max(args[0].numel(), 1)
    if name in _COPIES and read:
        return _mean(read[0])
    if name == "sum" and not is_float(args[0].dtype):
        dims = operator.argument("dim", args, kwargs) or range(args[0].dim())
        return _mean(args[0]) * math.prod(args[0].shape[dim] for dim in dims)
    if not (operator.is_pointwise or _REDUCTION in operator.func.tags or name in _ON_ONE_ELEMENT):
        return 0
    try:
        result = operator.run(*map_tensors(args, kwargs, functools.cache(_one_element)))
        tensors = tensors_among([result])
        return tensors[0].flatten()[0].item() if tensors else result
    except (RuntimeError, IndexError, ValueError):
        return 0


def _mean(tensor: Tensor) -> float:
    absent = [mark for mark in marks.marks_of((tensor,)) if mark.is_absent]
    return 1 if is_float(tensor.dtype) else absent[0].typical if absent else 0


def count_nonzero(mask: Tensor) -> int:
    if marks.is_absent(mask):
        return round(mask.numel() * min(abs(_mean(mask)), 1))
    return int(mask.count_nonzero())


def _one_element(tensor: Tensor) -> Tensor:
    shape = (1,) * tensor.dim()
    if marks.is_absent(tensor):
        return torch.full(shape, math.ceil(_mean(tensor)), dtype=tensor.dtype, device="cpu")
    return tensor.as_strided(shape, shape).clone() if tensor.numel() else tensor

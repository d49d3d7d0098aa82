"""The mistakes in a skipped operator's arguments that its meta kernel does not find."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable

import torch
from torch import Tensor

from emulator.cuda import marks
from emulator.cuda.kernels.deferring import as_a_kernel
from emulator.cuda.kernels.outlines import Args, Kwargs, map_tensors
from emulator.cuda.kernels.schemas import Operator

# These check all sizes before they use them, so they can be tried on tensors of one element.
_CHECK_DTYPES = frozenset(
    {"mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "dot", "convolution", "nll_loss_forward"}
)
_OF_A_DTYPE = re.compile(r"dtype|scalar type|type \(")


def check_dtypes(operator: Operator, args: Args, kwargs: Kwargs) -> None:
    """torch's modes must be switched off."""
    if operator.name in _CHECK_DTYPES:
        try:
            operator.run(*map_tensors(args, kwargs, _one_zero))
        except RuntimeError as error:
            if _OF_A_DTYPE.search(str(error)):
                raise


def _one_zero(like: Tensor) -> Tensor:
    return torch.zeros((1,) * like.dim(), dtype=like.dtype, device="cpu")


def of_indices(
    operator: Operator, args: Args
) -> tuple[Callable[[list[Tensor]], None] | None, list[Tensor]]:
    """Returns a check of the operator's tokens or labels, and those."""
    if operator.name == "embedding":
        return functools.partial(_check, "index out of range in self", len(args[0]), None), [
            args[1]
        ]
    if operator.name == "nll_loss_forward":
        message = "Target {} is out of bounds."
        return functools.partial(_check, message, args[0].shape[-1], args[4]), [args[1]]
    return None, []


def _check(message: str, count: int, ignored: int | None, tensors: list[Tensor]) -> None:
    with as_a_kernel():
        (indices,) = tensors
        if not marks.grade_of(tensors):
            wrong = set(indices[(indices < 0) | (indices >= count)].tolist()) - {ignored}
            if wrong:
                raise IndexError(message.format(min(wrong)))

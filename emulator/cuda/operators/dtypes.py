"""Dtypes for which a CUDA kernel exists and the CPU's does not. They are computed in a wider one.

The tables follow torch's own record of its operators, OpInfo, and a test holds them to it.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from emulator.cuda.operators.arguments import NoStandIn

_NOT_IMPLEMENTED = re.compile(r"not implemented for '(\w+)'")
_NAMED = {"Half": torch.float16, "BFloat16": torch.bfloat16}
# CUDA has 16-bit floats for everything but these.
_WITHOUT_HALVES = re.compile(
    r"(linalg|special|bitwise|histogram|cholesky|cdist|pdist|ctc_loss|triangular_solve|lu|geqrf)"
    r"(dd)?(_.*)?|bincount|gcd|lcm|ormqr|polar|tri[lu]_indices|upsample_inter_area2d"
    r"|i?(and|or|xor|[lr]shift)"
)
_WITH_COMPLEX_HALF = re.compile(
    r"(a?(cos|sin|tan)h?|angle|div|exp|lerp|log|logaddexp|pow|prod|r?sqrt|sigmoid|sum|trace)"
    r"(_backward)?"
)
_WITH_BOOL = frozenset({"abs", "trace"})
_MOVE_ELEMENTS = frozenset({"gather", "scatter"})
# OpInfo says little of these, so nothing tells whether CUDA would raise too.
_UNRECORDED = re.compile(r"Float[48]_\w+|UInt(16|32|64)")


def _widening(name: str, kind: str) -> dict[torch.dtype, torch.dtype]:
    """Returns nothing if CUDA lacks this kind of element too."""
    if kind in _NAMED and not _WITHOUT_HALVES.fullmatch(name):
        return {_NAMED[kind]: torch.float32}
    if kind == "ComplexHalf" and _WITH_COMPLEX_HALF.fullmatch(name):
        return {torch.complex32: torch.complex64, torch.float16: torch.float32}
    if kind == "Bool" and name in _WITH_BOOL:
        return {torch.bool: torch.uint8}
    if kind.startswith("Float8") and name in _MOVE_ELEMENTS:
        return {getattr(torch, kind.lower()): torch.float32}
    if _UNRECORDED.fullmatch(kind) or (kind == "ComplexHalf" and name.startswith("foreach")):
        raise NoStandIn(f"{kind} elements")
    return {}


def wider_kernel(func: Any, error: Exception) -> Callable[..., Any] | None:
    """Returns a kernel for the call that raised this error, unless CUDA would raise it too."""
    if func.namespace != "aten" or not (missing := _NOT_IMPLEMENTED.search(str(error))):
        return None
    if not (wider := _widening(func._opname.strip("_"), missing[1])):
        return None
    narrower = {wide: narrow for narrow, wide in wider.items()}
    written = {it.name for it in func._schema.arguments if it.alias_info and it.alias_info.is_write}

    def kernel(*args: Any, **kwargs: Any) -> Any:
        wide_args, wide_kwargs = tree_map(lambda it: _converted(it, wider), (args, kwargs))
        result = func._op(*wide_args, **wide_kwargs)
        names = [*[argument.name for argument in func._schema.arguments][: len(args)], *kwargs]
        given, wide = (*args, *kwargs.values()), (*wide_args, *wide_kwargs.values())
        originals = {}
        for name, original, copy in zip(names, given, wide, strict=True):
            if name in written and isinstance(copy, Tensor):
                if original.shape != copy.shape:
                    original.resize_(copy.shape)
                originals[id(copy)] = original.copy_(copy)
        return tree_map(lambda it: originals.get(id(it), _converted(it, narrower)), result)

    return kernel


def _converted(value: Any, dtypes: dict[torch.dtype, torch.dtype]) -> Any:
    if isinstance(value, Tensor):
        return value.to(dtypes.get(value.dtype, value.dtype))
    return dtypes.get(value, value) if isinstance(value, torch.dtype) else value

"""CUDA's mathematical library. In Triton's interpreter, its functions would all return None."""

from __future__ import annotations

import functools
import operator
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from emulator.runtime.patches import Patches

_NAMED_AS_IN_TORCH = """
    abs acos acosh asin asinh atan atan2 atanh ceil copysign cos cosh erf erfc erfinv exp exp2 expm1
    floor fmod hypot isinf isnan lgamma log log10 log1p log2 nextafter pow rsqrt signbit sin sinh
    sqrt tan tanh trunc
"""
_FUNCTIONS: dict[str, Callable[..., torch.Tensor]] = {
    **{name: getattr(torch, name) for name in _NAMED_AS_IN_TORCH.split()},
    **{f"fast_{name}f": getattr(torch, name) for name in ("cos", "exp", "log", "sin", "tanh")},
    **dict.fromkeys(("rint", "nearbyint"), torch.round),
    **dict.fromkeys(("div_rn", "fast_dividef"), operator.truediv),
    "erfcx": torch.special.erfcx,
    "fma": lambda x, y, z: x * y + z,
    "llrint": lambda x: x.round().long(),
    "round": lambda x: (x.abs() + 0.5).floor().copysign(x),
}


def _compute(interpreter: Any, name: str, *args: Any) -> Any:
    if name not in _FUNCTIONS:
        raise NotImplementedError(f"it calls libdevice.{name}")
    tl, operands = interpreter.tl, list(map(interpreter.interpreter_semantic.to_tensor, args))
    exact = _FUNCTIONS[name](*(torch.tensor(it.handle.data.astype(float)) for it in operands))
    integers = {torch.bool: tl.int1, torch.int64: tl.int64}
    dtype = integers.get(exact.dtype, operands[0].dtype)
    values = np.asarray(exact.tolist()).astype(interpreter._get_np_dtype(dtype))
    is_block = any(each.type.is_block() for each in operands)
    kind = tl.block_type(dtype, list(values.shape)) if is_block else dtype
    return tl.tensor(interpreter.TensorHandle(values, dtype), kind)


class _Library:
    def __init__(self, interpreter: Any) -> None:
        self._interpreter = interpreter

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return functools.partial(_compute, self._interpreter, name)


def provide(patches: Patches, interpreter: Any, namespace: dict[str, Any]) -> None:
    """Replaces the module, and what was imported from it, among a kernel's globals."""
    library = _Library(interpreter)
    for name, value in list(namespace.items()):
        stand_in: object
        if type(value) is types.ModuleType and value.__name__.endswith(".libdevice"):
            stand_in = library
        elif type(value) is types.FunctionType and str(value.__module__).endswith(".libdevice"):
            stand_in = getattr(library, value.__name__)
        else:
            continue
        patches.callback(namespace.__setitem__, name, value)
        namespace[name] = stand_in

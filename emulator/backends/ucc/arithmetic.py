"""How the UCC library reduces on the CPU."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from emulator.backends.common_checks import BITWISE_OPS
from emulator.backends.gloo.ring import Array, numpy_dtype
from emulator.model.chunks import Chunk
from emulator.model.tensors import is_floating_point

_COMBINE: dict[str, Callable[[Array, Array], Array]] = {
    "SUM": np.add,
    "AVG": np.add,
    "PRODUCT": np.multiply,
    "MIN": lambda one, other: np.where(one < other, one, other),
    "MAX": lambda one, other: np.where(one > other, one, other),
    "BAND": np.bitwise_and,
    "BOR": np.bitwise_or,
    "BXOR": np.bitwise_xor,
}


def can_reduce(dtype: str, op: str) -> bool:
    return dtype != "float16" and not (op in BITWISE_OPS and is_floating_point(dtype))


def reduce(buffers: Sequence[Array], dtype: str, op: str, factor: float | None = None) -> Array:
    """Takes and returns bytes. bfloat16 is added up as float32, and then cut short."""
    values: list[Any] = [buffer.view(numpy_dtype(dtype)) for buffer in buffers]
    with np.errstate(all="ignore"):
        if dtype == "bfloat16":
            total = functools.reduce(_COMBINE[op], [each.astype(np.float32) for each in values])
            bits = (total * np.float32(factor or 1)).view(np.uint32)
            total = (bits >> 16).astype(np.uint16)
        else:
            total = _in_halves(values, op) if op in ("MIN", "MAX") else _in_order(values, op)
            total = total if factor is None else _scaled(total, factor)
    result: Array = total.view(np.uint8)
    return result


def scale(data: Chunk, dtype: str, factor: float) -> Chunk:
    """Turns a sum on a GPU into an average."""
    return _scaled(np.frombuffer(data, numpy_dtype(dtype)), factor).tobytes()


def _scaled(values: Array, factor: float) -> Array:
    return (values.astype(np.float64) * factor).astype(values.dtype)


def _in_order(values: Sequence[Array], op: str) -> Array:
    return functools.reduce(_COMBINE[op], values)


def _in_halves(values: Sequence[Array], op: str) -> Array:
    """The grouping settles where a NaN survives."""
    if not 4 <= len(values) <= 8:
        return _in_order(values, op)
    half = len(values) // 2
    return _COMBINE[op](_in_halves(values[:half], op), _in_halves(values[half:], op))

"""A tensor without its values: all that a backend's checks and plans need to know of it."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from emulator.model.operations import Shape

_SCALAR_TYPES = {
    "float16": "Half",
    "bfloat16": "BFloat16",
    "float32": "Float",
    "float64": "Double",
    "uint8": "Byte",
    "int8": "Char",
    "int16": "Short",
    "int32": "Int",
    "int64": "Long",
    "complex32": "ComplexHalf",
    "complex64": "ComplexFloat",
    "complex128": "ComplexDouble",
}
_CHANNELS_LAST = {4: (0, 2, 3, 1), 5: (0, 2, 3, 4, 1)}  # by the number of dimensions


@functools.cache
def itemsize(dtype: str) -> int:
    bits = re.search(r"\d+", dtype)
    return max(int(bits[0]) // 8, 1) if bits else 1


def is_floating_point(dtype: str) -> bool:
    return "float" in dtype


def is_complex(dtype: str) -> bool:
    return dtype.startswith("complex")


def real_dtype(dtype: str) -> str:
    """Returns the dtype of a complex number's parts, and any other dtype as it is."""
    return f"float{4 * itemsize(dtype)}" if is_complex(dtype) else dtype


def scalar_type_name(dtype: str) -> str:
    """Returns the name that C++ prints for a dtype, such as Float or Long."""
    return _SCALAR_TYPES.get(dtype) or dtype.capitalize().replace("Uint", "UInt")


def promote_types(one: str, other: str) -> str:
    """Does what `torch.promote_types` does."""
    lower, higher = sorted((one, other), key=_promotion_order)
    if is_complex(higher) and is_floating_point(lower):
        return f"complex{8 * max(itemsize(higher), 2 * itemsize(lower))}"
    if lower != higher and _promotion_order(lower) == _promotion_order(higher):
        return "float32" if is_floating_point(lower) else "int16"
    return higher


def _promotion_order(dtype: str) -> tuple[bool, bool, bool, int]:
    return is_complex(dtype), is_floating_point(dtype), dtype != "bool", itemsize(dtype)


class TensorSpec(NamedTuple):
    dtype: str  # as torch names it, without "torch."
    shape: Shape
    strides: Shape | None = None  # None if the tensor is contiguous
    gpu: int | None = None
    is_sparse: bool = False

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * itemsize(self.dtype)

    @property
    def rows(self) -> int:
        """The size of the first dimension. Like `size(0)`, it raises for a scalar."""
        if not self.shape:
            raise IndexError("Dimension specified as 0 but tensor has no dimensions")
        return self.shape[0]

    @property
    def is_contiguous(self) -> bool:
        return self.strides is None and not self.is_sparse

    @property
    def is_channels_last(self) -> bool:
        order = _CHANNELS_LAST.get(len(self.shape))
        return order is not None and self._is_dense_in(order)

    @property
    def dim_order(self) -> tuple[int, ...] | None:
        """The dimensions from the outermost in memory: () if contiguous, None if not dense."""
        if self.strides is None:
            return ()
        order = self._dims_by_stride()
        if not self._is_dense_in(order):
            return None
        return tuple(dim for dim in order if self.shape[dim] > 1)

    def _dims_by_stride(self) -> list[int]:
        strides = self.strides or ()
        return sorted(range(len(strides)), key=strides.__getitem__, reverse=True)

    def _dense_strides(self, order: Sequence[int]) -> Shape:
        strides, step = [0] * len(order), 1
        for dim in reversed(order):
            strides[dim], step = step, step * self.shape[dim]
        return tuple(strides)

    def _is_dense_in(self, order: Sequence[int]) -> bool:
        actual = self.strides or self._dense_strides(range(len(self.shape)))
        steps = zip(self.shape, actual, self._dense_strides(order), strict=True)
        return all(size == 1 or stride == dense for size, stride, dense in steps)

    def as_real(self) -> TensorSpec:
        """Does what `torch.view_as_real` does, and leaves a real tensor as it is."""
        if not is_complex(self.dtype):
            return self
        strides = self.strides and (*(2 * stride for stride in self.strides), 1)
        return self._replace(dtype=real_dtype(self.dtype), shape=(*self.shape, 2), strides=strides)

    def cloned(self) -> TensorSpec:
        """A clone closes any gaps, and keeps the order in memory. Expanded dimensions stay put."""
        if self.strides is None:
            return self
        stored = (dim for dim in self._dims_by_stride() if self.strides[dim])
        order = [next(stored) if stride else dim for dim, stride in enumerate(self.strides)]
        clone = self._replace(strides=self._dense_strides(order))
        is_contiguous = clone._is_dense_in(range(len(self.shape)))
        return clone._replace(strides=None) if is_contiguous else clone

    def reshaped(self, shape: Shape) -> TensorSpec:
        """Returns a contiguous tensor of another shape."""
        return self._replace(shape=shape, strides=None)

    def repeated(self, times: int) -> TensorSpec:
        """Returns that many of this tensor, concatenated along the first dimension."""
        rows, *rest = self.shape or (1,)
        return self.reshaped((times * rows, *rest))

    def chunks(self, count: int) -> tuple[TensorSpec, ...]:
        """Returns the shapes that `Tensor.chunk` gives, of which there may be fewer than asked."""
        if not self.shape:
            raise RuntimeError("chunk expects at least a 1-dimensional tensor")
        rows, *rest = self.shape
        each = math.ceil(rows / count)
        full, left_over = divmod(rows, each) if each else (count, 0)
        chunks = (self.reshaped((each, *rest)),) * full
        return (*chunks, self.reshaped((left_over, *rest))) if left_over else chunks

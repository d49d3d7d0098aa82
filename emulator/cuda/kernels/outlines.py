"""What an operator returns for arguments of some shapes, found by one trial on stand-in inputs.

With data the stand-ins are real tensors. Meta kernels would need seconds of imports in every rank,
and custom operators may have none.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from emulator.cuda.generators import seeded
from emulator.cuda.kernels.schemas import Operator
from emulator.cuda.placement import PLAIN_TYPES, tensors_among

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

MOST_CACHED = 8192
_MOST_ZEROS = 1 << 14
_is_alias_of: Any = vars(torch._C)["_is_alias_of"]


class NoOutline(Exception):
    """Only running the operator on its real inputs can tell what it returns."""


class Settings(NamedTuple):
    """What an operator's result depends on, beside its arguments."""

    default_dtype: torch.dtype
    is_grad_enabled: bool  # some operators then keep more for their backward pass

    @classmethod
    def current(cls) -> Settings:
        return cls(torch.get_default_dtype(), torch.is_grad_enabled())

    def restore(self) -> None:
        torch.set_default_dtype(self.default_dtype)
        torch._C._set_grad_enabled(self.is_grad_enabled)


class Geometry(NamedTuple):
    dtype: torch.dtype
    size: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Tensor) -> Geometry:
        if not _is_strided(tensor):
            raise NoOutline
        return cls(tensor.dtype, tensor.shape, tensor.stride())

    @property
    def span(self) -> int:
        """How many elements its storage needs."""
        spans = ((count - 1) * step for count, step in zip(self.size, self.strides, strict=True))
        return 0 if 0 in self.size else 1 + sum(spans)

    def allocated(self) -> Tensor:
        """Zeros make a racing read repeat. A large tensor costs nothing until it is filled."""
        return self.filled(0) if math.prod(self.size) < _MOST_ZEROS else self.empty("cpu")

    def empty(self, device: str) -> Tensor:
        return torch.empty_strided(self.size, self.strides, dtype=self.dtype, device=device)

    def filled(self, value: int) -> Tensor:
        tensor = torch.full((self.span,), value, dtype=self.dtype, device="cpu")
        return tensor.as_strided_(self.size, self.strides)


class _Input(NamedTuple):
    """Stands for a result that is one of the operator's own tensors."""

    position: int


class Outline(NamedTuple):
    result: Any  # with a `Geometry` or an `_Input` in place of each tensor
    resized: tuple[tuple[int, tuple[int, ...]], ...]  # the new size of each `out=` that gets one
    is_a_view: bool  # although its schema does not say so

    def allocate(
        self, tensors: list[Tensor], new: Callable[[Geometry], Any] = Geometry.allocated
    ) -> Any:
        if type(self.result) is Geometry:  # as for most operators
            return new(self.result)

        def output(it: Geometry | _Input) -> Any:
            return new(it) if isinstance(it, Geometry) else tensors[it.position]

        return _map(self.result, (Geometry, _Input), output)


def _is_strided(tensor: Tensor) -> bool:
    is_plain = type(tensor) in PLAIN_TYPES and tensor.layout is torch.strided
    return is_plain and not (tensor.is_nested or tensor.is_quantized)


def is_dense(tensor: Tensor) -> bool:
    return _is_strided(tensor) and tensor.is_cpu


def _map(value: Any, kinds: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, kinds):
        return change(value)
    if type(value) in (list, tuple):
        return type(value)([_map(item, kinds, change) for item in value])
    return value


def map_tensors(args: Args, kwargs: Kwargs, change: Callable[[Tensor], Any]) -> tuple[Args, Kwargs]:
    changed = {name: _map(value, Tensor, change) for name, value in kwargs.items()}
    return _map(tuple(args), Tensor, change), changed


_outlines: dict[Hashable, Outline] = {}


def outline_of(operator: Operator, args: Args, kwargs: Kwargs) -> Outline:
    if (outline := _outlines.get(key := key_of(operator, args, kwargs))) is None:
        if len(_outlines) > MOST_CACHED:
            _outlines.clear()
        outline = _outlines[key] = _find_outline(operator, args, kwargs)
    return outline


def key_of(operator: Operator, args: Args, kwargs: Kwargs) -> Hashable:
    """Calls with equal keys have the same outline."""
    # A learning rate or the like changes from step to step, and changes no shape.
    keeps_floats = not (operator.written or operator.is_pointwise)
    values = _key([*args, *kwargs.values()], keeps_floats)
    return operator.func, values, tuple(kwargs), torch.get_default_dtype(), torch.is_grad_enabled()


def _key(value: Any, keeps_floats: bool) -> Any:
    if type(value) is int or value is None:
        return value
    if isinstance(value, Tensor):
        if not _is_strided(value):
            raise NoOutline
        return value.dtype, value.shape, value.stride()
    if isinstance(value, (list, tuple)):
        return tuple([_key(item, keeps_floats) for item in value])
    if isinstance(value, torch.ScriptObject):
        raise NoOutline
    if isinstance(value, torch._C.Generator) or (type(value) is float and not keeps_floats):
        return type(value)
    return type(value), value


def _find_outline(operator: Operator, args: Args, kwargs: Kwargs) -> Outline:
    """Zeros are valid indices, and ones are valid divisors and weights."""
    for value in (0, 1):
        trial = map_tensors(args, kwargs, lambda it: Geometry.of(it).filled(value))  # noqa: B023
        with contextlib.suppress(RuntimeError, IndexError, ValueError), seeded(0):
            return try_out(operator, *trial)
    raise NoOutline


def try_out(operator: Operator, args: Args, kwargs: Kwargs) -> Outline:
    if not (operator.written or operator.func._schema.returns):
        return Outline(None, (), is_a_view=False)  # an assertion, which stand-ins would fail
    tensors = tensors_among((*args, *kwargs.values()))
    sizes = [tensor.shape for tensor in tensors]
    result = operator.run(args, kwargs)

    def outline(output: Tensor) -> Geometry | _Input:
        position = next((at for at, tensor in enumerate(tensors) if tensor is output), None)
        return Geometry.of(output) if position is None else _Input(position)

    resized = tuple((at, it.shape) for at, it in enumerate(tensors) if it.shape != sizes[at])
    if any(position < len(tensors_among(args)) for position, _ in resized):
        raise NoOutline  # it is no `out=`, so the operator may rely on its old size
    outlined = _map(result, Tensor, outline)
    return Outline(outlined, resized, not operator.written and are_views(result, tensors))


def are_views(result: object, inputs: list[Tensor]) -> bool:
    first = result[0] if isinstance(result, (list, tuple)) and result else result
    return isinstance(first, Tensor) and any(_is_alias_of(first, it) for it in inputs)

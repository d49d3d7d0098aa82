"""Running an operator later, into outputs that the program gets now.

The outputs' shapes come from one trial on stand-in inputs. Meta kernels would need seconds of
imports in every rank, and custom operators may have none.
"""

from __future__ import annotations

import contextlib
import ctypes
import math
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from emulator.cuda.generators import seeded
from emulator.cuda.kernels.schemas import Operator
from emulator.cuda.placement import PLAIN_TYPES, no_torch_function, tensors_among

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

_MOST_CACHED = 8192
_MOST_ZEROS = 1 << 14
_BYTES_BETWEEN_TRIMS = 128 << 20
_is_alias_of: Any = vars(torch._C)["_is_alias_of"]


class CannotDefer(Exception):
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


class _Shape(NamedTuple):
    dtype: torch.dtype
    size: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Tensor) -> _Shape:
        if not is_dense(tensor):
            raise CannotDefer
        return cls(tensor.dtype, tensor.shape, tensor.stride())

    def allocated(self) -> Tensor:
        """Zeros make a racing read repeat. A large tensor costs nothing until it is filled."""
        if math.prod(self.size) < _MOST_ZEROS:
            return self.filled(0)
        return torch.empty_strided(self.size, self.strides, dtype=self.dtype, device="cpu")

    def filled(self, value: int) -> Tensor:
        spans = ((count - 1) * step for count, step in zip(self.size, self.strides, strict=True))
        length = 0 if 0 in self.size else 1 + sum(spans)
        tensor = torch.full((length,), value, dtype=self.dtype, device="cpu")
        return tensor.as_strided_(self.size, self.strides)


class _Input(NamedTuple):
    """Stands for a result that is one of the operator's own tensors."""

    position: int


class Outline(NamedTuple):
    """What an operator returns for arguments of some shapes."""

    result: Any  # with a `_Shape` or an `_Input` in place of each tensor
    resized: tuple[tuple[int, tuple[int, ...]], ...]  # the new size of each `out=` that gets one
    is_a_view: bool  # although its schema does not say so

    def allocate(self, tensors: list[Tensor]) -> Any:
        return _map(self.result, (_Shape, _Input), lambda it: _allocate(it, tensors))


def _allocate(output: _Shape | _Input, tensors: list[Tensor]) -> Tensor:
    return output.allocated() if isinstance(output, _Shape) else tensors[output.position]


def is_dense(tensor: Tensor) -> bool:
    is_plain = type(tensor) in PLAIN_TYPES and tensor.layout is torch.strided
    return is_plain and tensor.is_cpu and not (tensor.is_nested or tensor.is_quantized)


def _map(value: Any, kinds: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, kinds):
        return change(value)
    if type(value) in (list, tuple):
        return type(value)([_map(item, kinds, change) for item in value])
    return value


def map_tensors(args: Args, kwargs: Kwargs, change: Callable[[Tensor], Any]) -> tuple[Args, Kwargs]:
    changed = {name: _map(value, Tensor, change) for name, value in kwargs.items()}
    return _map(tuple(args), Tensor, change), changed


@contextlib.contextmanager
def as_a_kernel() -> Iterator[None]:
    """A kernel is out of reach of the host's modes, autograd and autocast."""
    with (
        no_torch_function(),
        torch._C._DisableTorchDispatch(),
        torch._C._DisableFuncTorch(),
        torch._C._DisableAutocast(),
        torch._C._AutoDispatchBelowADInplaceOrView(),
    ):
        yield


_outlines: dict[Hashable, Outline] = {}


def outline_of(operator: Operator, args: Args, kwargs: Kwargs) -> Outline:
    if not (operator.written or operator.func._schema.returns):
        return Outline(None, (), is_a_view=False)  # an assertion, which stand-ins would fail
    # A learning rate or the like changes from step to step, and changes no shape.
    keeps_floats = not (operator.written or torch.Tag.pointwise in operator.func.tags)
    values = _key([*args, *kwargs.values()], keeps_floats)
    key = operator.func, values, tuple(kwargs), Settings.current()
    if (outline := _outlines.get(key)) is None:
        if len(_outlines) > _MOST_CACHED:
            _outlines.clear()
        outline = _outlines[key] = _find_outline(operator, args, kwargs)
    return outline


def _key(value: Any, keeps_floats: bool) -> Any:
    if isinstance(value, Tensor):
        return _Shape.of(value)
    if isinstance(value, (list, tuple)):
        return tuple([_key(item, keeps_floats) for item in value])
    if isinstance(value, torch.ScriptObject):
        raise CannotDefer
    if isinstance(value, torch._C.Generator) or (type(value) is float and not keeps_floats):
        return type(value)
    return type(value), value


def _find_outline(operator: Operator, args: Args, kwargs: Kwargs) -> Outline:
    """Zeros are valid indices, and ones are valid divisors and weights."""
    for value in (0, 1):
        trial = map_tensors(args, kwargs, lambda it: _Shape.of(it).filled(value))  # noqa: B023
        with contextlib.suppress(RuntimeError, IndexError, ValueError), seeded(0):
            return _try(operator, *trial)
    raise CannotDefer


def _try(operator: Operator, args: Args, kwargs: Kwargs) -> Outline:
    tensors = tensors_among((*args, *kwargs.values()))
    sizes = [tensor.shape for tensor in tensors]
    result = operator.run(args, kwargs)

    def outline(output: Tensor) -> _Shape | _Input:
        position = next((at for at, tensor in enumerate(tensors) if tensor is output), None)
        return _Shape.of(output) if position is None else _Input(position)

    resized = tuple((at, it.shape) for at, it in enumerate(tensors) if it.shape != sizes[at])
    if any(position < len(tensors_among(args)) for position, _ in resized):
        raise CannotDefer  # it is no `out=`, so the operator may rely on its old size
    outlined = _map(result, Tensor, outline)
    return Outline(outlined, resized, not operator.written and are_views(result, tensors))


def are_views(result: object, inputs: list[Tensor]) -> bool:
    first = result[0] if isinstance(result, (list, tuple)) and result else result
    return isinstance(first, Tensor) and any(_is_alias_of(first, it) for it in inputs)


class _Heap:
    """A backlog's outputs are freed one by one as it runs, but glibc would keep all their pages."""

    def __init__(self) -> None:
        self._trim, self._written = getattr(ctypes.CDLL(None), "malloc_trim", None), 0

    def note_a_write(self, nbytes: int) -> None:
        self._written += nbytes
        if self._written > _BYTES_BETWEEN_TRIMS and self._trim is not None:
            self._written = 0
            self._trim(0)


_heap = _Heap()


class Kernel(NamedTuple):
    """An operator with its arguments, and the outputs to fill."""

    operator: Operator
    args: Args
    kwargs: Kwargs
    outputs: list[Tensor | None]  # None for a result that is one of the arguments
    settings: Settings

    def with_tensors(self, change: Callable[[Tensor], Tensor]) -> Kernel:
        outputs = [None if output is None else change(output) for output in self.outputs]
        args, kwargs = map_tensors(self.args, self.kwargs, change)
        return Kernel(self.operator, args, kwargs, outputs, self.settings)

    def run(self) -> None:
        if (before := Settings.current()) == self.settings:
            return self._run()
        self.settings.restore()
        try:
            return self._run()
        finally:
            before.restore()

    def _run(self) -> None:
        results = tensors_among([self.operator.run(self.args, self.kwargs)])
        for output, result in zip(self.outputs, results, strict=True):
            if output is not None:
                if output.shape != result.shape:
                    raise CannotDefer
                output.copy_(result)
                _heap.note_a_write(output.nbytes)

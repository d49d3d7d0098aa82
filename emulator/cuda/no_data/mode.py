"""The function mode of a rank without data. It follows values between tensors and Python."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from emulator.cuda import marks
from emulator.cuda.devices import Gpus
from emulator.cuda.made_up_uses import note_a_decision
from emulator.cuda.no_data.numbers import MADE_UP, MadeUp, MadeUpInt, as_plain_float, made_up
from emulator.cuda.placement import no_torch_function, tensors_among
from emulator.cuda.tensors.mode import GpuMode
from emulator.host_memory import host_memory
from emulator.model.gpu_memory import size_text
from emulator.model.made_up import Grade
from emulator.model.source import CallSite
from emulator.runtime.call_sites import capture_site
from emulator.runtime.patches import Patches

_FROM_PYTHON = frozenset({"tensor", "as_tensor", "asarray", "new_tensor"})
_MAY_BE_MADE_UP = MADE_UP | {list, tuple, slice}
_MOST_SIZES = 128  # a longer list is one of tensors
_TAKE_NO_SIZE = frozenset({"add", "sub", "mul", "div", "truediv", "fill", "full_like"})
_SHARE_OF_MEMORY = 0.1  # that an absent tensor may take once NumPy or Python has it


def _as_python(value: Any, grade: Grade) -> Any:
    first = value
    while isinstance(first, list) and first:
        first = first[0]
    if type(first) is float or type(value) is int:
        return _numbers(value, grade, capture_site())
    note_a_decision(grade)  # a list of integers is one of sizes or of indices
    return value


def _numbers(value: Any, grade: Grade, site: CallSite) -> Any:
    if isinstance(value, list):
        return [_numbers(item, grade, site) for item in value]
    return made_up(value, grade, site, is_read=True)


def _as_array(value: Any, grade: Grade) -> Any:
    note_a_decision(grade)
    return value


# The functions that give Python a tensor's values, and what each result then becomes.
_READS: dict[str, Callable[[Any, Grade], Any]] = {
    **dict.fromkeys(("item", "tolist"), _as_python),
    **dict.fromkeys(("numpy", "__array__", "__dlpack__"), _as_array),
    **dict.fromkeys(("__repr__", "__format__"), lambda text, grade: text),
    "__float__": as_plain_float,
}
_IN_BULK = frozenset({"tolist", "numpy", "__array__", "__dlpack__"})
_on_gpus = GpuMode.__torch_function__  # `super` would be slow at every call


@functools.lru_cache(maxsize=4096)
def _name_of(func: Any) -> str:
    return "__float__" if func is Tensor.__float__ else getattr(func, "__name__", "")


class NoDataMode(GpuMode):
    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> object:
        if (name := _name_of(func)) == "__get__":  # of an attribute, as half of all calls are
            return _on_gpus(self, func, types, args, kwargs)
        if name in _READS:
            return self._read(name, func, types, args, kwargs)
        result = _on_gpus(self, func, types, args, kwargs)
        given = (*args, *kwargs.values()) if kwargs else args
        if name in _FROM_PYTHON:
            _pass_on(max(_grades_within(given), default=Grade.REAL), result)
        elif not _MAY_BE_MADE_UP.isdisjoint(map(type, given)):
            numbers = list(_numbers_among(given))
            grade = max(_grades_within(numbers), default=Grade.REAL)
            if MadeUpInt in map(type, numbers) and name.strip("_") not in _TAKE_NO_SIZE:
                note_a_decision(grade)  # it may be a size
            if grade:
                _pass_on(grade, args[:1] if result is None else result)
        return result

    def _read(self, name: str, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        gpus, thread = self._gpus, self._gpus.thread
        if name in _IN_BULK:
            _check_that_it_fits(gpus, args[0])
        before, thread.follows_numbers = thread.follows_numbers, True
        try:
            value = _on_gpus(self, func, types, args, kwargs)
        finally:
            thread.follows_numbers = before
        with no_torch_function():
            grade = marks.grade_of(args[:1])
        is_made_up = grade and not before and value is not NotImplemented
        return _READS[name](value, grade) if is_made_up else value


def _numbers_among(values: Any) -> Iterator[MadeUp]:
    for value in values:
        if type(value) in MADE_UP:
            yield value
        elif type(value) is slice:
            yield from _numbers_among((value.start, value.stop))
        elif type(value) in (list, tuple) and len(value) <= _MOST_SIZES:
            yield from _numbers_among(value)


def _grades_within(values: Any) -> Iterator[Grade]:
    for value in values:
        if isinstance(value, MadeUp):
            value.plain()
            yield value.grade
        elif type(value) in (list, tuple):
            if not {int, float, bool}.issuperset(map(type, value)):
                yield from _grades_within(value)
        elif isinstance(value, Tensor):
            with no_torch_function():
                grade = marks.grade_of((value,))
            yield grade


def _pass_on(grade: Grade, result: object) -> None:
    with no_torch_function():
        for tensor in tensors_among([result]):
            marks.raise_grade(tensor, grade)


def _check_that_it_fits(gpus: Gpus, tensor: Tensor) -> None:
    with no_torch_function():
        nbytes = tensor.numel() * tensor.itemsize if marks.is_absent(tensor) else 0
    if nbytes and nbytes > _SHARE_OF_MEMORY * host_memory().available:
        gpus.rank.refuse(f"reading {size_text(nbytes)} of values in a run without data")


def _truncated_normal(
    draw: Callable[..., Tensor], tensor: Tensor, /, *args: Any, **kwargs: Any
) -> Tensor:
    """torch draws again until all values are within the bounds, which decides nothing else."""
    if marks.is_real(tensor):
        return draw(tensor, *args, **kwargs)
    with torch.no_grad():
        return tensor.normal_(*args[:2])


def install(patches: Patches) -> None:
    patches.wrap(torch.nn.init, "_no_grad_trunc_normal_", _truncated_normal)

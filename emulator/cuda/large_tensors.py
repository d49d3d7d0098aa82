"""Running out of GPU memory before the host has made the tensor, or when it cannot make it."""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from emulator.cuda.devices import Gpus
from emulator.cuda.fake_devices import is_faking
from emulator.model.gpu_memory import size_text
from emulator.model.source import ErrorInfo
from emulator.model.trace.rank_events import Hazard
from emulator.runtime.rank import Rank

_Args = Sequence[Any]
_Kwargs = Mapping[str, Any]
_Layout = tuple[int, torch.dtype]  # the number of elements, and their type unless one is given

_HOST_IS_FULL = re.compile(r"DefaultCPUAllocator: .*you tried to allocate (\d+) bytes")
_ADVICE = "; with `--no-data` it takes no memory"


def _elements(sizes: _Args, kwargs: _Kwargs) -> int:
    """Takes a shape that is given as one argument, as several, or by name."""
    shape = kwargs.get("size", sizes[0] if sizes and isinstance(sizes[0], Sequence) else sizes)
    if not all(type(size) is int and size >= 0 for size in shape):
        raise TypeError
    return int(math.prod(shape))


def _filled(args: _Args, kwargs: _Kwargs) -> _Layout:
    return _elements(args, kwargs), torch.get_default_dtype()


def _full(args: _Args, kwargs: _Kwargs) -> _Layout:
    value = kwargs["fill_value"] if "fill_value" in kwargs else args[1]
    kinds = {bool: torch.bool, int: torch.int64, float: torch.get_default_dtype()}
    return _elements(args, kwargs), kinds[type(value)]


def _range(args: _Args, kwargs: _Kwargs) -> _Layout:
    if not all(type(arg) is int for arg in args) or kwargs.keys() & {"start", "end", "step"}:
        raise TypeError
    return len(range(*args)), torch.int64


def _identity(args: _Args, kwargs: _Kwargs) -> _Layout:
    return _elements((args[0], kwargs.get("m", args[-1])), {}), torch.get_default_dtype()


def _copied(args: _Args, kwargs: _Kwargs) -> _Layout:
    """A subclass, or a sparse tensor, may need far less than its shape says."""
    if type(args[0]) not in (Tensor, torch.nn.Parameter) or args[0].layout is not torch.strided:
        raise TypeError
    return args[0].numel(), args[0].dtype


def _new(args: _Args, kwargs: _Kwargs) -> _Layout:
    return _elements(args[1:], kwargs), _copied(args, kwargs)[1]


def _repeated(args: _Args, kwargs: _Kwargs) -> _Layout:
    elements, dtype = _copied(args, kwargs)
    return elements * _elements(args[1:], kwargs), dtype


_FILLS = ("empty", "zeros", "ones", "full")
# The functions whose result may be far larger than anything that the program has made before.
LAYOUTS: dict[str, Callable[[_Args, _Kwargs], _Layout]] = {
    **dict.fromkeys(("empty", "zeros", "ones", "rand", "randn"), _filled),
    **{f"{name}_like": _copied for name in (*_FILLS, "rand", "randn", "randint")},
    **{f"new_{name}": _new for name in _FILLS},
    "full": _full,
    "randint": lambda args, kwargs: (_elements(args[-1:], kwargs), torch.int64),
    "arange": _range,
    "randperm": _range,
    "eye": _identity,
    "clone": _copied,
    "repeat": _repeated,
}


def check_result_fits(gpus: Gpus, index: int, name: str, args: _Args, kwargs: _Kwargs) -> None:
    """Raises OutOfMemoryError in advance of one of the functions in `LAYOUTS`."""
    if kwargs.get("out") is not None or kwargs.get("layout") not in (None, torch.strided):
        return
    if is_faking():
        return  # a fake tensor takes no memory
    try:
        with torch._C.DisableTorchFunction():
            elements, dtype = LAYOUTS[name](args, kwargs)
        nbytes = elements * operator.index((kwargs.get("dtype") or dtype).itemsize)
    except (TypeError, ValueError, LookupError, AttributeError, OverflowError):
        return  # torch rejects these arguments, or else the result is counted once it exists
    gpus.memory(index).check_room(nbytes)


def note_a_full_host(rank: Rank, error: ErrorInfo) -> None:
    """The machine that the program is meant for may have more memory than this one."""
    if (refused := _HOST_IS_FULL.search(error.message)) and rank.job.data:
        what = f"a tensor of {size_text(int(refused[1]))}, which does not fit the host{_ADVICE}"
        rank.record(Hazard("unsupported", what, error.site))


def explain_full_host(gpus: Gpus, index: int, error: RuntimeError) -> None:
    """If this error is the host's refusal of a GPU's tensor, raises what it stands for."""
    if refused := _HOST_IS_FULL.search(str(error)):
        nbytes = int(refused[1])
        try:
            gpus.memory(index).check_room(nbytes)
        except torch.OutOfMemoryError as out_of_memory:
            raise out_of_memory from None
        advice = _ADVICE if gpus.has_data else ""
        gpus.rank.refuse(
            f"a tensor of {size_text(nbytes)}, which fits the GPU but not the host{advice}"
        )

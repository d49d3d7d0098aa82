"""Operators in a run without data. One is skipped if it uses an absent tensor or makes a large one.

Its meta kernel gives the results' shapes. Any other is computed, and passes its inputs' grade on.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from emulator.client.invocation import OBJECT_FUNCTIONS
from emulator.cuda import marks
from emulator.cuda.devices import Gpus
from emulator.cuda.kernels import checks, plausible
from emulator.cuda.kernels.deferring import as_a_kernel
from emulator.cuda.kernels.outlines import (
    MOST_CACHED,
    Args,
    Geometry,
    Kwargs,
    NoOutline,
    Outline,
    key_of,
    map_tensors,
    try_out,
)
from emulator.cuda.kernels.resizing import resize
from emulator.cuda.kernels.schemas import Operator, describe
from emulator.cuda.made_up_uses import note_a_decision
from emulator.cuda.placement import tensors_among
from emulator.model.made_up import Grade
from emulator.runtime.call_sites import capture_site

_aten = torch.ops.aten
_MASKS = torch.bool, torch.uint8
_OVERWRITE = frozenset({"copy_", "fill_", "zero_", "_foreach_copy_", "_foreach_zero_"})
_empty = functools.partial(torch.empty, 0, device="cpu")


class Skipped(NamedTuple):
    result: Any
    # What is left for its turn on the stream: making up small tensors that it writes in place, or
    # checking real indices.
    finish: Callable[[list[Tensor]], None] | None = None
    used: Sequence[Tensor] = ()  # the argument of that
    is_a_view: bool = False


class _Plan(NamedTuple):
    outline: Outline | None
    error: Exception | None = None  # with which the meta kernel rejects the arguments
    is_large: bool = False
    has_only_floats: bool = True


_plans: dict[Hashable, _Plan] = {}


def _plan_of(operator: Operator, args: Args, kwargs: Kwargs, written: list[Tensor]) -> _Plan:
    try:
        key = key_of(operator, args, kwargs)
    except NoOutline:
        return _Plan(None)
    if (plan := _plans.get(key)) is None:
        if len(_plans) > MOST_CACHED:
            _plans.clear()
        plan = _plans[key] = _make_plan(operator, args, kwargs, written)
    return plan


def _make_plan(operator: Operator, args: Args, kwargs: Kwargs, written: list[Tensor]) -> _Plan:
    on_meta = {"device": "meta"} if "device" in operator.parameters[len(args) :] else {}
    kwargs = {name: value for name, value in kwargs.items() if name != "generator"} | on_meta
    if "generator" in operator.parameters[len(args) :]:
        kwargs["generator"] = None
    try:
        with as_a_kernel():
            outline = _on_meta(operator, args, kwargs)
            checks.check_dtypes(operator, args, kwargs)
    except (NotImplementedError, NoOutline):
        return _Plan(None)
    except Exception as error:
        # The error's traceback would keep tensors alive.
        return _Plan(None, None if "meta" in str(error).lower() else type(error)(*error.args))
    tensors = tensors_among((*args, *kwargs.values()))
    sizes = [(it.numel(), it.dtype) for it in written]
    sizes += [(math.prod(size), tensors[at].dtype) for at, size in outline.resized]
    outline.allocate(tensors, lambda it: sizes.append((math.prod(it.size), it.dtype)))
    has_only_floats = all(plausible.is_float(dtype) for _, dtype in sizes)
    return _Plan(outline, None, any(marks.is_large(*it) for it in sizes), has_only_floats)


def _on_meta(operator: Operator, args: Args, kwargs: Kwargs) -> Outline:
    """An operator of CUDA's alone may have no meta kernel, but its stand-in is made of others."""
    trial = map_tensors(args, kwargs, lambda it: Geometry.of(it).empty("meta"))
    kernel = _grouped_on_meta if operator.name == "_grouped_mm" else operator.func._op
    try:
        return try_out(operator._replace(kernel=kernel), *trial)
    except NotImplementedError:
        return try_out(describe(operator.func), *trial)


def _grouped_on_meta(left: Tensor, right: Tensor, offs: Tensor | None = None, *rest: Any) -> Any:
    """torch's meta kernel takes only bfloat16, and its real ones also float16 and float32."""
    if left.dtype != right.dtype or left.dtype not in (torch.float16, torch.float32):
        return _aten._grouped_mm(left, right, offs, *rest)
    aligned = [
        _empty_meta((*it.shape[:-1], 8 * it.shape[-1]), torch.bfloat16)[..., : it.shape[-1]]
        for it in (left, right)
    ]
    return _aten._grouped_mm(aligned[0], aligned[1], offs).to(left.dtype)


def try_to_skip(
    gpus: Gpus,
    operator: Operator,
    args: Args,
    kwargs: Kwargs,
    read: list[Tensor],
    written: list[Tensor],
) -> Skipped | None:
    """Returns None if the operator is to be computed. Torch functions must be switched off."""
    tensors = tensors_among((*args, *kwargs.values()) if kwargs else args)
    device = kwargs.get("device")
    if not (device.type == "cpu" if device is not None else not tensors or tensors[0].is_cpu):
        return None
    found = marks.marks_of(written + read)
    has_absent = True in [mark.is_absent for mark in found]
    if operator.reads_back(args, kwargs):  # no meta kernel knows its result
        return _skip_a_read(gpus, operator, args, kwargs) if has_absent else None
    plan = _plan_of(operator, args, kwargs, written)
    if not has_absent and (not plan.is_large or _must_be_real(operator, plan)):
        return None
    if plan.outline is None:
        if plan.error is None:
            _refuse(gpus, operator)
        raise type(plan.error)(*plan.error.args)
    if plan.outline.is_a_view:
        return Skipped(operator.func._op(*args, **kwargs), is_a_view=True)
    for position, size in plan.outline.resized:
        resize(gpus, tensors[position], size)
    grade = max([mark.grade for mark in found]) if has_absent else Grade.MADE_UP
    return _made_up(operator, args, kwargs, plan, tensors, written, grade)


def _refuse(gpus: Gpus, operator: Operator) -> NoReturn:
    gpus.rank.refuse(f"{operator.func.name()} without data, as its result's shape is unknown")


def _must_be_real(operator: Operator, plan: _Plan) -> bool:
    """A sampler's order is, and so are the bytes of a pickle."""
    is_a_pickle = not plan.has_only_floats and capture_site().api in OBJECT_FUNCTIONS
    return is_a_pickle or operator.name == "randperm"


def _made_up(
    operator: Operator,
    args: Args,
    kwargs: Kwargs,
    plan: _Plan,
    tensors: list[Tensor],
    written: list[Tensor],
    grade: Grade,
) -> Skipped:
    assert plan.outline is not None
    grade, typical = plausible.grade_of_results(operator, args, grade), 0.0
    if not plan.has_only_floats:
        with as_a_kernel():
            typical = plausible.typical_result(operator, args, kwargs)
    new = functools.partial(_new_result, operator, args, kwargs, grade, typical)
    stale = []
    for tensor in written:
        if (mark := marks.find_mark(storage := tensor.untyped_storage())) and mark.is_absent:
            mark.grade = max(mark.grade, grade)
            mark.typical = typical if tensor.nbytes == storage.nbytes() else mark.typical
        elif marks.is_large(tensor.numel(), tensor.dtype):
            marks.mark_absent(storage, grade, typical)
        else:
            stale.append(tensor)
    result = plan.outline.allocate(tensors, new)
    if stale:
        overwrites = _overwrites(operator, kwargs)
        return Skipped(
            result, functools.partial(_refill, operator, overwrites, grade, typical), stale
        )
    return Skipped(result, *checks.of_indices(operator, args))


def _new_result(
    operator: Operator, args: Args, kwargs: Kwargs, grade: Grade, typical: float, like: Geometry
) -> Tensor:
    if marks.is_large(math.prod(like.size), like.dtype):
        return absent_tensor(like, grade, typical)
    with as_a_kernel():
        plausible.fill_result(tensor := like.filled(0), operator, args, kwargs, typical)
    marks.raise_grade(tensor, grade)
    return tensor


@functools.lru_cache(maxsize=MOST_CACHED)
def _bytes_of(like: Geometry) -> int:
    return like.span * like.dtype.itemsize


def absent_tensor(like: Geometry, grade: Grade = Grade.MADE_UP, typical: float = 0) -> Tensor:
    """The dispatch mode must be off."""
    storage = marks.absent_storage(_bytes_of(like), grade, typical)
    return _empty(dtype=like.dtype).set_(storage, 0, like.size, like.strides)


def _overwrites(operator: Operator, kwargs: Kwargs) -> bool:
    return operator.name in _OVERWRITE or "out" in kwargs


def _refill(
    operator: Operator, overwrites: bool, grade: Grade, typical: float, tensors: list[Tensor]
) -> None:
    with as_a_kernel():
        for tensor in tensors:
            is_replaced = overwrites or plausible.is_float(tensor.dtype)
            if is_replaced and not plausible.keeps_its_values(operator):
                plausible.fill(tensor, typical)
            marks.raise_grade(tensor, grade)


def _skip_a_read(gpus: Gpus, operator: Operator, args: Args, kwargs: Kwargs) -> Skipped:
    """The host needs a value, or the result's shape depends on values."""
    gpus.wait_for_values()
    _note_a_read(gpus, operator, args)
    with as_a_kernel():
        result = _result_of_a_read(gpus, operator, args, kwargs)
    return Skipped(result)


def _note_a_read(gpus: Gpus, operator: Operator, args: Args) -> None:
    if not gpus.thread.follows_numbers:
        deciding = args[1:] if operator.name in ("index", "masked_select") else args
        note_a_decision(marks.grade_of(tensors_among(deciding)))


def _result_of_a_read(gpus: Gpus, operator: Operator, args: Args, kwargs: Kwargs) -> Any:
    returns = operator.func._schema.returns
    if not any("Tensor" in str(it.type) for it in returns):
        return plausible.typical_result(operator, args, kwargs) if returns else None
    source, typical = args[0], 0
    if operator.name == "nonzero":
        shape = _empty_meta((plausible.count_nonzero(source), source.dim()), torch.int64)
    elif operator.name == "masked_select":
        repeats = math.prod(torch.broadcast_shapes(source.shape, args[1].shape)) // args[1].numel()
        shape = _empty_meta((plausible.count_nonzero(args[1]) * repeats,), source.dtype)
    elif operator.name == "index":
        indices = [each for index in args[1] for each in _as_indices(index)]
        shape = _aten.index.Tensor(Geometry.of(source).empty("meta"), indices)
    elif operator.name == "bincount":
        weights, least = (operator.argument(it, args, kwargs) for it in ("weights", "minlength"))
        bins = max(least, 1 if marks.is_absent(source) else int(source.max()) + 1)
        shape = _empty_meta((bins,), torch.int64 if weights is None else weights.dtype)
        typical = len(source) // bins
    else:
        _refuse(gpus, operator)
    return _new_result(operator, args, kwargs, Grade.MADE_UP, typical, Geometry.of(shape))


def _empty_meta(size: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.empty(size, dtype=dtype, device="meta")


def _as_indices(index: Tensor | None) -> list[Tensor | None]:
    if index is None:
        return [None]
    if index.dtype in _MASKS:
        return [_empty_meta((plausible.count_nonzero(index),), torch.int64)] * index.dim()
    return [_empty_meta(index.shape, index.dtype)]


def grading(gpus: Gpus, operator: Operator) -> Operator:
    return operator._replace(kernel=functools.partial(compute, gpus, operator))


def compute(gpus: Gpus, operator: Operator, /, *args: Any, **kwargs: Any) -> Any:
    """Runs the operator, and grades what it writes."""
    written, overwrites = operator.written_tensors(args, kwargs), _overwrites(operator, kwargs)
    grade = marks.grade_of(operator.tensors_at(operator.read, args, kwargs))
    if not (grade or marks.marks_of(written)):
        return operator.run(args, kwargs)
    if grade and operator.reads_back(args, kwargs):
        _note_a_read(gpus, operator, args)
    before = Grade.REAL if overwrites else marks.grade_of(written)
    try:
        result = operator.run(args, kwargs)
    except (RuntimeError, IndexError):
        # An error that the meta kernel lacks comes from the values, as a bad index does.
        plan = _plan_of(operator, args, kwargs, written) if max(grade, before) else _Plan(None)
        if plan.outline is None or plan.outline.resized:
            raise
        tensors = tensors_among((*args, *kwargs.values()))
        result = _made_up(operator, args, kwargs, plan, tensors, written, Grade.MADE_UP).result
    if plausible.keeps_its_values(operator):
        grade = max(grade, before)
    grade = plausible.grade_of_results(operator, args, grade)
    for tensor in written:
        (marks.overwrite_grade if overwrites else marks.raise_grade)(tensor, grade)
    for tensor in tensors_among([result]):
        if not any(tensor is each for each in written):
            marks.raise_grade(tensor, max(grade, before))
    return result

"""Made-up numbers in Python. They may be printed and added up, and report any other use."""

from __future__ import annotations

import dis
import itertools
import math
import statistics
from collections import Counter, deque
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from emulator.cuda.made_up_uses import MadeUpUses, caller, note_a_decision
from emulator.model.made_up import Grade
from emulator.model.source import CallSite
from emulator.runtime.call_sites import capture_site
from emulator.runtime.current_rank import current
from emulator.runtime.patches import Patches

_ARITHMETIC = "add", "sub", "mul", "truediv", "floordiv", "mod", "pow"
_UNARY = "neg", "pos", "abs", "round"
_DECISIONS = "eq", "ne", "lt", "le", "gt", "ge", "bool", "int", "trunc", "floor", "ceil"
_KEEP_A_VALUE = "STORE", "RETURN", "YIELD", "COMPARE", "JUMP", "POP_JUMP", "TO_BOOL", "LIST_APPEND"


class MadeUp:
    grade = Grade.MADE_UP
    site = CallSite()  # at which it was read from a tensor
    _unseen: Counter[CallSite] | None = None  # which counts it until it is next seen
    _kind: Any

    def plain(self) -> Any:
        """For a caller that follows the value from here on."""
        if self._unseen is not None:
            self._unseen[self.site] -= 1
            self._unseen = None
        return self._kind.__pos__(self)

    def __format__(self, spec: str) -> str:
        return format(self.plain(), spec)

    def __repr__(self) -> str:
        return repr(self.plain())

    def __float__(self) -> float:
        return as_plain_float(float(self.plain()), self.grade)

    def __reduce__(self) -> tuple[Any, ...]:
        return made_up, (self.plain(), self.grade, self.site)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        is_a_check = ufunc in (np.isnan, np.isinf, np.isfinite)
        around = _check_finite if is_a_check else _calculate
        return around(getattr(ufunc, method), *inputs, **kwargs)


class MadeUpFloat(MadeUp, float):
    _kind = float


class MadeUpInt(MadeUp, int):
    _kind = int


MADE_UP = frozenset({MadeUpFloat, MadeUpInt})


def made_up(value: float, grade: Grade, site: CallSite, is_read: bool = False) -> MadeUp:
    """`is_read` says that it comes straight from a tensor."""
    number = MadeUpFloat(value) if isinstance(value, float) else MadeUpInt(value)
    number.grade, number.site = grade, site
    if grade is Grade.MADE_UP and (rank := current()):
        uses = rank.part(MadeUpUses)
        number._unseen = uses.note_a_number(site, is_read and isinstance(value, int))
    return number


def _plain(value: Any, found: list[MadeUp]) -> Any:
    """Adds the numbers that are made up to `found`."""
    if type(value) in (list, tuple):
        return type(value)(_plain(item, found) for item in value)
    value = value.item() if isinstance(value, Tensor) and value.numel() == 1 else value
    if isinstance(value, MadeUp):
        found.append(value)
        return value.plain()
    return value


def _calculate(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    plain = _plain(args, found := list[MadeUp]())
    grade = max([it.grade for it in found], default=Grade.REAL)
    try:
        result = function(*plain, **kwargs)
    except (ArithmeticError, ValueError):
        note_a_decision(grade)
        raise
    is_a_number = isinstance(result, float) or type(result) is int
    if grade and is_a_number and function.__name__.strip("_") not in _DECISIONS:
        return made_up(result, grade, found[0].site)
    note_a_decision(grade)
    return result


def _summarize(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    is_made_up = args and type(args[0]) in (list, tuple, deque) and MADE_UP & {*map(type, args[0])}
    return (
        _calculate(function, list(args[0]), *args[1:], **kwargs)
        if is_made_up
        else function(*args, **kwargs)
    )


def _check_finite(check: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    plain = _plain(args, found := list[MadeUp]())
    note_a_decision(Grade.ASSUMED_FINITE if found else Grade.REAL)
    return check(*plain, **kwargs)


def _method(kind: type, name: str) -> Callable[..., Any]:
    plain = getattr(kind, name)

    def method(number: MadeUp, *others: Any) -> Any:
        if not all(isinstance(other, int | float | None) for other in others):
            return NotImplemented  # a tensor or an array follows the number itself
        if kind is int and any(isinstance(other, float) for other in others):
            return getattr(made_up(float(number.plain()), number.grade, number.site), name)(*others)
        is_a_check = name in ("__eq__", "__ne__") and (
            others[0] is number or _is_infinite(others[0])
        )
        return (_check_finite if is_a_check else _calculate)(plain, number, *others)

    return method


def _is_infinite(value: object) -> bool:
    return type(value) is float and abs(value) == math.inf


for _class in (MadeUpFloat, MadeUpInt):
    for _name in (*_ARITHMETIC, *(f"r{it}" for it in _ARITHMETIC), *_UNARY, *_DECISIONS):
        setattr(_class, f"__{_name}__", _method(_class._kind, f"__{_name}__"))


def as_plain_float(value: float, grade: Grade) -> float:
    """For `float()`, whose result Python strips of its class, so that its uses can't be followed.

    It counts as a decision, unless it is only formatted, or handed to a call such as `print`.
    """
    later = _later_instructions()
    if later and later[0].startswith(("FORMAT_", "CONVERT_VALUE")):
        return value
    end = next((name for name in later if name.startswith(("POP_TOP", *_KEEP_A_VALUE))), None)
    if end == "POP_TOP":  # the statement's result is dropped
        made_up(value, grade, capture_site())
    else:
        note_a_decision(grade)
    return value


def _later_instructions() -> list[str]:
    """Of the function that has called dryrank. Python 3.11 makes a call in two instructions."""
    frame = caller()
    later = [it.opname for it in dis.get_instructions(frame.f_code) if it.offset > frame.f_lasti]
    return list(itertools.dropwhile(("CALL", "LOAD_CONST").__contains__, later))


def install(patches: Patches) -> None:
    for name in ("isnan", "isinf", "isfinite"):
        patches.stand_in(math, name, _check_finite)
    for name in ("exp", "log", "log2", "log10", "pow", "sqrt", "isclose", "fsum"):
        patches.stand_in(math, name, _calculate)
    for owner, names in (
        (np, ("mean", "median", "sum")),
        (statistics, ("mean", "median", "fmean")),
    ):
        for name in names:
            patches.stand_in(owner, name, _summarize)

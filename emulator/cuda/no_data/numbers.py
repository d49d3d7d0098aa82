"""Made-up floats in Python. They may be printed and added up, and report any other use."""

from __future__ import annotations

import dis
import itertools
import math
import sys
import traceback
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from emulator.cuda.made_up_uses import MadeUpUses, note_a_decision
from emulator.model.made_up import Grade
from emulator.model.source import CallSite, Origin, origin
from emulator.runtime.call_sites import capture_site
from emulator.runtime.current_rank import current
from emulator.runtime.patches import Patches

_ARITHMETIC = "add", "sub", "mul", "truediv", "floordiv", "mod", "pow"
_DECISIONS = "eq", "ne", "lt", "le", "gt", "ge", "bool", "int", "trunc", "floor", "ceil"
_KEEP_A_VALUE = "STORE", "RETURN", "YIELD", "COMPARE", "JUMP", "POP_JUMP", "TO_BOOL", "LIST_APPEND"


class MadeUpFloat(float):
    grade = Grade.MADE_UP
    site = CallSite()  # at which it was read from a tensor
    _uses: MadeUpUses | None = None  # until it is next seen

    @classmethod
    def of(cls, value: float, grade: Grade, site: CallSite) -> MadeUpFloat:
        number = cls(value)
        number.grade, number.site = grade, site
        if grade is Grade.MADE_UP and (rank := current()):
            number._uses = rank.part(MadeUpUses)
            number._uses.unfollowed[site] += 1
        return number

    def plain(self) -> float:
        """For a caller that follows the value from here on."""
        if self._uses is not None:
            self._uses.unfollowed[self.site] -= 1
            self._uses = None
        return float.__float__(self)

    def __format__(self, spec: str) -> str:
        return format(self.plain(), spec)

    def __repr__(self) -> str:
        return repr(self.plain())

    def __float__(self) -> float:
        return as_plain_float(self.plain(), self.grade)

    def __reduce__(self) -> tuple[Any, ...]:
        return MadeUpFloat.of, (self.plain(), self.grade, self.site)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        is_a_check = ufunc in (np.isnan, np.isinf, np.isfinite)
        around = _check_finite if is_a_check else _calculate
        return around(getattr(ufunc, method), *inputs, **kwargs)

    __hash__ = float.__hash__


def _plain(args: tuple[Any, ...]) -> tuple[list[Any], Grade, CallSite]:
    """Returns the plain arguments, their grade, and where one that is made up was read."""
    values = [it.item() if isinstance(it, Tensor) and it.numel() == 1 else it for it in args]
    made_up = [it for it in values if isinstance(it, MadeUpFloat)]
    grade = max([it.grade for it in made_up], default=Grade.REAL)
    plain = [it.plain() if isinstance(it, MadeUpFloat) else it for it in values]
    return plain, grade, made_up[0].site if made_up else CallSite()


def _calculate(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    plain, grade, site = _plain(args)
    try:
        result = function(*plain, **kwargs)
    except (ArithmeticError, ValueError):
        note_a_decision(grade)
        raise
    if grade and isinstance(result, float):
        return MadeUpFloat.of(result, grade, site)
    note_a_decision(grade)
    return result


def _check_finite(check: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    plain, grade, _ = _plain(args)
    note_a_decision(min(grade, Grade.ASSUMED_FINITE))
    return check(*plain, **kwargs)


def _method(name: str) -> Callable[..., Any]:
    plain = getattr(float, name)

    def method(number: MadeUpFloat, *others: Any) -> Any:
        if not all(isinstance(other, int | float | None) for other in others):
            return NotImplemented  # a tensor or an array follows the number itself
        is_a_check = name in ("__eq__", "__ne__") and (
            others[0] is number or _is_infinite(others[0])
        )
        return (_check_finite if is_a_check else _calculate)(plain, number, *others)

    return method


def _is_infinite(value: object) -> bool:
    return type(value) is float and abs(value) == math.inf


for _name in (
    *_ARITHMETIC,
    *(f"r{it}" for it in _ARITHMETIC),
    "neg",
    "pos",
    "abs",
    "round",
    *_DECISIONS,
):
    setattr(MadeUpFloat, f"__{_name}__", _method(f"__{_name}__"))


def as_plain_float(value: float, grade: Grade) -> float:
    """For `float()`, whose result Python strips of its class, so that its uses can't be followed.

    It counts as a decision, unless it is only formatted, or handed to a call such as `print`.
    """
    later = _later_instructions()
    if later and later[0].startswith(("FORMAT_", "CONVERT_VALUE")):
        return value
    end = next((name for name in later if name.startswith(("POP_TOP", *_KEEP_A_VALUE))), None)
    if end == "POP_TOP":  # the statement's result is dropped
        MadeUpFloat.of(value, grade, capture_site())
    else:
        note_a_decision(grade)
    return value


def _later_instructions() -> list[str]:
    """Of the function that has called dryrank. Python 3.11 makes a call in two instructions."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    caller = next(it for it in frames if origin(it.f_code.co_filename) is not Origin.DRYRANK)
    later = [it.opname for it in dis.get_instructions(caller.f_code) if it.offset > caller.f_lasti]
    return list(itertools.dropwhile(("CALL", "LOAD_CONST").__contains__, later))


def install(patches: Patches) -> None:
    for name in ("isnan", "isinf", "isfinite"):
        patches.stand_in(math, name, _check_finite)
    for name in ("exp", "log", "log2", "log10", "pow", "sqrt", "isclose"):
        patches.stand_in(math, name, _calculate)

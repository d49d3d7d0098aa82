"""Comparing what ranks returned, with an expectation or with each other."""

from __future__ import annotations

import cmath
import reprlib
from typing import Any

from emulator.steps.results import Summary

_NUMBER = (bool, int, float, complex)
_BRIEF_REPR = reprlib.Repr()
_BRIEF_REPR.maxlist = _BRIEF_REPR.maxdict = 8
_BRIEF_REPR.maxstring = _BRIEF_REPR.maxother = 60


def as_plain(value: Any) -> Any:
    """Turns tensors, arrays and tuples into lists."""
    if isinstance(value, Summary):
        return value
    if isinstance(value, dict):
        return {key: as_plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_plain(item) for item in value]
    if getattr(value, "is_sparse", False) is True:
        value = value.to_dense()
    return value.tolist() if hasattr(type(value), "tolist") else value


def brief(value: object) -> str:
    if isinstance(value, Summary):
        return f"shape {list(value.shape)} with values from {value.min:g} to {value.max:g}"
    return _BRIEF_REPR.repr(value)


def is_close(one: Any, other: Any, tolerance: float) -> bool:
    if isinstance(one, int) and isinstance(other, int):
        return one == other
    both_nan = cmath.isnan(one) and cmath.isnan(other)
    return both_nan or cmath.isclose(one, other, rel_tol=tolerance)


def first_mismatch(expected: Any, actual: Any, tolerance: float, path: str = "") -> str | None:
    """Says where a plain value first fails an expectation. A number stands for every element."""
    parts: list[tuple[str, Any, Any]] | None = None
    if isinstance(expected, dict) and isinstance(actual, dict):
        named = {str(key).lower(): key for key in actual} | {str(key): key for key in actual}
        keys = {key: named.get(key, named.get(key.lower())) for key in expected}
        if missing := [key for key, found in keys.items() if found is None]:
            present = ", ".join(map(str, actual)) if actual else "none"
            verb = "are" if len(actual) > 1 else "is"
            return f"no value{path}.{missing[0]}; there {verb} {present}"
        parts = [(f".{key}", item, actual[keys[key]]) for key, item in expected.items()]
    elif isinstance(expected, _NUMBER) and isinstance(actual, Summary):
        parts = [("", expected, actual.min), ("", expected, actual.max)]
    elif isinstance(expected, _NUMBER) and isinstance(actual, list) and actual:
        parts = [(f"[{index}]", expected, item) for index, item in enumerate(actual)]
    elif isinstance(expected, list) and isinstance(actual, list) and len(expected) == len(actual):
        parts = [
            (f"[{index}]", *pair) for index, pair in enumerate(zip(expected, actual, strict=True))
        ]
    if parts is not None:
        found = (first_mismatch(wanted, got, tolerance, path + step) for step, wanted, got in parts)
        return next(filter(None, found), None)
    if isinstance(expected, _NUMBER) and isinstance(actual, _NUMBER):
        holds = is_close(expected, actual, tolerance)
    elif isinstance(actual, str | bytes):  # a store keeps numbers as text
        holds = str(expected) == (actual if isinstance(actual, str) else actual.decode("latin-1"))
    else:
        holds = type(expected) is type(actual) and expected == actual
    return None if holds else f"value{path} = {brief(actual)}, not {brief(expected)}"


def are_same(one: Any, other: Any, tolerance: float) -> bool:
    """Compares two values that `as_plain` has returned."""
    if isinstance(one, _NUMBER) and isinstance(other, _NUMBER):
        return is_close(one, other, tolerance)
    if type(one).__qualname__ != type(other).__qualname__:  # an entry is imported anew for each run
        return False
    if isinstance(one, dict):
        return one.keys() == other.keys() and all(
            are_same(one[k], other[k], tolerance) for k in one
        )
    if isinstance(one, Summary) and tolerance:
        return are_same(
            [*one.shape, one.min, one.max], [*other.shape, other.min, other.max], tolerance
        )
    if isinstance(one, list):
        pairs = zip(one, other, strict=False)
        return len(one) == len(other) and all(are_same(a, b, tolerance) for a, b in pairs)
    if getattr(one, "__dict__", None) and not callable(one):
        return are_same(as_plain(vars(one)), as_plain(vars(other)), tolerance)
    return bool(one == other)

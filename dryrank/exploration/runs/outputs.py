"""What a run returned and printed, in parts that can be compared one by one."""

from __future__ import annotations

import dataclasses
import enum
import inspect
import itertools
import re
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import xxhash

from dryrank.result import Result
from dryrank.running.values import brief

ASPECTS = ("values", "stdout", "stderr")

_SCALARS = (type(None), bool, int, float, complex, str, bytes, enum.Enum)
_NUMERIC = (int, float, complex, np.ndarray)
_MAX_DEPTH = 30
_MAX_LIST_LENGTH = 64  # a longer list of numbers is compared as one array
_WORD = re.compile(r"[\w.+-]+|\S")
_ADDRESS = re.compile(r"\bat 0x[0-9a-f]{6,}", re.IGNORECASE)
# Python and torch give some warnings once in a process, to whichever rank gets there first.
_WARNING = re.compile(r"^(.*:\d+: \w*Warning: .*\n(  .*\n)?|(\[rank\d+\]:)?\[W\d+ .*\n)", re.M)


class OutputPart(NamedTuple):
    rank: int
    aspect: str
    path: tuple[Any, ...] = ()  # into the return value, or a line's and a word's index


@dataclass(frozen=True)
class _Leaf:
    identity: str
    shown: object = field(compare=False)


class Outputs:
    """A snapshot, since on threads a return value may be an object that the next run changes."""

    def __init__(self, result: Result, varies: Collection[str] = ()) -> None:
        self.varies = varies
        self._texts: dict[tuple[int, str], str] = {}
        self._leaves: dict[OutputPart, _Leaf] = {}
        result = result.attempts[-1]  # the progress before a restart may vary
        rank_results = [*result.ranks, *filter(None, [result.parent])]
        for rank_result, value in zip(rank_results, [*result.values, None], strict=False):
            if rank_result.status != "finished":
                continue  # a rank that a fault ended may have stopped anywhere
            if "values" not in varies:
                for path, leaf in _flatten(value, (), (), {}):
                    self._leaves[OutputPart(rank_result.rank, "values", path)] = leaf
            if "stdout" not in varies:
                self._texts[rank_result.rank, "stdout"] = _ADDRESS.sub("at 0x", rank_result.stdout)
            if "stdout" not in varies and "stderr" not in varies:
                stderr = _ADDRESS.sub("at 0x", rank_result.stderr)
                self._texts[rank_result.rank, "stderr"] = _WARNING.sub("", stderr)

    def differences(self, other: Outputs) -> Iterator[OutputPart]:
        for part in self._leaves | other._leaves:
            if self._leaves.get(part) != other._leaves.get(part):
                yield part
        for key in self._texts | other._texts:
            for path in _different_words(self._texts.get(key, ""), other._texts.get(key, "")):
                yield OutputPart(*key, path)

    def numbers(self) -> dict[OutputPart, np.ndarray[Any, Any]]:
        """Returns the tensors, arrays and numbers among the return values."""
        numeric = {p: leaf for p, leaf in self._leaves.items() if isinstance(leaf.shown, _NUMERIC)}
        arrays = {part: np.asarray(leaf.shown) for part, leaf in numeric.items()}
        return {part: array for part, array in arrays.items() if array.dtype.kind in "biufc"}

    def describe_difference(self, other: Outputs, part: OutputPart) -> tuple[str, str]:
        """Returns what the rank returns or prints in each run, to follow the words "rank 0"."""
        if part.aspect != "values":
            return self._describe_printed(part), other._describe_printed(part)
        path, leaves = "".join(part.path), [self._leaves.get(part), other._leaves.get(part)]
        ours, theirs = (leaf and leaf.shown for leaf in leaves)
        if isinstance(ours, np.ndarray) and isinstance(theirs, np.ndarray):
            path, ours, theirs = _first_different_element(path, ours, theirs)
        label = f"value{path} = " if path else ""
        one, two = (
            f"return[s] {label}{brief(_to_python(value))}" if leaf else f"return[s] no value{path}"
            for leaf, value in zip(leaves, (ours, theirs), strict=True)
        )
        return one, two

    def _describe_printed(self, part: OutputPart) -> str:
        lines, index = self._texts.get(part[:2], "").splitlines(), part.path[0]
        where = " to stderr" if part.aspect == "stderr" else ""
        if index >= len(lines):
            return f"print[s] no line {index + 1}{where}"
        words = [found.start() for found in _WORD.finditer(lines[index])][: part.path[1] + 1]
        start = max(words[-1] - 80, 0) if words else 0
        return f"print[s] {'...' if start else ''}{lines[index][start : start + 160]!r}{where}"


def _first_different_element(path: str, ours: Any, theirs: Any) -> tuple[str, Any, Any]:
    if ours.shape == theirs.shape:
        differs = (ours != theirs) & ((ours == ours) | (theirs == theirs))  # NaN matches NaN
        for index in np.argwhere(differs)[:1].tolist():
            return f"{path}{index or ''}", ours[tuple(index)], theirs[tuple(index)]
    return path, ours, theirs


def _to_python(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def _different_words(one: str, other: str) -> Iterator[tuple[int, int]]:
    if one == other:
        return
    lines = itertools.zip_longest(one.splitlines(), other.splitlines(), fillvalue="")
    for line, pair in enumerate(lines):
        words = itertools.zip_longest(*map(_WORD.findall, pair)) if pair[0] != pair[1] else ()
        yield from ((line, index) for index, (ours, theirs) in enumerate(words) if ours != theirs)


def _flatten(
    value: Any, path: tuple[str, ...], ancestors: tuple[int, ...], expanded: dict[int, object]
) -> Iterator[tuple[tuple[str, ...], _Leaf]]:
    """Yields the leaves of a value. Each object is expanded once, since objects may form cycles."""
    if id(value) in ancestors or id(value) in expanded or len(ancestors) > _MAX_DEPTH:
        return
    try:
        found = _leaf_or_children(value)
    except Exception:  # from the value's own code, as in a lazy module without weights
        found = _Leaf(name := f"<{type(value).__name__}>", _Verbatim(name))
    if isinstance(found, _Leaf):
        yield path, found
        return
    if not isinstance(value, Collection):
        expanded[id(value)] = value
    for step, item in found:
        yield from _flatten(item, (*path, step), (*ancestors, id(value)), expanded)


def _leaf_or_children(value: Any) -> _Leaf | list[tuple[str, Any]]:
    if isinstance(value, _SCALARS):
        return _Leaf(repr(value + 0.0 if type(value) is float else value), value)  # -0.0 is 0
    if getattr(type(value), "is_nested", None) is not None and value.is_nested:
        return _children(value.unbind())
    if (array := _as_array(value)) is not None:
        return _Leaf(f"{array.dtype} {array.shape} {_hash(array)}", array)
    if children := _children(value):
        return children
    is_set = isinstance(value, set | frozenset)
    text = f"{{{', '.join(sorted(map(repr, value)))}}}" if is_set else repr(value)
    return _Leaf(text := _ADDRESS.sub("at 0x", text), _Verbatim(text))


class _Verbatim(str):
    """Text that is shown without quotes."""

    __repr__ = str.__str__


def _children(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, Mapping):
        return [(f"[{_ADDRESS.sub('at 0x', repr(key))}]", item) for key, item in value.items()]
    if isinstance(value, list | tuple | deque):
        return [(f"[{index}]", item) for index, item in enumerate(value)]
    if isinstance(value, BaseException):
        return [(".args", value.args)]
    if callable(state := getattr(type(value), "state_dict", None)):
        return [(".state_dict()", state(value))]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(f".{f.name}", getattr(value, f.name, None)) for f in dataclasses.fields(value)]
    if callable(value) or inspect.ismodule(value):
        return []
    attributes = dict(getattr(value, "__dict__", {}))
    if not attributes and repr(value) == object.__repr__(value):  # its state may be in slots
        slots = inspect.getmembers(type(value), inspect.ismemberdescriptor)
        attributes |= {name: getattr(value, name, None) for name, _ in slots}
    return [(f".{name}", item) for name, item in attributes.items() if not name.startswith("__")]


def _as_array(value: Any) -> np.ndarray[Any, Any] | None:
    """Returns a copy of a tensor, an array, or a long list of one kind of number."""
    is_long_list = type(value) is list and len(value) > _MAX_LIST_LENGTH
    if is_long_list and set(map(type, value)) in ({float}, {int}):
        value = np.array(value)
    elif hasattr(type(value), "to_dense") and hasattr(type(value), "detach"):
        value = value.detach()
        value = (value.to_local() if hasattr(value, "to_local") else value).to_dense()
        if value.is_meta:
            return None
        is_narrow = value.is_floating_point() and value.element_size() < 4
        value = value.dequantize() if value.is_quantized else value.float() if is_narrow else value
        value = value.numpy(force=True)
    is_array = isinstance(value, np.ndarray | np.generic) and value.dtype != object
    return np.array(value) if is_array else None


def _hash(array: np.ndarray[Any, Any]) -> str:
    if array.dtype.kind in "fc":  # all NaNs are alike, and so are the two zeros
        array = np.where(np.isnan(array), np.nan, array + 0)
    return xxhash.xxh3_128_hexdigest(array.tobytes())

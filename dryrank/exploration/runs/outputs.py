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
_DEEPEST = 30
_LONG = 64  # elements, past which a list of numbers counts as one part
_WORD = re.compile(r"[\w.+-]+|\S")
_ADDRESS = re.compile(r"\bat 0x[0-9a-f]{6,}", re.IGNORECASE)
# Python and torch give some warnings once in a process, to whichever rank gets there first.
_WARNING = re.compile(r"^(.*:\d+: \w*Warning: .*\n(  .*\n)?|(\[rank\d+\]:)?\[W\d+ .*\n)", re.M)


class Part(NamedTuple):
    rank: int
    aspect: str
    path: tuple[Any, ...] = ()  # into a value; or a line, and a word in it


@dataclass(frozen=True)
class _Leaf:
    identity: str
    shown: object = field(compare=False)


class Outputs:
    """Taken at once, since on threads a value may be an object that the next run changes."""

    def __init__(self, result: Result, varies: Collection[str] = ()) -> None:
        self.varies = varies
        self._texts: dict[tuple[int, str], str] = {}
        self._leaves: dict[Part, _Leaf] = {}
        result = result.attempts[-1]  # how far ranks got before a restart is no result
        everyone = [*result.ranks, *filter(None, [result.parent])]
        for own, value in zip(everyone, [*result.values, None], strict=False):
            if own.status != "finished":
                continue  # nor how far one got before a fault took it out
            if "values" not in varies:
                for path, leaf in _flatten(value, (), (), {}):
                    self._leaves[Part(own.rank, "values", path)] = leaf
            if "stdout" not in varies:
                self._texts[own.rank, "stdout"] = _ADDRESS.sub("at 0x", own.stdout)
            if "stdout" not in varies and "stderr" not in varies:
                self._texts[own.rank, "stderr"] = _WARNING.sub(
                    "", _ADDRESS.sub("at 0x", own.stderr)
                )

    def differences(self, other: Outputs) -> Iterator[Part]:
        for part in self._leaves | other._leaves:
            if self._leaves.get(part) != other._leaves.get(part):
                yield part
        for key in self._texts | other._texts:
            ours, theirs = self._texts.get(key, ""), other._texts.get(key, "")
            for path in _different_words(ours, theirs) if ours != theirs else ():
                yield Part(*key, path)

    def numbers(self) -> dict[Part, np.ndarray[Any, Any]]:
        """The tensors, arrays and numbers among the return values."""
        shown = {part: leaf.shown for part, leaf in self._leaves.items()}
        arrays = {part: np.asarray(it) for part, it in shown.items() if isinstance(it, _NUMERIC)}
        return {part: it for part, it in arrays.items() if it.dtype.kind in "biufc"}

    def contrast(self, other: Outputs, part: Part) -> tuple[str, str]:
        """What a rank does with this part in each run. Both complete "rank 0 ..."."""
        if part.aspect != "values":
            return self._printed(part), other._printed(part)
        path, leaves = "".join(part.path), [each._leaves.get(part) for each in (self, other)]
        shown: list[Any] = [leaf and leaf.shown for leaf in leaves]
        if all(isinstance(it, np.ndarray) for it in shown) and shown[0].shape == shown[1].shape:
            differs = (shown[0] != shown[1]) & ((shown[0] == shown[0]) | (shown[1] == shown[1]))
            for index in np.argwhere(differs)[:1].tolist():
                path, shown = path + str(index) * bool(index), [it[tuple(index)] for it in shown]
        one, two = (
            f"return[s] {f'value{path} = ' * bool(path)}{brief(_listed(value))}"
            if leaf
            else f"return[s] no value{path}"
            for leaf, value in zip(leaves, shown, strict=True)
        )
        return one, two

    def _printed(self, part: Part) -> str:
        lines, at = self._texts.get(part[:2], "").splitlines(), part.path[0]
        where = " to stderr" * (part.aspect == "stderr")
        if at >= len(lines):
            return f"print[s] no line {at + 1}{where}"
        words = [found.start() for found in _WORD.finditer(lines[at])][: part.path[1] + 1]
        start = max(words[-1] - 80, 0) if words else 0
        return f"print[s] {'...' * bool(start)}{lines[at][start : start + 160]!r}{where}"


def _listed(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def _different_words(one: str, other: str) -> Iterator[tuple[int, int]]:
    lines = itertools.zip_longest(one.splitlines(), other.splitlines(), fillvalue="")
    for line, pair in enumerate(lines):
        words = itertools.zip_longest(*map(_WORD.findall, pair)) if pair[0] != pair[1] else ()
        yield from ((line, at) for at, (ours, theirs) in enumerate(words) if ours != theirs)


def _flatten(
    value: Any, path: tuple[str, ...], within: tuple[int, ...], opened: dict[int, object]
) -> Iterator[tuple[tuple[str, ...], _Leaf]]:
    """An object is opened once, since those that refer to each other have paths without end."""
    if id(value) in within or id(value) in opened or len(within) > _DEEPEST:
        return
    try:
        found = _leaf_or_parts(value)
    except Exception:  # of the value's own code, as in a lazy module that has no weights yet
        found = _Leaf(name := f"<{type(value).__name__}>", _Verbatim(name))
    if isinstance(found, _Leaf):
        yield path, found
        return
    if not isinstance(value, Collection):
        opened[id(value)] = value
    for step, item in found:
        yield from _flatten(item, (*path, step), (*within, id(value)), opened)


def _leaf_or_parts(value: Any) -> _Leaf | list[tuple[str, Any]]:
    if isinstance(value, _SCALARS):
        return _Leaf(repr(value + 0.0 if type(value) is float else value), value)  # -0.0 is 0
    if getattr(type(value), "is_nested", None) is not None and value.is_nested:
        return _inside(value.unbind())
    if (array := _as_array(value)) is not None:
        return _Leaf(f"{array.dtype} {array.shape} {_hash(array)}", array)
    if inner := _inside(value):
        return inner
    is_a_set = isinstance(value, set | frozenset)
    text = f"{{{', '.join(sorted(map(repr, value)))}}}" if is_a_set else repr(value)
    return _Leaf(text := _ADDRESS.sub("at 0x", text), _Verbatim(text))


class _Verbatim(str):
    __repr__ = str.__str__


def _inside(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, Mapping):
        return [(f"[{_ADDRESS.sub('at 0x', repr(key))}]", item) for key, item in value.items()]
    if isinstance(value, list | tuple | deque):
        return [(f"[{index}]", item) for index, item in enumerate(value)]
    if isinstance(value, BaseException):
        return [(".args", value.args)]
    if callable(state := getattr(type(value), "state_dict", None)):
        return [(".state_dict()", state(value))]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(f".{it.name}", getattr(value, it.name, None)) for it in dataclasses.fields(value)]
    if callable(value) or inspect.ismodule(value):
        return []
    attributes = dict(getattr(value, "__dict__", {}))
    if not attributes and repr(value) == object.__repr__(value):  # it hides its slots
        slots = inspect.getmembers(type(value), inspect.ismemberdescriptor)
        attributes |= {name: getattr(value, name, None) for name, _ in slots}
    return [(f".{name}", item) for name, item in attributes.items() if not name.startswith("__")]


def _as_array(value: Any) -> np.ndarray[Any, Any] | None:
    """A copy of a tensor, an array, or a long list of one kind of number."""
    if type(value) is list and len(value) > _LONG and set(map(type, value)) in ({float}, {int}):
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

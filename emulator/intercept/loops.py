"""Reading the loop that a rank is in."""

from __future__ import annotations

import ast
import functools
import linecache
import sys
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any

from emulator.trace.source import ENTRY_FUNCTION, Origin, origin

_SCALARS = (int, float, bool, str, type(None))
_CONTAINERS = (list, dict, set, tuple)


@functools.cache
def conditions(file: str) -> frozenset[int]:
    """The lines that decide whether a `while` loop goes on."""
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):
        return frozenset()
    tests = [
        test for node in ast.walk(tree) if isinstance(node, ast.While) for test in _exits(node)
    ]
    return frozenset(n for test in tests for n in range(test.lineno, (test.end_lineno or 0) + 1))


def _exits(loop: ast.While) -> Iterator[ast.expr]:
    yield loop.test
    for node in loop.body:
        if isinstance(node, ast.If) and isinstance(
            node.body[-1], ast.Break | ast.Return | ast.Raise
        ):
            yield node.test


def fingerprint() -> int:
    """Where the program is, and its counters. A loop that repeats one waits for something else."""
    facts: list[object] = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_name != ENTRY_FUNCTION:
        if origin(frame.f_code.co_filename) in (Origin.USER, Origin.LIBRARY):
            facts += frame.f_lineno, *_counters(frame.f_locals.values(), look_inside=True)
        frame = frame.f_back
    return hash(tuple(facts))


def _counters(values: Iterable[Any], look_inside: bool) -> Iterator[object]:
    for value in list(values):
        if type(value) in _SCALARS:
            yield value
        elif type(value) in _CONTAINERS:
            yield len(value)
        elif look_inside and not callable(value) and type(value).__dictoffset__:
            attributes = object.__getattribute__(value, "__dict__")
            if "__name__" not in attributes:  # a module's are too many
                yield from _counters(attributes.values(), look_inside=False)

"""Reading the loop that a rank is in."""

from __future__ import annotations

import ast
import functools
import inspect
import linecache
import random
import sys
import tokenize
from collections import deque
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any

from emulator.trace.source import ENTRY_FUNCTION, Origin, origin

_SCALARS = (int, float, bool, str, bytes, type(None))
_CONTAINERS = (list, dict, set, tuple, deque)
_IDLE_CALLS = {"sleep", "print", "debug", "info", "warning"}

_Loop = ast.While | ast.For | ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp


# A file, and the line at which a function starts, or 0 for all of it.
_Scope = tuple[str, int]


def _scope(frame: FrameType) -> _Scope:
    """A long file would take each rank a second to parse."""
    code = frame.f_code
    return code.co_filename, 0 if code.co_name.startswith("<") else code.co_firstlineno


def _source(file: str, first: int) -> str:
    """With every line at its own number."""
    lines = linecache.getlines(file)
    if not 0 < first <= len(lines):
        return "".join(lines)
    opening = "if True:" if lines[first - 1][0].isspace() else ""
    return opening + "\n" * (first - 1) + "".join(inspect.getblock(lines[first - 1 :]))


@functools.cache
def _loops(scope: _Scope) -> list[_Loop]:
    """Outer ones before those within them."""
    try:
        tree = ast.parse(_source(*scope))
    except (SyntaxError, ValueError, tokenize.TokenError):
        return []
    return [node for node in ast.walk(tree) if isinstance(node, _Loop)]


def _lines(node: ast.expr | ast.stmt) -> range:
    return range(node.lineno, (node.end_lineno or 0) + 1)


def is_at_a_condition(frame: FrameType) -> bool:
    """Whether its line decides that a `while` loop goes on."""
    return frame.f_lineno in _conditions(_scope(frame))


@functools.cache
def _conditions(scope: _Scope) -> frozenset[int]:
    tests = [test for loop in _loops(scope) if isinstance(loop, ast.While) for test in _exits(loop)]
    return frozenset(line for test in tests for line in _lines(test))


def _exits(loop: ast.While) -> Iterator[ast.expr]:
    yield loop.test
    for node in loop.body:
        if isinstance(node, ast.If) and isinstance(
            node.body[-1], ast.Break | ast.Return | ast.Raise
        ):
            yield node.test


@functools.cache
def _only_looks(scope: _Scope, line: int) -> bool | None:
    """Whether the innermost loop at this line does nothing but look and sleep. None if no loop."""
    loop = next((loop for loop in reversed(_loops(scope)) if line in _lines(loop)), None)
    if loop is None:
        return None
    return isinstance(loop, ast.While) and not any(map(_makes_headway, ast.walk(loop)))


def _makes_headway(node: ast.AST) -> bool:
    match node:
        case ast.Assign([ast.Name(target)], value):
            return any(isinstance(n, ast.Name) and n.id == target for n in ast.walk(value))
        case ast.Expr(ast.Call(ast.Name(name) | ast.Attribute(_, name))):
            return name not in _IDLE_CALLS
    return isinstance(node, ast.Assign | ast.AugAssign | ast.Delete | ast.Yield | ast.YieldFrom)


def _frames_of_the_program() -> Iterator[FrameType]:
    """From the innermost out. A test's end where pytest's begin."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_name != ENTRY_FUNCTION:
        if frame.f_globals.get("__package__") == "_pytest":
            return
        if origin(frame.f_code.co_filename) in (Origin.USER, Origin.LIBRARY):
            yield frame
        frame = frame.f_back


def is_in_a_while_loop() -> bool:
    return any(
        isinstance(loop, ast.While) and frame.f_lineno in _lines(loop)
        for frame in _frames_of_the_program()
        for loop in _loops(_scope(frame))
    )


def polling_state(whatever_the_loop: bool = False) -> int | None:
    """In a loop that only looks and sleeps, a hash of where the program is and of its counters.

    If that repeats, only something outside the rank can end the loop. One around a wait that keeps
    running out does not get to its work, so any `while` loop will do for that.
    """
    facts: list[object] = [random.getstate()]
    only_looks: bool | None = (whatever_the_loop and is_in_a_while_loop()) or None
    for frame in _frames_of_the_program():
        if not only_looks and (only_looks := _only_looks(_scope(frame), frame.f_lineno)) is False:
            break
        facts += frame.f_lineno, *_counters(frame.f_locals.values(), look_inside=True)
    return hash(tuple(facts)) if only_looks else None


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

"""Carrying an exception out of a rank's process, with a traceback that pytest can show."""

from __future__ import annotations

import contextlib
import inspect
import pickle
import sys
import traceback
import types
from typing import Any, NamedTuple

import pytest
from _pytest._io.saferepr import saferepr

from emulator.hosts.pickling.copies import unseen

# pickle cannot find these by their names.
_OUTCOMES: list[Any] = [pytest.xfail.Exception, pytest.fail.Exception, pytest.skip.Exception]
_HIDERS = ("__tracebackhide__", "__unittest")
_LONGEST_CHAIN = 50


class Place(NamedTuple):
    """One frame of a traceback."""

    file: str
    function: str
    first_line: int
    line: int
    arguments: tuple[str, ...]
    variables: dict[str, str]  # their reprs
    hiders: dict[str, bool]


class Parcel(NamedTuple):
    pickled: bytes | None
    classes: list[bytes | int]  # its class and the bases, pickled or as a place in _OUTCOMES
    name: str
    module: str
    text: str
    attributes: dict[str, Any]
    places: list[Place]
    cause: Parcel | None
    context: Parcel | None


def pack(error: BaseException, with_locals: bool, depth: int = 0) -> Parcel:
    def pack_linked(link: BaseException | None) -> Parcel | None:
        is_wanted = link is not None and depth < _LONGEST_CHAIN
        return pack(link, with_locals, depth + 1) if link is not None and is_wanted else None

    kind = type(error)
    classes = (_OUTCOMES.index(it) if it in _OUTCOMES else _pickled(it) for it in kind.__mro__)
    frames = traceback.walk_tb(error.__traceback__)
    return Parcel(
        _pickled(error),
        [each for each in classes if each is not None],
        kind.__name__,
        kind.__module__,
        _text(error),
        {k: v for k, v in vars(error).items() if type(v) in (str, int, bool) or k == "__notes__"},
        [_place(frame, line, with_locals) for frame, line in frames],
        pack_linked(error.__cause__),
        pack_linked(None if error.__suppress_context__ else error.__context__),
    )


def _pickled(value: object) -> bytes | None:
    try:
        return unseen(pickle.dumps, value)
    except Exception:
        return None


def _text(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "<exception str() failed>"


def _place(frame: types.FrameType, line: int, with_locals: bool) -> Place:
    code, variables = frame.f_code, dict(frame.f_locals)
    named, more, keywords = inspect.getargs(code)
    arguments = tuple(name for name in (*named, more, keywords) if name and name in variables)
    shown = [name for name in variables if name not in _HIDERS] if with_locals else arguments
    scope = frame.f_globals | variables
    return Place(
        code.co_filename,
        code.co_name,
        code.co_firstlineno,
        line or code.co_firstlineno,
        arguments,
        {name: unseen(saferepr, variables[name]) for name in shown},
        {name: bool(scope[name]) for name in _HIDERS if name in scope},
    )


def unpack(parcel: Parcel) -> BaseException:
    error = _original(parcel) or _likeness(parcel)
    if parcel.context is not None:
        error.__context__ = unpack(parcel.context)
    if parcel.cause is not None:
        error.__cause__ = unpack(parcel.cause)
    trace = None
    for place in reversed(parcel.places):
        trace = types.TracebackType(trace, _frame(place), -1, place.line)
    return error.with_traceback(trace)


def _original(parcel: Parcel) -> BaseException | None:
    """An exception with a constructor of its own often comes out of pickle changed."""
    with contextlib.suppress(Exception):
        error: BaseException = pickle.loads(parcel.pickled or b"")
        if str(error) == parcel.text:
            return error
    return None


def _likeness(parcel: Parcel) -> BaseException:
    """Of the nearest class that is known here, so that `xfail(raises=...)` still applies."""
    error = BaseException(parcel.text)
    for packed in parcel.classes:
        with contextlib.suppress(Exception):
            base = _OUTCOMES[packed] if isinstance(packed, int) else pickle.loads(packed)
            members = {"__module__": parcel.module, "__str__": lambda _: parcel.text}
            is_exact = isinstance(packed, int) and base.__name__ == parcel.name
            kind = base if is_exact else type(parcel.name, (base,), members)
            error = BaseException.__new__(kind, parcel.text)
            break
    vars(error).update(parcel.attributes)
    return error


class _Shown(str):
    """Stands for a value of which only the repr is left."""

    __repr__ = str.__str__


_CAPTURE = compile("lambda: here()", "", "eval").co_consts[0]


def _frame(place: Place) -> types.FrameType:
    """Python makes a frame only by running code, so this runs some that claims to be from there."""
    count = len(place.arguments)
    code = _CAPTURE.replace(
        co_filename=place.file,
        co_name=place.function,
        co_firstlineno=place.first_line,
        co_varnames=place.arguments,
        co_argcount=count,
        co_nlocals=count,
    )
    variables = {name: _Shown(text) for name, text in place.variables.items()}
    function = types.FunctionType(code, {"here": sys._getframe, **place.hiders})
    frame: types.FrameType = function(*(variables[name] for name in place.arguments))
    frame.f_locals.update(variables)
    return frame

"""Sending an exception out of a rank's process, with a traceback that pytest can show.

pytest needs real frames, with their arguments and the first line of their function. The standard
library's TracebackException has no frames, and those that tblib makes have neither.
"""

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

from emulator.hosts.pickling.copies import without_torch_function
from emulator.runtime.call_sites import error_message

# pickle cannot find pytest's outcome classes by their names.
_OUTCOMES: list[Any] = [pytest.xfail.Exception, pytest.fail.Exception, pytest.skip.Exception]
_HIDING_FLAGS = ("__tracebackhide__", "__unittest")
_MAX_CHAIN = 50


class RemoteFrame(NamedTuple):
    file: str
    function: str
    first_line: int
    line: int
    arguments: tuple[str, ...]
    variables: dict[str, str]  # each variable's repr
    hiding_flags: dict[str, bool]


class RemoteException(NamedTuple):
    pickled: bytes | None
    classes: list[bytes | int]  # its class and the bases, pickled or as an index into _OUTCOMES
    name: str
    module: str
    text: str
    attributes: dict[str, Any]
    frames: list[RemoteFrame]
    cause: RemoteException | None
    context: RemoteException | None


def pack(error: BaseException, with_locals: bool, depth: int = 0) -> RemoteException:
    def pack_linked(link: BaseException | None) -> RemoteException | None:
        if link is None or depth >= _MAX_CHAIN:
            return None
        return pack(link, with_locals, depth + 1)

    cls = type(error)
    classes = (_OUTCOMES.index(c) if c in _OUTCOMES else _try_pickle(c) for c in cls.__mro__)
    frames = traceback.walk_tb(error.__traceback__)
    return RemoteException(
        _try_pickle(error),
        [packed for packed in classes if packed is not None],
        cls.__name__,
        cls.__module__,
        error_message(error),
        {k: v for k, v in vars(error).items() if type(v) in (str, int, bool) or k == "__notes__"},
        [_pack_frame(frame, line, with_locals) for frame, line in frames],
        pack_linked(error.__cause__),
        pack_linked(None if error.__suppress_context__ else error.__context__),
    )


def _try_pickle(value: object) -> bytes | None:
    try:
        return without_torch_function(pickle.dumps, value)
    except Exception:
        return None


def _pack_frame(frame: types.FrameType, line: int, with_locals: bool) -> RemoteFrame:
    code, variables = frame.f_code, dict(frame.f_locals)
    named, varargs, keywords = inspect.getargs(code)
    arguments = tuple(name for name in (*named, varargs, keywords) if name and name in variables)
    shown = [name for name in variables if name not in _HIDING_FLAGS] if with_locals else arguments
    scope = frame.f_globals | variables
    return RemoteFrame(
        code.co_filename,
        code.co_name,
        code.co_firstlineno,
        line or code.co_firstlineno,
        arguments,
        {name: without_torch_function(saferepr, variables[name]) for name in shown},
        {name: bool(scope[name]) for name in _HIDING_FLAGS if name in scope},
    )


def unpack(remote: RemoteException) -> BaseException:
    error = _unpickle(remote) or _approximate(remote)
    if remote.context is not None:
        error.__context__ = unpack(remote.context)
    if remote.cause is not None:
        error.__cause__ = unpack(remote.cause)
    trace = None
    for frame in reversed(remote.frames):
        trace = types.TracebackType(trace, _make_frame(frame), -1, frame.line)
    return error.with_traceback(trace)


def _unpickle(remote: RemoteException) -> BaseException | None:
    """An exception with a constructor of its own often comes out of pickle changed."""
    with contextlib.suppress(Exception):
        error: BaseException = pickle.loads(remote.pickled or b"")
        if str(error) == remote.text:
            return error
    return None


def _approximate(remote: RemoteException) -> BaseException:
    """Subclasses the nearest importable class, so that `xfail(raises=...)` still applies."""
    error = BaseException(remote.text)
    for packed in remote.classes:
        with contextlib.suppress(Exception):
            base = _OUTCOMES[packed] if isinstance(packed, int) else pickle.loads(packed)
            members = {"__module__": remote.module, "__str__": lambda _: remote.text}
            is_exact = isinstance(packed, int) and base.__name__ == remote.name
            cls = base if is_exact else type(remote.name, (base,), members)
            error = BaseException.__new__(cls, remote.text)
            break
    vars(error).update(remote.attributes)
    return error


class _Repr(str):
    """Stands for a value of which only the repr is left."""

    __repr__ = str.__str__


_FRAME_STUB = compile("lambda: here()", "", "eval").co_consts[0]


def _make_frame(remote: RemoteFrame) -> types.FrameType:
    """Python makes a frame only by running code, so this runs a stub with the frame's names."""
    count = len(remote.arguments)
    code = _FRAME_STUB.replace(
        co_filename=remote.file,
        co_name=remote.function,
        co_firstlineno=remote.first_line,
        co_varnames=remote.arguments,
        co_argcount=count,
        co_nlocals=count,
    )
    variables = {name: _Repr(text) for name, text in remote.variables.items()}
    function = types.FunctionType(code, {"here": sys._getframe, **remote.hiding_flags})
    frame: types.FrameType = function(*(variables[name] for name in remote.arguments))
    frame.f_locals.update(variables)
    return frame

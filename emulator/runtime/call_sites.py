"""Reading from the stack where a call was made, and describing the exceptions that ranks raise."""

from __future__ import annotations

import dis
import functools
import inspect
import itertools
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FrameType, TracebackType
from typing import Any, NamedTuple, TypeVar

import torch

from emulator.model.source import (
    ENTRY_FUNCTION,
    CallSite,
    ErrorInfo,
    Frame,
    Origin,
    library_call,
    origin,
    user_frames,
    walk,
)
from emulator.model.trace.callers import API_FILE, BACKWARD, DDP, caller_in, preferred_caller
from emulator.model.tracebacks import Traceback, chain_of
from emulator.runtime.rank_base import this_thread

F = TypeVar("F", bound=Callable[..., Any])


class _FileInfo(NamedTuple):
    origin: Origin
    is_api: bool = False
    caller: str | None = None


@functools.cache
def _classify(file: str) -> _FileInfo:
    source = origin(file)
    if source is Origin.LIBRARY and file.endswith("/typing_extensions.py"):
        return _FileInfo(Origin.STDLIB)  # its @deprecated wraps several collectives
    if source is not Origin.TORCH:
        return _FileInfo(source)
    within = file.rpartition("/torch/")[2]
    return _FileInfo(source, is_api=within == API_FILE, caller=caller_in(within))


_entry_points: set[int] = set()


def calls_user_code(function: F) -> F:
    """Marks a function that calls the user's program. Stack walks stop at its frame."""
    _entry_points.add(id(function.__code__))
    return function


def capture_site() -> CallSite:
    """Returns where the current call was made. `via` is None if the program made it directly."""
    path: list[int] = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and (code := id(frame.f_code)) not in _entry_points:
        path += code, frame.f_lasti
        frame = frame.f_back
    key = tuple(path)
    if (cached := _site_cache.get(key)) is None:
        if len(_site_cache) > _MOST_CACHED:
            _site_cache.clear()
        cached = _site_cache[key] = _read_stack(sys._getframe(1))
    site, is_from_autograd, _ = cached
    if is_from_autograd and _is_reducer():
        site = site._replace(via=preferred_caller(site.via, DDP))
    if this_thread.name is not None:
        site = site._replace(frames=site.frames or this_thread.origin, thread=this_thread.name)
    handled = sys.exc_info()[1]
    return site if handled is None else site._replace(handling=describe(handled, brief=True))


class _CachedSite(NamedTuple):
    site: CallSite
    is_from_autograd: bool
    codes: list[CodeType]  # kept alive, so that the ids in the cache's key stay unique


_site_cache: dict[tuple[int, ...], _CachedSite] = {}
_MOST_CACHED = 4096


def _read_stack(innermost: FrameType) -> _CachedSite:
    api = via = None
    is_from_autograd = False
    stack = [(frame, line, frame.f_lasti) for frame, line in traceback.walk_stack(innermost)]
    codes = [frame.f_code for frame, _, _ in stack]
    for code in codes:
        file = _classify(code.co_filename)
        if file.origin in (Origin.USER, Origin.LIBRARY) or id(code) in _entry_points:
            break
        if file.is_api and via is None and not code.co_name.startswith(("_", "<")):
            api = code.co_name
        elif caller := file.caller:
            is_from_autograd |= via is None and code.co_name == BACKWARD
            via = preferred_caller(via, caller)
    frames = _without_decorators(stack)
    inner = itertools.takewhile(_is_below_the_user, frames)
    installed = [it for it in inner if _is_a_library(it.file)]
    site = CallSite(user_frames(frames), api, via, library=library_call(installed, api))
    return _CachedSite(site, is_from_autograd, codes)


def _is_below_the_user(frame: Frame) -> bool:
    return origin(frame.file) is not Origin.USER and frame.function != ENTRY_FUNCTION


def _is_a_library(file: str) -> bool:
    return _classify(file).origin is Origin.LIBRARY and "/torch/testing/" not in file


def _without_decorators(stack: Iterable[tuple[FrameType, int, int]]) -> list[Frame]:
    """Takes frames with their lines and instructions. Wrappers stay if a user has nothing else."""
    frames = [(Frame(f.f_code.co_filename, line, f.f_code.co_name), f, at) for f, line, at in stack]
    every = [frame for frame, _, _ in frames]
    kept = [frame for frame, live, at in frames if not _passes_arguments_on(live.f_code, at)]
    return kept if set(user_frames(every)).intersection(kept) else every


_BRANCHES = {opcode for name, opcode in dis.opmap.items() if "_IF_" in name}
_CALL_WITH_A_STAR = bytes([dis.opmap["CALL_FUNCTION_EX"]])


@functools.lru_cache(maxsize=4096)
def _passes_arguments_on(code: CodeType, at: int) -> bool:
    """Whether this is a closure that takes `*args`, in the middle of a call with a star.

    One of the user's that branches on the way may be why other ranks never make the call.
    """
    if not (code.co_freevars and code.co_flags & inspect.CO_VARARGS):
        return False
    begun = code.co_code[: at + 1 : 2].rstrip(b"\0")  # opcodes, less the last one's cache
    decides = origin(code.co_filename) is Origin.USER and not _BRANCHES.isdisjoint(begun)
    return begun[-1:] == _CALL_WITH_A_STAR and not decides


def _is_reducer() -> bool:
    """Whether DDP's reducer is running. It has no Python frame, but runs as gradients arrive."""
    node = torch._C._current_autograd_node()
    return node is None or node.name().endswith("AccumulateGrad")


def is_on_stack(fragment: str) -> bool:
    return any(fragment in frame.file for frame in walk(sys._getframe(1)))


def describe(error: BaseException, brief: bool = False) -> ErrorInfo:
    stack = [(it.tb_frame, it.tb_lineno, it.tb_lasti) for it in _entries(error)]
    frames = user_frames(_without_decorators(reversed(stack)))
    described = ErrorInfo(type(error).__name__, error_message(error), frames)
    described = described._replace(
        is_from_python=_raising_frame(error) is not None,
        shortage=vars(error).get("dryrank_shortage"),
    )
    if brief:
        return described
    chain = _chain(error, lambda link: link.__cause__ or link.__context__)
    return described._replace(
        causes=tuple(map(_as_a_cause, chain)),
        traceback=_format(error),
        restates=tuple(map(_as_a_cause, _chain(error, _restated)))[1:],
    )


def _entries(error: BaseException) -> Iterator[TracebackType]:
    entry = error.__traceback__
    while entry is not None:
        yield entry
        entry = entry.tb_next


def _as_a_cause(error: BaseException) -> str:
    return getattr(error, "dryrank_cause", None) or error_message(error)


def describe_ending(error: BaseException) -> ErrorInfo | None:
    """Describes the exception that has ended a program. Returns None for a successful exit."""
    if not isinstance(error, SystemExit):
        return describe(error)
    if error.code in (None, 0):
        return None
    # An exit from within a handler keeps its traceback, which shows what was caught.
    described = describe(error)
    return described if error.__context__ else described._replace(traceback=None)


def _chain(
    error: BaseException | None, follow: Callable[[BaseException], BaseException | None]
) -> Iterator[BaseException]:
    seen: set[int] = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = follow(error)


def _raising_frame(error: BaseException) -> FrameType | None:
    """Returns the frame of the `raise` statement, if one outside dryrank raised the error."""
    if error.__traceback__ is None:
        return None
    *_, entry = _entries(error)
    code = entry.tb_frame.f_code
    is_a_raise = dis.opname[code.co_code[entry.tb_lasti]] == "RAISE_VARARGS"
    return entry.tb_frame if is_a_raise and origin(code.co_filename) is not Origin.DRYRANK else None


def _restated(error: BaseException) -> BaseException | None:
    """Returns the error that this one only reports again, as a handler's `raise` or exit does."""
    caught = error.__context__
    if error.__cause__ or caught is None or caught.__traceback__ is None:
        return error.__cause__
    is_by_the_handler = _raising_frame(error) is caught.__traceback__.tb_frame
    return caught if is_by_the_handler or isinstance(error, SystemExit) else None


def error_message(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "<exception str() failed>"


def _format(error: BaseException) -> Traceback:
    """Python's traceback, without the emulator's frames."""
    report = traceback.TracebackException.from_exception(error)
    for part in chain_of(report):
        part.stack[:] = [f for f in part.stack if origin(f.filename) is not Origin.DRYRANK]
    return Traceback.of(report)

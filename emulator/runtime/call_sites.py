"""Reading from the stack where a call was made, and on whose behalf."""

from __future__ import annotations

import dis
import functools
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import PurePath
from types import CodeType, FrameType
from typing import Any, NamedTuple, TypeVar

import torch

from emulator.model.source import (
    Error,
    Frame,
    Origin,
    Site,
    origin,
    user_frames,
    walk,
)
from emulator.model.trace.callers import API_FILE, BACKWARD, CALLERS, DDP, PLUMBING, RANKING
from emulator.model.tracebacks import Traceback, chain_of

F = TypeVar("F", bound=Callable[..., Any])


class _File(NamedTuple):
    origin: Origin
    is_api: bool = False
    caller: str | None = None


@functools.cache
def _classify(file: str) -> _File:
    source = origin(file)
    if source is Origin.LIBRARY and PurePath(file).name == "typing_extensions.py":
        return _File(Origin.STDLIB)  # its @deprecated wraps several collectives
    if source is not Origin.TORCH:
        return _File(source)
    within = file.rpartition("/torch/")[2]
    if within.startswith(PLUMBING):
        return _File(source, is_api=within == API_FILE)
    return _File(source, caller=next(v for k, v in CALLERS.items() if within.startswith(k)))


_floors: set[int] = set()


def floor(function: F) -> F:
    """For one that calls the program: all that lies under it on the stack is dryrank's."""
    _floors.add(id(function.__code__))
    return function


def capture_site() -> Site:
    """`via` is None when the program itself made the call."""
    path: list[int] = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and (code := id(frame.f_code)) not in _floors:
        path += code, frame.f_lasti
        frame = frame.f_back
    key = tuple(path)
    if (known := _known.get(key)) is None:
        if len(_known) > _MOST_KNOWN:
            _known.clear()
        known = _known[key] = _read_stack(sys._getframe(1))
    site, is_from_autograd, _ = known
    if is_from_autograd and _is_reducer():
        site = site._replace(via=min(site.via or DDP, DDP, key=RANKING.__getitem__))
    handled = sys.exc_info()[1]
    return site if handled is None else site._replace(handling=describe(handled, brief=True))


class _Known(NamedTuple):
    site: Site
    is_from_autograd: bool
    codes: list[CodeType]  # kept, so that their ids stay theirs


_known: dict[tuple[int, ...], _Known] = {}
_MOST_KNOWN = 4096


def _read_stack(innermost: FrameType) -> _Known:
    api = via = None
    is_from_autograd = False
    codes = [frame.f_code for frame, _ in traceback.walk_stack(innermost)]
    for code in codes:
        file = _classify(code.co_filename)
        if file.origin in (Origin.USER, Origin.LIBRARY) or id(code) in _floors:
            break
        if file.is_api and via is None and not code.co_name.startswith(("_", "<")):
            api = code.co_name
        elif caller := file.caller:
            is_from_autograd |= via is None and code.co_name == BACKWARD
            via = min(via or caller, caller, key=RANKING.__getitem__)
    return _Known(Site(user_frames(walk(innermost)), api, via), is_from_autograd, codes)


def _is_reducer() -> bool:
    """DDP's reducer has no Python frame: it runs on a gradient's arrival, or after the last."""
    node = torch._C._current_autograd_node()
    return node is None or node.name().endswith("AccumulateGrad")


def is_on_stack(fragment: str) -> bool:
    return any(fragment in frame.file for frame in walk(sys._getframe(1)))


def describe(error: BaseException, brief: bool = False) -> Error:
    entries = traceback.walk_tb(error.__traceback__)
    stack = [Frame(f.f_code.co_filename, line, f.f_code.co_name) for f, line in entries]
    described = Error(type(error).__name__, _message(error), user_frames(reversed(stack)))
    described = described._replace(is_from_python=_raising_frame(error) is not None)
    if brief:
        return described
    chain = _chain(error, lambda link: link.__cause__ or link.__context__)
    return described._replace(
        causes=tuple(getattr(it, "dryrank_cause", None) or _message(it) for it in chain),
        traceback=_format(error),
        restates=tuple(map(_message, _chain(error, _restated)))[1:],
    )


def _chain(
    error: BaseException | None, follow: Callable[[BaseException], BaseException | None]
) -> Iterator[BaseException]:
    seen: set[int] = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = follow(error)


def _raising_frame(error: BaseException) -> FrameType | None:
    """That of the `raise` statement, if one outside dryrank made the error."""
    if (entry := error.__traceback__) is None:
        return None
    while entry.tb_next is not None:
        entry = entry.tb_next
    code = entry.tb_frame.f_code
    is_a_raise = dis.opname[code.co_code[entry.tb_lasti]] == "RAISE_VARARGS"
    return entry.tb_frame if is_a_raise and origin(code.co_filename) is not Origin.DRYRANK else None


def _restated(error: BaseException) -> BaseException | None:
    """A handler that itself raises or exits reports what it caught. One that fails does not."""
    caught = error.__context__
    if error.__cause__ or caught is None or caught.__traceback__ is None:
        return error.__cause__
    is_by_the_handler = _raising_frame(error) is caught.__traceback__.tb_frame
    return caught if is_by_the_handler or isinstance(error, SystemExit) else None


def _message(error: BaseException) -> str:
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

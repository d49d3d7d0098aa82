"""What a rank sends to the pytest process as it goes: its exceptions, warnings and log records."""

from __future__ import annotations

import contextlib
import logging
import pdb
import warnings
from collections.abc import Iterator
from types import TracebackType
from typing import Any, NamedTuple

from dryrank.pytest_plugin.rank import remote_exception
from emulator.comm.host import RankEnded
from emulator.model.source import Origin, origin
from emulator.model.trace.records import CallerMessage
from emulator.runtime.rank import current, own_rank

_PLAIN = (str, int, float, bool, type(None))


class Raised(NamedTuple):
    error: BaseException | remote_exception.Parcel


class Warned(NamedTuple):
    warning: remote_exception.Parcel
    file: str
    line: int


class Logged(NamedTuple):
    fields: dict[str, Any]  # of a LogRecord


class Recorded(NamedTuple):
    name: str
    value: object


def record_property(name: str, value: object) -> None:
    _send(Recorded(name, value if type(value) in _PLAIN else str(value)))


def _send(letter: Warned | Logged | Recorded) -> None:
    """From any thread of the rank."""
    if (rank := current()) is not None and not rank.is_in_a_fork:
        rank.line.tell(CallerMessage(letter))


class Post:
    def __init__(self, is_at_home: bool, shows_locals: bool, debugs: bool = False) -> None:
        self._is_at_home, self._shows_locals, self._debugs = is_at_home, shows_locals, debugs
        self._reported: list[BaseException] = []

    def report(self, error: BaseException) -> None:
        is_known = any(error is each for each in self._reported)
        if is_known or isinstance(error, RankEnded | SystemExit | GeneratorExit):
            return
        self._reported.append(error)
        _cut_off_the_emulator(error.__traceback__)
        packed = error if self._is_at_home else remote_exception.pack(error, self._shows_locals)
        own_rank("a test").tell(CallerMessage(Raised(packed)))
        if self._debugs and len(self._reported) == 1:
            pdb.post_mortem(error.__traceback__)

    def reporting(self) -> contextlib.ExitStack:
        stack = contextlib.ExitStack()
        stack.push(lambda _, error, __: None if error is None else self.report(error))
        return stack


def _cut_off_the_emulator(trace: TracebackType | None) -> None:
    """A real backend's error comes out of C++, and its traceback ends at the call."""
    last = None
    while trace is not None:
        if origin(trace.tb_frame.f_code.co_filename) is not Origin.DRYRANK:
            last = trace
        trace = trace.tb_next
    if last is not None:
        last.tb_next = None


def forward_warnings() -> None:
    """For a rank that is a process, whose warnings pytest would never see."""
    warnings.showwarning = _forward_warning


def _forward_warning(
    message: Any, category: Any, filename: str, lineno: int, file: Any = None, line: Any = None
) -> None:
    warning = message if isinstance(message, Warning) else category(message)
    _send(Warned(remote_exception.pack(warning, False), filename, lineno))


class LogForwarder(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # c10d logs each failed call, which the diagnosis has already put in its place.
        if not (record.name.startswith("c10d") or hasattr(record, "dryrank_sent")):
            self.format(record)  # which fills in `message` and `exc_text`
            fields = {name: it for name, it in vars(record).items() if type(it) in _PLAIN}
            _send(Logged(fields | {"msg": record.message, "args": None}))
            record.dryrank_sent = True


_forwarder = LogForwarder()


def pytests_handlers() -> list[logging.Handler]:
    return [it for it in logging.getLogger().handlers if type(it).__module__ == "_pytest.logging"]


def _unless_a_ranks(record: logging.LogRecord) -> bool:
    if is_a_ranks := current() is not None:
        _forwarder.emit(record)
    return not is_a_ranks


@contextlib.contextmanager
def diverting_logs() -> Iterator[None]:
    """pytest's handlers get the ranks' records after the run, when it is known whose each is."""
    with contextlib.ExitStack() as stack:
        for handler in pytests_handlers():
            handler.addFilter(_unless_a_ranks)
            stack.callback(handler.removeFilter, _unless_a_ranks)
        yield

"""What a rank sends to the pytest process while it runs: exceptions, warnings and log records."""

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
from emulator.model.trace.rank_events import CallerMessage
from emulator.runtime.rank_base import any_driving_rank, any_rank

PLAIN_TYPES = (str, int, float, bool, type(None))


class ExceptionRaised(NamedTuple):
    error: BaseException | remote_exception.RemoteException


class WarningIssued(NamedTuple):
    warning: remote_exception.RemoteException
    file: str
    line: int


class RecordLogged(NamedTuple):
    fields: dict[str, Any]  # of a LogRecord


class PropertyRecorded(NamedTuple):
    name: str
    value: object


def record_property(name: str, value: object) -> None:
    _send(PropertyRecorded(name, value if type(value) in PLAIN_TYPES else str(value)))


def _send(event: WarningIssued | RecordLogged | PropertyRecorded) -> None:
    """Any thread of the rank may call this."""
    if (rank := any_rank()) is not None and not rank.is_in_a_fork:
        rank.record(CallerMessage(event))


class ExceptionReporter:
    """Sends each exception once. A thread sends the object itself, and a process a copy."""

    def __init__(self, is_thread: bool, shows_locals: bool, opens_debugger: bool = False) -> None:
        self._is_thread, self._shows_locals = is_thread, shows_locals
        self._opens_debugger = opens_debugger
        self._reported: list[BaseException] = []

    def report(self, error: BaseException) -> None:
        is_known = any(error is earlier for earlier in self._reported)
        if is_known or isinstance(error, RankEnded | SystemExit | GeneratorExit):
            return
        self._reported.append(error)
        _trim_emulator_frames(error.__traceback__)
        packed = error if self._is_thread else remote_exception.pack(error, self._shows_locals)
        if rank := any_driving_rank():
            rank.tell(CallerMessage(ExceptionRaised(packed)))
        if self._opens_debugger and len(self._reported) == 1:
            pdb.post_mortem(error.__traceback__)

    def reporting(self) -> contextlib.ExitStack:
        stack = contextlib.ExitStack()
        stack.push(lambda _, error, __: None if error is None else self.report(error))
        return stack


def _trim_emulator_frames(entry: TracebackType | None) -> None:
    """Ends the traceback at the call. A real backend raises from C++, which has no frames."""
    last = None
    while entry is not None:
        if origin(entry.tb_frame.f_code.co_filename) is not Origin.DRYRANK:
            last = entry
        entry = entry.tb_next
    if last is not None:
        last.tb_next = None


def forward_warnings() -> None:
    """Call it in a rank that is a process, whose warnings pytest would otherwise never see."""
    warnings.showwarning = _forward_warning


def _forward_warning(
    message: Any, category: Any, filename: str, lineno: int, file: Any = None, line: Any = None
) -> None:
    warning = message if isinstance(message, Warning) else category(message)
    _send(WarningIssued(remote_exception.pack(warning, False), filename, lineno))


class LogForwarder(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # c10d logs each failed call, which the diagnosis already reports.
        if not (record.name.startswith("c10d") or hasattr(record, "dryrank_sent")):
            self.format(record)  # which fills in `message` and `exc_text`
            fields = {k: v for k, v in vars(record).items() if type(v) in PLAIN_TYPES}
            _send(RecordLogged(fields | {"msg": record.message, "args": None}))
            record.dryrank_sent = True


_forwarder = LogForwarder()


def pytest_log_handlers() -> list[logging.Handler]:
    handlers = logging.getLogger().handlers
    return [handler for handler in handlers if type(handler).__module__ == "_pytest.logging"]


def _divert_rank_record(record: logging.LogRecord) -> bool:
    if is_from_rank := any_rank() is not None:
        _forwarder.emit(record)
    return not is_from_rank


@contextlib.contextmanager
def diverting_logs() -> Iterator[None]:
    """Keeps the ranks' records from pytest's handlers, which get them by rank after the run."""
    with contextlib.ExitStack() as stack:
        for handler in pytest_log_handlers():
            handler.addFilter(_divert_rank_record)
            stack.callback(handler.removeFilter, _divert_rank_record)
        yield

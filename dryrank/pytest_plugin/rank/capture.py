"""Each rank's own `capsys`, `caplog` and the like, since pytest's serve a whole process."""

from __future__ import annotations

import contextlib
import functools
import io
import logging
import os
import sys
import tempfile
import types
from collections.abc import Callable, Iterator
from typing import Any

import pytest
from _pytest import logging as pytest_logging
from _pytest.capture import CaptureResult

from dryrank.pytest_plugin.rank import rank_events
from emulator.hosts.thread import overlays
from emulator.runtime.output import STREAMS, unbuffered_text


class _StreamCapture:
    """Redirects the rank's stdout or stderr into a file."""

    def __init__(self, name: str, captures_fd: bool, is_teed: bool) -> None:
        self._name, self._captures_fd = name, captures_fd
        self._file = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
        self._original = getattr(sys, name)
        self._stream = _Tee(self._file, self._original) if is_teed else unbuffered_text(self._file)
        self._undo = contextlib.ExitStack()

    def start(self) -> None:
        self._undo.callback(setattr, sys, self._name, self._original)
        setattr(sys, self._name, self._stream)
        if self._captures_fd:
            fd = STREAMS.index(self._name) + 1
            self._undo.enter_context(overlays.redirected(fd, self._file.fileno()))

    def stop(self) -> None:
        self._undo.close()

    def read(self) -> bytes:
        self._file.seek(0)
        data = self._file.read()
        os.ftruncate(self._file.fileno(), 0)
        return data

    def close(self) -> None:
        """What the test has not read goes to the rank's report."""
        self.stop()
        if not isinstance(self._stream, _Tee):
            self._original.write(self.read().decode(errors="replace"))
        self._stream.close()


class _Tee(io.TextIOWrapper):
    def __init__(self, file: Any, other: Any) -> None:
        super().__init__(file, "utf-8", "backslashreplace", write_through=True)
        self._other = other

    def write(self, text: str) -> int:
        self._other.write(text)
        return super().write(text)


class RankCaptureFixture:
    def __init__(self, streams: list[_StreamCapture], is_binary: bool) -> None:
        self._streams, self._is_binary = streams, is_binary

    def readouterr(self) -> CaptureResult[Any]:
        out, err = (stream.read() for stream in self._streams)
        if self._is_binary:
            return CaptureResult(out, err)
        return CaptureResult(out.decode(errors="replace"), err.decode(errors="replace"))

    @contextlib.contextmanager
    def disabled(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for stream in self._streams:
                stream.stop()
                stack.callback(stream.start)
            yield


def _capture(
    captures_fd: bool = False, is_binary: bool = False, is_teed: bool = False
) -> Iterator[RankCaptureFixture]:
    streams = [_StreamCapture(name, captures_fd, is_teed) for name in STREAMS]
    with contextlib.ExitStack() as stack:
        for stream in streams:
            stream.start()
            stack.callback(stream.close)
        yield RankCaptureFixture(streams, is_binary)


def _caplog() -> Iterator[pytest.LogCaptureFixture]:
    handler = pytest_logging.LogCaptureHandler()
    handler.setFormatter(logging.Formatter(pytest_logging.DEFAULT_LOG_FORMAT))
    item: Any = types.SimpleNamespace(stash=pytest.Stash())
    item.stash[pytest_logging.caplog_handler_key] = handler
    item.stash[pytest_logging.caplog_records_key] = {"call": handler.records}
    logging.getLogger().addHandler(handler)
    yield pytest.LogCaptureFixture(item, _ispytest=True)  # set_level affects only this rank
    logging.getLogger().removeHandler(handler)


class _Subtests:
    """The first failing subtest ends the test, since the ranks would be out of step after it."""

    def test(self, msg: object = None, **params: object) -> contextlib.nullcontext[None]:
        return contextlib.nullcontext()


RANK_FIXTURES: dict[str, Callable[[], object]] = {
    "capsys": _capture,
    "capsysbinary": functools.partial(_capture, is_binary=True),
    "capteesys": functools.partial(_capture, is_teed=True),
    "capfd": functools.partial(_capture, captures_fd=True),
    "capfdbinary": functools.partial(_capture, captures_fd=True, is_binary=True),
    "caplog": _caplog,
    "subtests": _Subtests,
    "record_property": lambda: rank_events.record_property,
}

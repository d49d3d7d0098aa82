"""A rank's own `capsys`, `caplog` and the like. pytest's serve a whole process."""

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
from typing import Any, NamedTuple

import pytest
from _pytest import logging as pytest_logging

from dryrank.pytest_plugin.rank import rank_events
from emulator.hosts.thread import overlays
from emulator.runtime.output import STREAMS, unbuffered_text


class Captured(NamedTuple):
    out: Any
    err: Any


class _Diversion:
    """Of one of the rank's streams, into a file."""

    def __init__(self, name: str, has_the_descriptor: bool, is_teed: bool) -> None:
        self._name, self._has_the_descriptor = name, has_the_descriptor
        self._file = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
        self._before = getattr(sys, name)
        self._stream = _Tee(self._file, self._before) if is_teed else unbuffered_text(self._file)
        self._undo = contextlib.ExitStack()

    def start(self) -> None:
        self._undo.callback(setattr, sys, self._name, self._before)
        setattr(sys, self._name, self._stream)
        if self._has_the_descriptor:
            fd = STREAMS.index(self._name) + 1
            self._undo.enter_context(overlays.redirected(fd, self._file.fileno()))

    def stop(self) -> None:
        self._undo.close()

    def take(self) -> bytes:
        self._file.seek(0)
        data = self._file.read()
        os.ftruncate(self._file.fileno(), 0)
        return data

    def close(self) -> None:
        """What the test has not read goes to the rank's report."""
        self.stop()
        if not isinstance(self._stream, _Tee):
            self._before.write(self.take().decode(errors="replace"))
        self._stream.close()


class _Tee(io.TextIOWrapper):
    def __init__(self, file: Any, other: Any) -> None:
        super().__init__(file, "utf-8", "backslashreplace", write_through=True)
        self._other = other

    def write(self, text: str) -> int:
        self._other.write(text)
        return super().write(text)


class Capture:
    def __init__(self, diversions: list[_Diversion], is_binary: bool) -> None:
        self._diversions, self._is_binary = diversions, is_binary

    def readouterr(self) -> Captured:
        taken = [diversion.take() for diversion in self._diversions]
        return Captured(*(it if self._is_binary else it.decode(errors="replace") for it in taken))

    @contextlib.contextmanager
    def disabled(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for diversion in self._diversions:
                diversion.stop()
                stack.callback(diversion.start)
            yield


def _capture(
    has_descriptors: bool = False, is_binary: bool = False, is_teed: bool = False
) -> Iterator[Capture]:
    diversions = [_Diversion(name, has_descriptors, is_teed) for name in STREAMS]
    with contextlib.ExitStack() as stack:
        for diversion in diversions:
            diversion.start()
            stack.callback(diversion.close)
        yield Capture(diversions, is_binary)


def _caplog() -> Iterator[pytest.LogCaptureFixture]:
    handler = pytest_logging.LogCaptureHandler()
    handler.setFormatter(logging.Formatter(pytest_logging.DEFAULT_LOG_FORMAT))
    item: Any = types.SimpleNamespace(stash=pytest.Stash())
    item.stash[pytest_logging.caplog_handler_key] = handler
    item.stash[pytest_logging.caplog_records_key] = {"call": handler.records}
    logging.getLogger().addHandler(handler)
    yield pytest.LogCaptureFixture(item, _ispytest=True)  # the levels that it sets are the rank's
    logging.getLogger().removeHandler(handler)


class _Subtests:
    """The first that fails ends the test: ranks that went on from there would be out of step."""

    def test(self, msg: object = None, **params: object) -> contextlib.nullcontext[None]:
        return contextlib.nullcontext()


STAND_INS: dict[str, Callable[[], object]] = {
    "capsys": _capture,
    "capsysbinary": functools.partial(_capture, is_binary=True),
    "capteesys": functools.partial(_capture, is_teed=True),
    "capfd": functools.partial(_capture, has_descriptors=True),
    "capfdbinary": functools.partial(_capture, has_descriptors=True, is_binary=True),
    "caplog": _caplog,
    "subtests": _Subtests,
    "record_property": lambda: rank_events.record_property,
}

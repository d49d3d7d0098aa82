"""The connection to the engine of an attached rank, or of a rank's helper."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
from collections.abc import Sequence
from os import _exit
from threading import get_ident
from typing import Any, NoReturn

from emulator.comm.protocol import Exit
from emulator.hosts.process.child import PipeConnection
from emulator.hosts.process.stacks import dump_stacks_to
from emulator.model.source import exit_code_of


class _InSharedProcessGroup(PipeConnection):
    def _end_without_engine(self) -> NoReturn:
        """Spares the process group, which holds the shell or the rank that started this process."""
        while self._has_exited:  # this is a daemon thread, and another is about to end the process
            signal.pause()
        os.kill(os.getpid(), signal.SIGKILL)
        _exit(1)


class AttachedConnection(_InSharedProcessGroup):
    def _take_over_process(self, folder: str, streams: Sequence[int]) -> None:
        """The program has begun, so its session, handlers and stream objects stay as they are."""
        for fd, opened in enumerate(streams, start=1):
            os.dup2(opened, fd)
            os.close(opened)
        stream: Any
        for stream in (sys.__stdout__, sys.__stderr__):
            with contextlib.suppress(AttributeError, ValueError):
                stream.reconfigure(line_buffering=True, write_through=True)
        dump_stacks_to(self.stack)
        if sys.excepthook is sys.__excepthook__:
            sys.excepthook = lambda *error: None  # the engine gets the traceback

    def _end_process(self, exit_message: Exit) -> NoReturn:
        """Waits to be released, and gives the launcher the status that it would really get."""
        with contextlib.suppress(OSError):
            while os.read(self._channel.fd, 1 << 16):
                pass
        _exit_as(exit_message)


class HelperConnection(_InSharedProcessGroup):
    def _take_over_process(self, folder: str, streams: Sequence[int]) -> None:
        """Its output goes wherever its rank has sent it."""
        for opened in streams:
            os.close(opened)
        dump_stacks_to(self.stack)

    def _end_process(self, exit_message: Exit) -> NoReturn:
        _exit_as(exit_message)


def _exit_as(exit_message: Exit) -> NoReturn:
    if (code := exit_code_of(exit_message.error)) < 0:
        with contextlib.suppress(OSError, ValueError):  # SIGKILL has no handler to reset
            signal.signal(-code, signal.SIG_DFL)
        signal.pthread_kill(get_ident(), -code)
    _exit(code % 256)

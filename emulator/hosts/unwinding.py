"""Ending a thread as a process ends when it is killed: with no `finally` and no `except`."""

from __future__ import annotations

import functools
import sys
from types import FrameType

from emulator.engine.host import Ended
from emulator.trace.source import Origin, origin

_MOST_HANDLERS = 100  # in one frame; Python itself nests no more than 40 blocks


def _raise_at_a_line(frame: FrameType, event: str, argument: object) -> None:
    if event == "line":
        raise Ended


class _Tripwire(functools.partial[None]):
    """Python drops a trace function that has raised, so this one then lays the next."""

    frame: FrameType
    laid: int

    def __del__(self) -> None:
        if sys._getframe(1) is self.frame:
            _lay(self.frame, self.laid + 1)


def _lay(frame: FrameType, laid: int = 0) -> None:
    if laid < _MOST_HANDLERS:
        tripwire = frame.f_trace = _Tripwire(_raise_at_a_line)
        tripwire.frame, tripwire.laid = frame, laid
    sys.settrace(lambda *_: None)


def skip_the_programs_lines() -> None:
    """From here on, each line of the program's frames on this stack raises in place of running."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if origin(frame.f_code.co_filename) is Origin.USER:
            _lay(frame)
        frame = frame.f_back

"""Ending a thread as a process ends when it is killed: with no `finally` and no `except`."""

from __future__ import annotations

import dis
import functools
import inspect
import sys
from types import FrameType

from emulator.comm.host import RankEnded
from emulator.model.source import Origin, origin

_WITH_EXIT = dis.opmap["WITH_EXCEPT_START"]
_MOST_HANDLERS = 100  # in one frame; Python itself nests no more than 40 blocks


def _raise_at_a_line(frame: FrameType, event: str, argument: object) -> None:
    # The second exit of one `with` statement starts no new line.
    if event == "line" or (event == "opcode" and frame.f_code.co_code[frame.f_lasti] == _WITH_EXIT):
        # A generator that is being closed may end with no other exception.
        raise GeneratorExit if frame.f_code.co_flags & inspect.CO_GENERATOR else RankEnded


def _on_entry(frame: FrameType, event: str, argument: object) -> _Tripwire | None:
    """A context manager that is written as a generator cleans up when that is freed."""
    is_resumed = frame.f_code.co_flags & inspect.CO_GENERATOR
    return (
        _tripwire(frame, 0)
        if is_resumed and origin(frame.f_code.co_filename) is Origin.USER
        else None
    )


class _Tripwire(functools.partial[None]):
    """Python drops a trace function that has raised, so this one then lays the next."""

    frame: FrameType
    laid: int

    def __del__(self) -> None:
        if sys._getframe().f_back is self.frame:
            _lay(self.frame, self.laid + 1)


def _tripwire(frame: FrameType, laid: int) -> _Tripwire:
    tripwire = _Tripwire(_raise_at_a_line)
    tripwire.frame, tripwire.laid = frame, laid
    return tripwire


def _lay(frame: FrameType, laid: int = 0) -> None:
    if laid < _MOST_HANDLERS:
        frame.f_trace, frame.f_trace_opcodes = _tripwire(frame, laid), True
    sys.settrace(_on_entry)


def skip_user_code() -> None:
    """From here on, each line of the program's frames on this stack raises in place of running."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if origin(frame.f_code.co_filename) is Origin.USER:
            _lay(frame)
        frame = frame.f_back

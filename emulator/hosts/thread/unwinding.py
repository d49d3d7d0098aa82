"""Ending a thread as a process ends when it is killed: with no `finally` and no `except`.

The thread unwinds with an exception, so that libraries release their locks. A trace function raises
again wherever a frame of the user's would run a handler.
"""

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


def skip_user_code() -> None:
    """From here on, each line of the user's frames on this stack raises in place of running."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if _is_users(frame):
            _guard(frame)
        frame = frame.f_back


def _is_users(frame: FrameType) -> bool:
    return origin(frame.f_code.co_filename) is Origin.USER


def _is_generator(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & inspect.CO_GENERATOR)


def _guard(frame: FrameType, handlers_skipped: int = 0) -> None:
    if handlers_skipped < _MOST_HANDLERS:
        frame.f_trace, frame.f_trace_opcodes = _FrameGuard.of(frame, handlers_skipped), True
    sys.settrace(_guard_resumed_generator)


def _guard_resumed_generator(frame: FrameType, event: str, argument: object) -> _FrameGuard | None:
    """A context manager that is written as a generator would clean up when it is freed."""
    return _FrameGuard.of(frame, 0) if _is_generator(frame) and _is_users(frame) else None


def _raise_at_handler(frame: FrameType, event: str, argument: object) -> None:
    # The second exit of one `with` statement starts no new line.
    if event == "line" or (event == "opcode" and frame.f_code.co_code[frame.f_lasti] == _WITH_EXIT):
        # A generator that is being closed may end with no other exception.
        raise GeneratorExit if _is_generator(frame) else RankEnded


class _FrameGuard(functools.partial[None]):
    """The trace function of one frame.

    Python turns tracing off when a trace function raises, and the frame's next handler would then
    run. Before Python 3.12, the release of that function is the only hook in between.
    """

    frame: FrameType
    handlers_skipped: int

    @classmethod
    def of(cls, frame: FrameType, handlers_skipped: int) -> _FrameGuard:
        guard = cls(_raise_at_handler)
        guard.frame, guard.handlers_skipped = frame, handlers_skipped
        return guard

    def __del__(self) -> None:
        if sys._getframe().f_back is self.frame:
            _guard(self.frame, self.handlers_skipped + 1)

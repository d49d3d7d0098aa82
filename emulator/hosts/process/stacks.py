"""Asking a rank's process for a thread's stack, without harming it.

faulthandler answers wherever the thread is, but it can crash one that is just entering a Python
function. So a thread that is running is first asked through a handler in Python, which runs only
between instructions. If that is silent, the thread is in native code, which is safe to dump.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import contextlib
import faulthandler
import functools
import json
import os
import re
import signal
import sys
import threading
import traceback
from pathlib import Path
from time import monotonic, sleep
from types import FrameType

from emulator.model.source import Frame, user_frames

# Programs rarely use these two, and they are ignored by default.
STACK_SIGNAL = signal.SIGURG
_BETWEEN_INSTRUCTIONS = signal.SIGWINCH

_STACK_LINE = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_TIMEOUTS = {STACK_SIGNAL: 1.0, _BETWEEN_INSTRUCTIONS: 0.5}  # real seconds
_set_handler = _signal.signal


def dump_stacks_to(file: int) -> None:
    """The rank's side."""
    faulthandler.enable(file, all_threads=False)
    faulthandler.register(STACK_SIGNAL, file, all_threads=False)
    before = _signal.getsignal(_BETWEEN_INSTRUCTIONS)
    if before == _signal.SIG_DFL or getattr(before, "func", None) is _dump_all:
        with contextlib.suppress(ValueError):  # only the main thread can set a handler
            _set_handler(_BETWEEN_INSTRUCTIONS, functools.partial(_dump_all, os.getpid(), file))


def _dump_all(pid: int, file: int, number: int, interrupted: FrameType | None) -> None:
    if os.getpid() != pid:  # a fork may have reused the descriptor
        return
    frames, main = sys._current_frames(), threading.main_thread()
    known = list(vars(threading)["_active"].values())  # `enumerate` would take a lock
    threads = (it for it in known if it is not main)
    innermost = {it.native_id: frames.get(it.ident or 0) for it in threads} | {pid: interrupted}
    stacks = {
        thread: [
            (each.f_code.co_filename, line or 0, each.f_code.co_name)
            for each, line in traceback.walk_stack(frame)
        ]
        for thread, frame in innermost.items()
        if frame is not None
    }
    with contextlib.suppress(OSError):
        os.write(file, json.dumps(stacks).encode() + b"\n")


def stack_of(pid: int, thread: int, dump: Path) -> list[Frame]:
    """The engine's side. `thread` is a native id, or the pid for the main thread."""
    with contextlib.suppress(OSError):
        if _is_running(thread):
            with contextlib.suppress(ValueError, KeyError):
                stacks = json.loads(_answer(pid, _BETWEEN_INSTRUCTIONS, dump))
                return [Frame(*frame) for frame in stacks[str(thread)]]
        # Linux gives a signal to the thread whose id it was sent to.
        return _frames_in(_answer(thread, STACK_SIGNAL, dump))
    return []


def _is_running(thread: int) -> bool:
    import psutil  # late, since most runs never keep the engine waiting

    with contextlib.suppress(psutil.Error):
        return psutil.Process(thread).status() in (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)
    return False


def _answer(receiver: int, number: signal.Signals, dump: Path) -> bytes:
    os.truncate(dump, 0)
    os.kill(receiver, number)
    size, until = 0, monotonic() + _TIMEOUTS[number]
    while monotonic() < until and (size == 0 or size != dump.stat().st_size):
        size = dump.stat().st_size
        sleep(0.01)
    answer = dump.read_bytes()
    os.truncate(dump, 0)
    return answer


def dumped_frames(dump: bytes) -> tuple[Frame, ...]:
    """Returns the user's frames in a stack that faulthandler has dumped."""
    return user_frames(_frames_in(dump))


def _frames_in(dump: bytes) -> list[Frame]:
    """Parses a faulthandler dump, which escapes the non-ASCII characters in file names."""
    return [
        Frame(file.encode().decode("unicode_escape", "replace"), int(line), function)
        for file, line, function in _STACK_LINE.findall(dump.decode(errors="replace"))
    ]

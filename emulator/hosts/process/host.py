"""Ranks as processes: the engine's side."""

from __future__ import annotations

import contextlib
import mmap
import os
import re
import signal
from collections import deque
from collections.abc import Callable
from pathlib import Path
from time import monotonic, sleep
from typing import Any, NamedTuple

from emulator.comm.protocol import ChildStarted, Exit, Message, Post, Reply, Request
from emulator.hosts.activity import Activity, is_at_work
from emulator.hosts.process.channel import Channel
from emulator.hosts.process.coverage_data import is_measured
from emulator.hosts.process.preload.torch_imports import Imported, learn
from emulator.hosts.process.return_values import unpack
from emulator.hosts.process.shared_memory import Move, RemoteBuffer, open_window
from emulator.model.borrowed_buffers import BorrowedBuffer
from emulator.model.source import Error, Frame, user_frames
from emulator.runtime.children.descendants import Descendants
from emulator.runtime.debugger_prompt import Prompt, answer
from emulator.runtime.output import STREAMS, Echo, Output

# Asks a rank for its stack. Programs hardly use it, and by default it is ignored.
STACK_SIGNAL = signal.SIGURG

_STACK_LINE = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_STACK_PATIENCE = 1.0
_TIME_TO_SAVE = 10.0
_TIME_TO_MOVE = 60.0


class Child(NamedTuple):
    pid: int
    reap: Callable[[], int]  # waits for it, and gives its exit code; minus the signal, if any


class Staying:
    """From a rank that is about to exit: its interpreter is fit to be another, and lives on."""


def file_of(folder: str, index: int, name: str) -> Path:
    """Where a rank writes a stream or its stack. Files, unlike pipes, never fill up."""
    return Path(folder, f"{index}.{name}")


class ProcessHost:
    def __init__(self, index: int, folder: str, echo: Echo | None) -> None:
        self.output = Output(echo)
        self.child: Child | None = None
        self.is_staying = self.has_finished = False
        self.descendants = Descendants()
        self._index = index
        self._folder = folder
        self._is_waiting = False
        self._window: mmap.mmap | None = None
        self._overheard: deque[Any] = deque()  # while waiting for a move
        self._read_so_far = dict.fromkeys(STREAMS, 0)
        from_rank, to_engine = os.pipe()
        from_engine, to_rank = os.pipe()
        self.channel = Channel(from_rank, to_rank)
        self.far_end = Channel(from_engine, to_engine)

    def adopt(self, child: Child) -> None:
        self.child, self.descendants.group = child, child.pid
        self._activity = Activity(child.pid)
        self.far_end.close()

    def resume(self, reply: Reply) -> None:
        self._is_waiting = False
        self._send(reply)

    def _send(self, message: Reply | Move) -> None:
        with contextlib.suppress(ConnectionError):  # `receive` finds out how it died
            self.channel.send(message)

    def receive(self, seconds: float) -> list[Message]:
        said: list[Message] = []
        while self._overheard or self.channel.poll(seconds):
            try:
                message = self._overheard.popleft() if self._overheard else self.channel.receive()
            except (EOFError, ConnectionError):
                said.append(Exit(death_by(self._kill(), user_frames(self._dumped_stack()))))
                break
            if isinstance(message, Prompt):
                self._read_output()
                self.resume(answer(message))
                continue
            if isinstance(message, Move):
                continue  # for an all-reduce that was given up
            if isinstance(message, Staying):
                self.child, self.is_staying = None, True
                continue
            if isinstance(message, Imported):
                learn(message)
                continue
            if isinstance(message, ChildStarted):
                self.descendants.add(message)
                continue
            if isinstance(message, Post) and isinstance(message.payload, BorrowedBuffer):
                message = message._replace(payload=self._borrow(message.payload))
            said += _unpack(message) if isinstance(message, Exit) else [message]
            if isinstance(message, Request):
                self._is_waiting = not isinstance(message, Exit)
                self.has_finished = isinstance(message, Exit) and message.error is None
                break
        if self.output.echo is not None:
            self._read_output()
        return said

    def _borrow(self, terms: BorrowedBuffer) -> BorrowedBuffer:
        self._window = self._window or open_window(file_of(self._folder, self._index, "window"))
        return RemoteBuffer(terms, self._window, self._send, self._await_the_move)

    def _await_the_move(self) -> bool:
        with contextlib.suppress(EOFError, ConnectionError):
            while self.channel.poll(_TIME_TO_MOVE):
                if isinstance(message := self.channel.receive(), Move):
                    return True
                self._overheard.append(message)
        self._is_waiting = False
        self.signal_to_end()  # it may only have been stopped
        return False

    def is_idle(self) -> bool:
        return self._activity.is_idle()

    def may_be_spinning(self) -> bool:
        window = str(file_of(self._folder, self._index, "window"))
        return not is_at_work(self._whole_stack()) and self._activity.can_see_others(window)

    def stack(self) -> tuple[Frame, ...]:
        return user_frames(self._whole_stack())

    def _whole_stack(self) -> list[Frame]:
        if self.child is None:
            return []
        dump = file_of(self._folder, self._index, "stack")
        with contextlib.suppress(OSError):
            os.truncate(dump, 0)
            os.kill(self.child.pid, STACK_SIGNAL)
            size, until = 0, monotonic() + _STACK_PATIENCE
            while monotonic() < until and (size == 0 or size != dump.stat().st_size):
                size = dump.stat().st_size
                sleep(0.01)
            frames = self._dumped_stack()
            os.truncate(dump, 0)
            return frames
        return []

    def _dumped_stack(self) -> list[Frame]:
        try:
            return _frames_in(file_of(self._folder, self._index, "stack").read_bytes())
        except OSError:
            return []

    def _read_output(self) -> None:
        for name, offset in self._read_so_far.items():
            path = file_of(self._folder, self._index, name)
            with contextlib.suppress(FileNotFoundError):
                if path.stat().st_size > offset:
                    with path.open("rb") as file:
                        file.seek(offset)
                        data = file.read()
                    self._read_so_far[name] += len(data)
                    self.output.add(name, data)

    def log(self, text: str) -> None:
        self._read_output()
        self.output.add("stderr", f"{text}\n".encode())

    def mute(self, last_words: str = "") -> None:
        self._read_output()
        self.output.mute(last_words)

    def signal_to_end(self) -> None:
        """What the rank has started ends with it, unless it has finished: that is `close`'s."""
        if self.child is not None:
            self._save_its_coverage()
            has_children = self.has_finished and self.descendants.are_possible
            for kill in (os.kill,) if has_children else (os.killpg, os.kill):
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    kill(self.child.pid, signal.SIGKILL)

    def _save_its_coverage(self) -> None:
        was_waiting, self._is_waiting = self._is_waiting, False
        if was_waiting and is_measured(self._folder):
            with contextlib.suppress(EOFError, ConnectionError):
                self.channel.send(None)
                while self.channel.poll(_TIME_TO_SAVE):
                    self.channel.receive()

    def _kill(self) -> int:
        self.signal_to_end()
        child, self.child = self.child, None
        return child.reap() if child else 0

    def stop(self) -> None:
        self._kill()
        self.mute()
        if self._window is not None:
            with contextlib.suppress(BufferError):  # a traceback holds a block, and frees it later
                self._window.close()
        self.channel.close()
        self.far_end.close()

    def close(self) -> None:
        """At the end of the run."""
        self.stop()
        self.descendants.end()


def _unpack(last: Exit) -> list[Message]:
    value, notice = unpack(last.value)
    return [notice, last._replace(value=value)] if notice else [last._replace(value=value)]


def death_by(code: int, frames: tuple[Frame, ...]) -> Error | None:
    """Of a process that ended without a word, from its exit code."""
    if code >= 0:
        return Error("Exit", f"exit status {code}", frames) if code else None
    name = next((s.name for s in signal.Signals if s == -code), f"signal {-code}")
    return Error(name, signal.strsignal(-code) or "", frames)


def dumped_frames(dump: bytes) -> tuple[Frame, ...]:
    """The user's frames in what faulthandler wrote."""
    return user_frames(_frames_in(dump))


def _frames_in(dump: bytes) -> list[Frame]:
    """faulthandler has escapes for what is not ASCII."""
    return [
        Frame(file.encode().decode("unicode_escape", "replace"), int(line), function)
        for file, line, function in _STACK_LINE.findall(dump.decode(errors="replace"))
    ]

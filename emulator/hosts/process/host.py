"""Ranks as processes: the engine's side of the connection to each."""

from __future__ import annotations

import contextlib
import mmap
import os
import signal
import socket
import sys
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from emulator.comm.protocol import ChildStarted, Exit, Message, Post, Reply, Request, ThreadStarted
from emulator.hosts.activity import Activity, is_at_work
from emulator.hosts.process.channel import Channel, ChannelToRank
from emulator.hosts.process.coverage_data import is_measured
from emulator.hosts.process.preload.torch_imports import RankImports, remember
from emulator.hosts.process.return_values import unpack
from emulator.hosts.process.shared_memory import BlockRequest, RemoteBuffer, open_window
from emulator.hosts.process.stacks import dumped_frames, stack_of
from emulator.model.borrowed_buffers import BorrowedBuffer
from emulator.model.source import ErrorInfo, Frame, user_frames
from emulator.runtime.children.descendants import Descendants
from emulator.runtime.debugging.debugger_prompt import Prompt, answer
from emulator.runtime.output import STREAMS, Echo, Output

_COVERAGE_TIMEOUT = _RESTORING_TIMEOUT = 10.0
_BLOCK_TIMEOUT = 60.0
_FATAL_ERRORS = {
    "Aborted": signal.SIGABRT,
    "Bus error": signal.SIGBUS,
    "Floating": signal.SIGFPE,
    "Illegal": signal.SIGILL,
    "Segmentation": signal.SIGSEGV,
}


class RankProcess(NamedTuple):
    pid: int
    # Waits for the process, and returns its exit code or the negated signal.
    reap: Callable[[], int]


class InterpreterKept:
    """Comes before a rank's exit message, and again when its interpreter is ready for another."""


def rank_file(folder: str, index: int, name: str) -> Path:
    """Returns the file of a rank's stream or stack dump. Unlike a pipe, a file never fills up."""
    return Path(folder, f"{index}.{name}")


class ProcessHost:
    """Runs one rank in a child process, and exchanges messages with it over a socket."""

    def __init__(self, index: int, folder: str, echo: Echo | None) -> None:
        self.output = Output(echo)
        self.child: RankProcess | None = None
        self.keeps_interpreter = self.has_finished = False
        self.descendants = Descendants()
        self._index = index
        self._folder = folder
        self._is_waiting = self._has_threads = self._offers_interpreter = False
        self._window: mmap.mmap | None = None
        self._postponed: deque[Any] = deque()  # messages that arrived during `_await_block`
        self._output_offsets = dict.fromkeys(STREAMS, 0)
        own_end, rank_end = (end.detach() for end in socket.socketpair())
        os.set_blocking(rank_end, True)  # whatever default timeout the caller has set
        self.channel, self.rank_end = ChannelToRank(own_end), Channel(rank_end)

    def use_socket(self, fd: int) -> None:
        """For a process that has connected by itself, and so has no end of this host's socket."""
        self.channel.close()
        self.channel = ChannelToRank(fd)

    def attach(self, child: RankProcess) -> None:
        self.child = child
        self.descendants.add_group(child.pid)
        self._activity = Activity(child.pid)
        self.rank_end.close()

    def resume(self, reply: Reply) -> None:
        self._is_waiting = False
        self._send(reply)

    def _send(self, message: Reply | BlockRequest) -> None:
        with contextlib.suppress(ConnectionError):  # `receive` reports how the rank died
            self.channel.send(message)

    def receive(self, seconds: float) -> list[Message]:
        messages: list[Message] = []
        while self._postponed or self.channel.poll(seconds):
            try:
                message = self._postponed.popleft() if self._postponed else self.channel.receive()
            except (EOFError, ConnectionError):
                error = error_of_exit_code(self._kill(), self._dumped_frames())
                messages.append(Exit(error))
                break
            match message:
                case Prompt():
                    self._read_output()
                    self.resume(answer(message))
                case BlockRequest():
                    pass  # a late answer, for an all-reduce that was abandoned
                case InterpreterKept():
                    self.child, self._offers_interpreter = None, True
                case RankImports():
                    remember(message)
                case ChildStarted():
                    self.descendants.add(message)
                case ThreadStarted():
                    self._has_threads = True
                    messages.append(message)
                case Exit():
                    value, notice = unpack(message.value)
                    messages += [notice] if notice else []
                    messages.append(message._replace(value=value))
                case Post(payload=BorrowedBuffer() as buffer):
                    messages.append(message._replace(payload=self._remote_buffer(buffer)))
                case _:
                    messages.append(message)
            if isinstance(message, Request):
                self._is_waiting = not isinstance(message, Exit)
                self.has_finished = isinstance(message, Exit) and message.error is None
                break
        if self.output.echo is not None:
            self._read_output()
        return messages

    def _remote_buffer(self, description: BorrowedBuffer) -> BorrowedBuffer:
        self._window = self._window or open_window(rank_file(self._folder, self._index, "window"))
        return RemoteBuffer(description, self._window, self._send, self._await_block)

    def _await_block(self) -> bool:
        """Whether the rank has put the requested block of its buffer into shared memory."""
        with contextlib.suppress(EOFError, ConnectionError):
            while self.channel.poll(_BLOCK_TIMEOUT):
                if isinstance(message := self.channel.receive(), BlockRequest):
                    return True
                self._postponed.append(message)
        self._is_waiting = False
        self.send_kill()  # the process may be stopped rather than dead
        return False

    def is_idle(self, thread: ThreadStarted | None) -> bool:
        return self._activity.is_idle() if thread is None else self._activity.is_thread_idle(thread)

    def may_be_spinning(self, thread: ThreadStarted | None) -> bool:
        if is_at_work(self._whole_stack(thread)):
            return False
        own_file = str(rank_file(self._folder, self._index, "window"))
        return self._has_threads or self._activity.can_see_others(own_file)

    def stack(self, thread: ThreadStarted | None) -> tuple[Frame, ...]:
        return user_frames(self._whole_stack(thread))

    def _whole_stack(self, thread: ThreadStarted | None) -> list[Frame]:
        if self.child is None or (thread is not None and sys.platform != "linux"):
            return []
        pid, dump = self.child.pid, rank_file(self._folder, self._index, "stack")
        return stack_of(pid, pid if thread is None else thread.native_id, dump)

    def _dumped_frames(self) -> tuple[Frame, ...]:
        try:
            return dumped_frames(rank_file(self._folder, self._index, "stack").read_bytes())
        except OSError:
            return ()

    def _read_output(self) -> None:
        for name, offset in self._output_offsets.items():
            path = rank_file(self._folder, self._index, name)
            with contextlib.suppress(FileNotFoundError):
                if path.stat().st_size > offset:
                    with path.open("rb") as file:
                        file.seek(offset)
                        data = file.read()
                    self._output_offsets[name] += len(data)
                    self.output.add(name, data)

    def log(self, text: str) -> None:
        self._read_output()
        self.output.log(text)

    def mute(self) -> None:
        self._read_output()
        self.output.mute()

    def send_signal(self, number: int) -> None:
        if self.child is not None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.child.pid, number)

    def send_kill(self) -> None:
        """Kills the rank's process group. A finished rank's children wait for `close_hosts`."""
        if self.child is not None:
            self._collect_coverage()
            has_children = self.has_finished and self.descendants.are_possible
            for kill in (os.kill,) if has_children else (os.killpg, os.kill):
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    kill(self.child.pid, signal.SIGKILL)

    def _collect_coverage(self) -> None:
        """Asks a waiting rank to save its coverage data, after which it exits."""
        was_waiting, self._is_waiting = self._is_waiting, False
        if was_waiting and is_measured(self._folder):
            with contextlib.suppress(EOFError, ConnectionError):
                self.channel.send(None)
                while self.channel.poll(_COVERAGE_TIMEOUT):
                    self.channel.receive()

    def _kill(self) -> int:
        self.send_kill()
        return self._reap()

    def _reap(self) -> int:
        child, self.child = self.child, None
        return child.reap() if child else 0

    def begin_restoring(self) -> None:
        if self._offers_interpreter:
            self._send(Reply(0, 0))

    def finish_restoring(self) -> None:
        with contextlib.suppress(EOFError, ConnectionError):
            if self._offers_interpreter and self.channel.poll(_RESTORING_TIMEOUT):
                self.keeps_interpreter = isinstance(self.channel.receive(), InterpreterKept)

    def stop(self) -> None:
        self._offers_interpreter = False
        self._kill()
        self.mute()
        if not self.descendants.are_possible:
            self.descendants.end()
        if self._window is not None:
            with contextlib.suppress(BufferError):  # a traceback holds a block, and frees it later
                self._window.close()
        self.channel.close()
        self.rank_end.close()


def close_hosts(hosts: Sequence[ProcessHost]) -> None:
    """Stops the ranks and their descendants, at the end of the run."""
    for host in hosts:
        host.send_kill()  # all first, so that the processes die in parallel
        host.begin_restoring()
    for host in hosts:
        host.finish_restoring()
        host.stop()
        host.descendants.end()


def error_of_exit_code(code: int, frames: tuple[Frame, ...]) -> ErrorInfo | None:
    """Returns the error of a process that ended without an exit message, given its exit code."""
    if code >= 0:
        return ErrorInfo("Exit", f"exit status {code}", frames) if code else None
    return ErrorInfo.of_signal(-code, frames)


def dumped_signal(folder: str, index: int) -> int:
    """Reads a dead rank's signal from its stack dump, since only its parent can wait for it."""
    with contextlib.suppress(OSError):
        dump = rank_file(folder, index, "stack").read_text(errors="replace")
        for text, number in _FATAL_ERRORS.items():
            if f"Fatal Python error: {text}" in dump:
                return number
    return signal.SIGKILL

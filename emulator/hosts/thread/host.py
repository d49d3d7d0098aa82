"""Ranks as threads of the calling process."""

from __future__ import annotations

import ctypes
import itertools
import os
import sys
import threading
from queue import Empty, SimpleQueue
from time import monotonic, process_time, thread_time
from typing import NoReturn, Protocol

from emulator.comm.host import RankEnded
from emulator.comm.protocol import ChildStarted, Exit, Message, Note, Reply, Request
from emulator.hosts.activity import Activity, is_at_work
from emulator.hosts.thread.one_core import reconsider, spread_out
from emulator.hosts.thread.unwinding import skip_the_programs_lines
from emulator.model.source import Error, Frame, user_frames, walk
from emulator.runtime.children.descendants import Descendants
from emulator.runtime.debugger_prompt import Prompt, answer
from emulator.runtime.output import Echo, Output

# Real seconds for a thread to unwind, before it is interrupted again and at last left behind.
_GRACE = (0.1, 0.2, 0.7)
_TIME_TO_IMPORT = 20
_TURNS_BETWEEN_LOOKS = 500

_turns = itertools.cycle(range(_TURNS_BETWEEN_LOOKS))


class _Killed(RankEnded):
    """Python makes the instance on the thread that it ends, even if another has raised it there."""

    def __init__(self) -> None:
        skip_the_programs_lines()


class Stage(Protocol):
    """The process that the ranks share."""

    def run(self, index: int) -> Exit: ...

    def bring_on(self, index: int) -> None:
        """Give the process's globals to this rank."""

    def end_processes(self, index: int) -> None: ...

    def unblock(self, thread: threading.Thread) -> None: ...

    def helper_threads(self, index: int) -> list[threading.Thread]: ...


class ThreadHost:
    """Both the engine's Host and the rank's Line."""

    stage: Stage

    def __init__(self, index: int, echo: Echo | None) -> None:
        self.output = Output(echo)
        self.left_behind: list[str] = []
        self.descendants = Descendants()
        self.has_finished = False
        self._index = index
        self._thread: threading.Thread | None = None
        self._said: list[Message] = []
        self._asked: SimpleQueue[Request | Prompt] = SimpleQueue()
        self._replies: SimpleQueue[Reply | None] = SimpleQueue()
        self._activity = Activity(os.getpid(), lambda: process_time() - thread_time())
        self._has_the_turn = self._has_exited = self._stopped = False
        self._is_late = False

    def tell(self, note: Note) -> None:
        self.descendants.add(note) if type(note) is ChildStarted else self._said.append(note)

    def ask(self, request: Request) -> Reply:
        if not self._stopped:
            self._asked.put(request)
            if reply := self._replies.get():
                return reply
        raise _Killed

    def die(self, last: Exit) -> NoReturn:
        self.ask(last)
        raise RankEnded

    def _main(self) -> None:
        try:
            last = self.stage.run(self._index)
        except RankEnded:
            return
        except BaseException as error:
            last = Exit(Error(type(error).__name__, str(error)))
        self._has_exited, self.has_finished = True, last.error is None
        self._asked.put(last)

    def resume(self, reply: Reply) -> None:
        self.stage.bring_on(self._index)
        self._has_the_turn = True
        if next(_turns) == 0:
            reconsider(_TURNS_BETWEEN_LOOKS)
        if self._thread is None:
            self._thread = threading.Thread(
                target=self._main, name=f"rank {self._index}", daemon=True
            )
            self._thread.start()
        else:
            self._replies.put(reply)

    def receive(self, seconds: float) -> list[Message]:
        try:
            while isinstance(request := self._asked.get(True, seconds), Prompt):
                self._replies.put(answer(request))
        except Empty:
            if self._is_late:  # so it is computing or blocked, and not just collecting garbage
                spread_out()
            self._is_late = True
            return self._notes()
        self._has_the_turn = self._is_late = False
        said = self._notes()
        said.append(request)
        return said

    def _notes(self) -> list[Message]:
        """The rank's other threads may add more meanwhile."""
        notes = self._said[:]
        del self._said[: len(notes)]
        return notes

    def is_idle(self) -> bool:
        return self._activity.is_idle()

    def may_be_spinning(self) -> bool:
        """Threads share all their memory."""
        ident = self._thread and self._thread.ident
        return not is_at_work(walk(sys._current_frames().get(ident or 0)))

    def stack(self) -> tuple[Frame, ...]:
        ident = self._thread and self._thread.ident
        return user_frames(walk(sys._current_frames().get(ident or 0)))

    def log(self, text: str) -> None:
        self.output.add("stderr", f"{text}\n".encode())

    def mute(self, last_words: str = "") -> None:
        self.output.mute(last_words)

    def stop(self) -> None:
        if self._stopped or self._thread is None:
            return
        self._stopped = True
        self.mute()
        if not self._has_exited:
            self.stage.bring_on(self._index)
            self._replies.put(None)
        if not self.descendants.are_released:
            self.descendants.end()
            self.stage.end_processes(self._index)
        self._end(self._thread, at_once=self._has_the_turn and not self._has_exited)
        for helper in self.stage.helper_threads(self._index):
            self._end(helper, at_once=True)

    def _end(self, thread: threading.Thread, at_once: bool) -> None:
        # An import that is cut short leaves the module broken for every later run.
        until = monotonic() + _TIME_TO_IMPORT
        while at_once and _is_importing(thread) and monotonic() < until:
            thread.join(0.05)
        for attempt, grace in enumerate(_GRACE):
            if not thread.is_alive():
                return
            if at_once or attempt:
                _interrupt(thread)
                self.stage.unblock(thread)
            thread.join(grace)
        if thread.is_alive():
            self.left_behind.append(thread.name)


def _is_importing(thread: threading.Thread) -> bool:
    frames = walk(sys._current_frames().get(thread.ident or 0))
    return any(frame.function == "_find_and_load" for frame in frames)


def _interrupt(thread: threading.Thread) -> None:
    ident = ctypes.c_ulong(thread.ident or 0)
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ident, ctypes.py_object(_Killed))

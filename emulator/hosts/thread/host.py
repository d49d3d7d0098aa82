"""Ranks as threads of the calling process."""

from __future__ import annotations

import ctypes
import importlib
import os
import sys
import threading
from collections.abc import Callable, Iterable
from queue import Empty
from time import monotonic, process_time, thread_time
from typing import NoReturn, Protocol

from emulator.comm.host import RankEnded, SharesEngineProcess
from emulator.comm.protocol import (
    ChildStarted,
    Exit,
    FromThread,
    Message,
    Note,
    Reply,
    Request,
    ThreadStarted,
    Unblocked,
)
from emulator.hosts.activity import Activity, is_at_work
from emulator.hosts.thread.unwinding import skip_user_code
from emulator.kernel.real_waits import RealQueue
from emulator.model.source import ErrorInfo, Frame, user_frames, walk
from emulator.runtime.children.descendants import Descendants
from emulator.runtime.debugging.debugger_prompt import Prompt, answer
from emulator.runtime.output import Echo, Output

# Real seconds for a thread to unwind, before it is interrupted again and at last left behind.
_GRACE_PERIODS = (0.1, 0.2, 0.7)
_TIME_TO_IMPORT = 20
_FRAMES_FOR_THE_ENGINE = 100


class _Killed(RankEnded):
    """Python makes the instance on the thread that it ends, even if another has raised it there."""

    def __init__(self) -> None:
        skip_user_code()


class RanksProcess(Protocol):
    """The process that the ranks share."""

    def run(self, index: int) -> Exit: ...

    def switch_to(self, index: int) -> None:
        """Gives the process's globals to this rank."""

    def call_outside_rank(self, function: Callable[[], None]) -> None:
        """Calls the function as if the calling thread belonged to no rank."""

    def end_processes(self, index: int) -> None: ...

    def helper_threads(self, index: int) -> list[threading.Thread]: ...


class ThreadHost(SharesEngineProcess):
    """Both ends of a rank's connection: the engine's Host, and the rank's EngineConnection."""

    process: RanksProcess

    def __init__(self, index: int, echo: Echo | None) -> None:
        # The engine imports this once a turn is long. A fork that the program made at that moment
        # would find the module locked for ever.
        importlib.import_module("psutil")
        self.output = Output(echo)
        self.left_behind: list[str] = []  # the names of threads that could not be ended
        self.descendants = Descendants()
        self.has_finished = False
        self._index, self._pid = index, os.getpid()
        self._thread: threading.Thread | None = None
        self._notes: list[Message] = []
        self._requests: RealQueue[Request | Prompt] = RealQueue()
        self._replies: RealQueue[Reply | None] = RealQueue()  # None ends the rank
        self._mailboxes = {0: self._replies}  # for each of the rank's threads
        self._threads_have_ended = False
        self._activity = Activity(self._pid, lambda: process_time() - thread_time())
        self._has_turn = self._has_exited = self._is_stopped = False

    # On the rank's thread.

    def tell(self, note: Note) -> None:
        if type(note) is ChildStarted:
            self.descendants.add(note)
        else:
            self._notes.append(note)

    def ask(self, request: Request) -> Reply:
        if not self._is_stopped:
            self._submit(request)
            if reply := self._replies.get():
                return reply
        raise self._ending()

    def send(self, request: FromThread) -> None:
        if not self._threads_have_ended:
            self._submit(request)

    def await_turn(self, thread: int) -> Reply:
        mailbox = self._mailbox(thread)
        if not self._threads_have_ended and (reply := mailbox.get()):
            return reply
        raise self._ending()

    def _mailbox(self, thread: int) -> RealQueue[Reply | None]:
        return self._mailboxes.get(thread) or self._mailboxes.setdefault(thread, RealQueue())

    def _end_parked_threads(self) -> None:
        self._threads_have_ended = True
        for thread, mailbox in list(self._mailboxes.items()):
            if thread:
                mailbox.put(None)

    def _ending(self) -> RankEnded:
        return _Killed()

    def _submit(self, request: Request | Prompt) -> None:
        """If it can, this thread then serves the request itself, and wakes the next rank."""
        # A fork of the rank has a copy of the engine, which must not run.
        if (hand_over := self.hand_over) is None or os.getpid() != self._pid:
            self._requests.put(request)
            return
        with hand_over.lock:
            self._requests.put(request)
            if not hand_over.is_open:
                return
            if type(request) in (Prompt, Unblocked, FromThread) or not _can_run_the_engine():
                hand_over.close()
            else:
                self.process.call_outside_rank(hand_over.pass_turn)

    def die(self, last: Exit) -> NoReturn:
        self.ask(last)
        raise RankEnded

    def _main(self) -> None:
        # It was started as a daemon, which the threads that the program starts must not inherit.
        vars(threading.current_thread())["_daemonic"] = False
        try:
            last = self.process.run(self._index)
        except RankEnded:
            return
        except BaseException as error:
            last = Exit(ErrorInfo(type(error).__name__, str(error)))
        if os.getpid() != self._pid:  # a fork of the rank, of which this is the only thread
            os._exit(1 if last.error else 0)
        self._has_exited, self.has_finished = True, last.error is None
        self._end_parked_threads()
        self._submit(last)

    # On the thread that runs the engine.

    def resume(self, reply: Reply) -> None:
        self.process.switch_to(self._index)
        if reply.thread:
            self._mailbox(reply.thread).put(reply)
            return
        self._has_turn = True
        if self._thread is None:
            name = f"rank {self._index}"
            self._thread = threading.Thread(target=self._main, name=name, daemon=True)
            exempt(self._thread)
            self._thread.start()
        else:
            self._replies.put(reply)

    def receive(self, seconds: float) -> list[Message]:
        try:
            while isinstance(request := self._requests.get(True, seconds), Prompt):
                self._replies.put(answer(request))
        except Empty:
            return self._take_notes()
        self._has_turn &= type(request) is FromThread
        return [*self._take_notes(), request] if self._notes else [request]

    def _take_notes(self) -> list[Message]:
        """The rank's other threads may add more meanwhile."""
        notes = self._notes[:]
        del self._notes[: len(notes)]
        return notes

    def is_idle(self, thread: ThreadStarted | None) -> bool:
        return self._activity.is_idle() if thread is None else self._activity.is_thread_idle(thread)

    def may_be_spinning(self, thread: ThreadStarted | None) -> bool:
        """Threads share all their memory, so any loop in Python may be waiting for another."""
        return not is_at_work(_frames_of(thread or self._thread))

    def stack(self, thread: ThreadStarted | None) -> tuple[Frame, ...]:
        return user_frames(_frames_of(thread or self._thread))

    def log(self, text: str) -> None:
        self.output.log(text)

    def mute(self) -> None:
        self.output.mute()

    def stop(self) -> None:
        self.hand_over = None  # it refers to the engine, which refers to this host
        if self._is_stopped or self._thread is None:
            return
        self._is_stopped = True
        self.mute()
        if not self._has_exited:
            self.process.switch_to(self._index)
            self._replies.put(None)
            self._end_parked_threads()
        if not self.descendants.are_released:
            self.descendants.end()
            self.process.end_processes(self._index)
        self._end(self._thread, at_once=self._has_turn and not self._has_exited)
        for helper in self.process.helper_threads(self._index):
            self._end(helper, at_once=not hasattr(helper, "dryrank_task"))

    def _end(self, thread: threading.Thread, at_once: bool) -> None:
        # An import that is cut short leaves the module broken for every later run.
        until = monotonic() + _TIME_TO_IMPORT
        while at_once and _is_importing(thread) and monotonic() < until:
            thread.join(0.05)
        for attempt, grace in enumerate(_GRACE_PERIODS):
            if not thread.is_alive():
                return
            if at_once or attempt:
                _interrupt(thread)
            thread.join(grace)
        if thread.is_alive():
            self.left_behind.append(thread.name)


def exempt(thread: threading.Thread) -> None:
    """Marks a thread that runs the engine or a rank, and so releases no lock in real time."""
    vars(thread).setdefault("dryrank_task", None)


def _can_run_the_engine() -> bool:
    """Whether the program has left this thread in a state that the engine can share."""
    is_watched = sys.gettrace() or sys.getprofile()  # a debugger must not stop inside the engine
    flushes_denormals = sys.float_info.min / 2 == 0  # which would change a reduction's result
    return not (is_watched or flushes_denormals or _is_near_recursion_limit())


def _is_near_recursion_limit() -> bool:
    """A runaway recursion must fail in the program, and not half-way through the engine."""
    try:
        sys._getframe(max(sys.getrecursionlimit() - _FRAMES_FOR_THE_ENGINE, 0))
    except ValueError:
        return False
    return True


def _frames_of(thread: threading.Thread | ThreadStarted | None) -> Iterable[Frame]:
    return walk(sys._current_frames().get((thread and thread.ident) or 0))


def _is_importing(thread: threading.Thread) -> bool:
    return any(frame.function == "_find_and_load" for frame in _frames_of(thread))


def _interrupt(thread: threading.Thread) -> None:
    ident = ctypes.c_ulong(thread.ident or 0)
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ident, ctypes.py_object(_Killed))

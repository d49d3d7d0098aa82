"""Ranks as processes: the rank's side, from the fork to the exit."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import gc
import io
import logging
import mmap
import multiprocessing.process
import multiprocessing.util
import os
import signal
import sys
import threading
import traceback
import types
import weakref
from collections.abc import Callable, Container, Sequence
from functools import partial
from os import _exit, listdir
from stat import S_IFMT
from typing import Any, NoReturn

from emulator.comm.host import EngineConnection, RankEnded
from emulator.comm.protocol import Exit, FromThread, Note, Post, Reply, Request
from emulator.hosts import open_files
from emulator.hosts.process.channel import Channel
from emulator.hosts.process.coverage_data import RankCoverage
from emulator.hosts.process.host import InterpreterKept, rank_file
from emulator.hosts.process.mailboxes import Mailboxes
from emulator.hosts.process.preload.torch_imports import RankImports, file_of_module
from emulator.hosts.process.return_values import pack
from emulator.hosts.process.shared_memory import BlockRequest, create_window
from emulator.hosts.process.stacks import dump_stacks_to
from emulator.model.borrowed_buffers import BorrowedBuffer, LocalBuffer
from emulator.model.source import Origin, origin
from emulator.runtime.children import console
from emulator.runtime.output import STREAMS, unbuffered_text

RankMain = Callable[[EngineConnection], Exit]

_PR_SET_PDEATHSIG = 1
_libc = ctypes.CDLL(None)
_processes: Any = multiprocessing.process
_multiprocessing: Any = multiprocessing.util
_inherited_modules: set[str] = set()
_finalize: Any = weakref.finalize


class PipeConnection:
    """A rank's connection to the engine in another process."""

    def __init__(self, index: int, folder: str, channel: Channel) -> None:
        flags, path = os.O_WRONLY | os.O_CREAT | os.O_APPEND, partial(rank_file, folder, index)
        streams = [os.open(path(name), flags) for name in STREAMS]
        self.stack = os.open(path("stack"), flags)  # faulthandler writes to this
        self._take_over_process(folder, streams)
        # A child that held the socket open would hide the rank's death.
        os.register_at_fork(after_in_child=channel.close)
        self._channel, self._coverage = channel, RankCoverage(folder, index)
        self._has_exited = False
        self._window_file = path("window")
        self._window: mmap.mmap | None = None
        self._borrowed_memory = memoryview(b"")
        self._send_lock, self._unsent = threading.RLock(), list[object]()
        self._mailboxes = Mailboxes(self.receive_reply)
        self._initial_module_count = len(sys.modules)

    def _take_over_process(self, folder: str, streams: Sequence[int]) -> None:
        """Detaches this process from its parent, and sends its output to the run's folder."""
        detach(folder)
        redirect(streams, self.stack)

    def tell(self, note: Note | Request | BlockRequest | RankImports) -> None:
        if isinstance(note, Post) and isinstance(note.payload, LocalBuffer):
            note = self._share_buffer(note, note.payload)
        if not self._has_exited:  # finalizers may still send notes after the exit
            self._send(note)

    def _send(self, message: object) -> None:
        """A finalizer or a signal handler may send in the middle of this. Its message goes next."""
        with self._send_lock:
            self._unsent.append(message)
            if len(self._unsent) > 1:
                return
            try:
                while self._unsent:
                    self._channel.send(self._unsent[0])
                    self._unsent.pop(0)
            except ConnectionError:
                self._end_without_engine()
            except BaseException:
                self._unsent.clear()
                raise

    def _share_buffer(self, post: Post, buffer: LocalBuffer) -> Post:
        """The memory stays in this process, and the engine gets only its size and fingerprint."""
        try:
            self._window = self._window or create_window(self._window_file)
        except OSError:
            return post._replace(payload=(buffer.memory.tobytes(),))
        self._borrowed_memory = buffer.memory
        return post._replace(payload=BorrowedBuffer(buffer.nbytes, buffer.fingerprint))

    def receive_reply(self) -> Reply:
        """Waits for the rank's next turn, serving blocks of a borrowed buffer meanwhile."""
        try:
            while isinstance(message := self._channel.receive(), BlockRequest):
                assert self._window is not None
                message.apply(self._borrowed_memory, self._window)
                self.tell(message)
        except (EOFError, ConnectionError):
            self._end_without_engine()
        reply: Reply | None = message
        if reply is None:  # the rank is about to be killed
            self._coverage.save()
            self._end_without_engine()
        return reply

    def ask(self, request: Request) -> Reply:
        if self._has_exited:
            raise RankEnded
        self.tell(request)
        return self.await_turn(0)

    def await_turn(self, thread: int) -> Reply:
        return self._mailboxes.await_turn(thread)

    def send(self, request: FromThread) -> None:
        if isinstance(request.request, Exit):
            self.die(request.request)
        self.tell(request)

    def die(self, exit_message: Exit) -> NoReturn:
        self.exit(self.finish(exit_message))

    def finish(self, exit_message: Exit) -> Exit:
        """Sends the last notes, and returns the exit message with its value pickled."""
        value, notice = pack(exit_message.value)
        if notice is not None:
            self.tell(notice)
        if any(imported := RankImports.since(self._initial_module_count)):
            self.tell(imported)
        self._coverage.save()
        self._channel.forget_leases()
        self._has_exited, self._window, self._borrowed_memory = True, None, memoryview(b"")
        return exit_message._replace(value=value)

    def offer_interpreter(self, exit_message: Exit, restore: Callable[[], bool]) -> None:
        """Sends the exit message. Returns, for another rank, once the process has been restored."""
        self._send(InterpreterKept())
        self._send(exit_message)
        self.receive_reply()
        if not restore():
            _exit(0)
        self._send(InterpreterKept())
        self._channel.close()

    def exit(self, exit_message: Exit) -> NoReturn:
        # Closing all files frees their locks before the next rank runs, even if exiting is slow.
        close_files(keep=(0, 1, 2, self._channel.fd))
        self._send(exit_message)
        self._end_process(exit_message)

    def _end_process(self, exit_message: Exit) -> NoReturn:
        _exit(0)

    def _end_without_engine(self) -> NoReturn:
        os.killpg(0, signal.SIGKILL)
        _exit(1)


def close_files(keep: Container[int]) -> None:
    """Spares epoll's descriptors and the like, since a library's threads fail without them."""
    for fd in map(int, listdir("/dev/fd")):
        with contextlib.suppress(OSError):
            if fd not in keep and S_IFMT(os.fstat(fd).st_mode):
                os.close(fd)


def run_and_exit(
    index: int,
    folder: str,
    channel: Channel,
    rank_main: RankMain,
    set_up: Callable[[], object] = bool,
) -> NoReturn:
    """Runs one rank, and never returns into the code that forked it.

    `set_up` is called before the rank's first turn, so all ranks run it in parallel.
    """
    try:
        connection = PipeConnection(index, folder, channel)
        set_up()
        connection.receive_reply()
        connection.die(rank_main(connection))
    except BaseException:
        traceback.print_exc()
    finally:
        _exit(1)


def record_inherited_modules() -> None:
    """Call this before forking: afterwards, touching the names would copy a thousand pages."""
    _inherited_modules.update(sys.modules)


def wait_for_exit(pid: int) -> int:
    """Returns a child's exit code, or the negated number of the signal that killed it."""
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def die_with_parent() -> None:
    """Linux acts when the thread that forked ends, so spawned ranks cannot use this."""
    if sys.platform == "linux":
        _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def detach(folder: str) -> None:
    """Drops the terminal, signal handlers, children and exit handlers inherited from the parent."""
    gc.freeze()
    if os.getsid(0) != os.getpid():
        os.setsid()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)
    atexit._clear()
    atexit.register(logging.shutdown)
    for finalizer in _finalize._registry.values():
        finalizer.atexit = False
    _finalize._registered_with_atexit = False
    _processes._children = set()
    _processes.current_process()._config["daemon"] = False
    # multiprocessing's sockets go into the run's folder, or a killed rank would leave them behind.
    _processes.current_process()._config["tempdir"] = folder
    _multiprocessing._finalizer_registry.clear()
    _multiprocessing._run_after_forkers()


def redirect(streams: Sequence[int], stack: int) -> None:
    """Sends stdout and stderr to `streams`, and faulthandler's dumps to `stack`."""
    for fd, (name, opened) in enumerate(zip(STREAMS, streams, strict=True), start=1):
        os.dup2(opened, fd)
        os.close(opened)
        console.record_capture_file(fd)
        stream = unbuffered_text(io.FileIO(fd, "w", closefd=False))
        stream.mode = "w"  # type: ignore[misc]
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)
    dump_stacks_to(stack)


def _unload_user_modules() -> None:
    """Finalizes the program's globals, which completes a gzip file or removes a temporary one."""
    for name in sys.modules.keys() - _inherited_modules | {"__main__"}:
        if (file := file_of_module(name)) and origin(file) is Origin.USER:
            sys.modules[name] = types.ModuleType(name)
    gc.collect()


def exit_handlers(unload: bool) -> None:
    """Does what the interpreter does at exit, except for unloading torch, which takes seconds.

    `unload` finalizes the user's modules too. A return value would still need them.
    """
    if threading.active_count() > 1:
        threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    _multiprocessing._exit_function()
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    if unload:
        _unload_user_modules()
    for file in gc.get_objects():  # inherited objects are frozen, and so not listed
        if issubclass(type(file), io.TextIOWrapper | io.BufferedWriter | io.BufferedRandom):
            with contextlib.suppress(OSError, ValueError):
                file.flush()
    flush_inherited_files()


def flush_inherited_files() -> None:
    """The caller also flushes before it forks, or every rank would write the buffered text."""
    open_files.flush()
    _libc.fflush(None)

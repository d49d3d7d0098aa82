"""Ranks as processes: the rank's side, from the fork to the exit."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import faulthandler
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
from collections.abc import Callable, Sequence
from os import _exit
from pathlib import Path
from typing import Any, NoReturn

from emulator.comm.host import EngineConnection, RankEnded
from emulator.comm.protocol import Exit, Note, Post, Reply, Request
from emulator.hosts import open_files
from emulator.hosts.process.channel import Channel
from emulator.hosts.process.coverage_data import Measurement
from emulator.hosts.process.host import STACK_SIGNAL, Staying, file_of
from emulator.hosts.process.preload.torch_imports import Imported
from emulator.hosts.process.return_values import pack
from emulator.hosts.process.shared_memory import Move, create_window
from emulator.model.borrowed_buffers import BorrowedBuffer, LocalBuffer
from emulator.model.source import Origin, origin
from emulator.runtime.children import console
from emulator.runtime.output import STREAMS, unbuffered_text

# Runs the rank, given its line and what to call in place of the interpreter's exit. That takes
# whether to unload the program's modules, which a return value would still need.
Guest = Callable[[EngineConnection, Callable[[bool], None]], Exit]

_PR_SET_PDEATHSIG = 1
_libc = ctypes.CDLL(None)
_processes: Any = multiprocessing.process
_multiprocessing: Any = multiprocessing.util
_inherited_modules: set[str] = set()
_finalize: Any = weakref.finalize


class PipeLine:
    def __init__(
        self, channel: Channel, measurement: Measurement, window: Path, stack: int
    ) -> None:
        self.stack = stack  # the file that faulthandler writes to
        self._is_over = False
        self._channel, self._measurement, self._window_file = channel, measurement, window
        self._window: mmap.mmap | None = None
        self._lent = memoryview(b"")
        self._sending = threading.Lock()
        self._modules_at_first = len(sys.modules)

    def tell(self, note: Note | Request | Move | Imported) -> None:
        if isinstance(note, Post) and isinstance(note.payload, LocalBuffer):
            note = self._lend(note, note.payload)
        if not self._is_over:  # what the rank has left may yet be finalized
            self._send(note)

    def _send(self, message: object) -> None:
        with self._sending:
            try:
                self._channel.send(message)
            except BrokenPipeError:
                _orphaned()

    def _lend(self, post: Post, loan: LocalBuffer) -> Post:
        """The memory stays here, and the engine gets its size and fingerprint."""
        try:
            self._window = self._window or create_window(self._window_file)
        except OSError:
            return post._replace(payload=(loan.memory.tobytes(),))
        self._lent = loan.memory
        return post._replace(payload=BorrowedBuffer(loan.nbytes, loan.fingerprint))

    def listen(self) -> Reply:
        try:
            while isinstance(heard := self._channel.receive(), Move):
                assert self._window is not None
                heard.carry_out(self._lent, self._window)
                self.tell(heard)
        except EOFError:
            _orphaned()
        reply: Reply | None = heard
        if reply is None:  # it is about to be killed
            self._measurement.save()
            _orphaned()
        return reply

    def ask(self, request: Request) -> Reply:
        if self._is_over:
            raise RankEnded
        self.tell(request)
        return self.listen()

    def die(self, last: Exit) -> NoReturn:
        self.exit(self.pack_up(last))

    def pack_up(self, last: Exit) -> Exit:
        value, notice = pack(last.value)
        if notice is not None:
            self.tell(notice)
        if any(imported := Imported.since(self._modules_at_first)):
            self.tell(imported)
        self._measurement.save()
        self._is_over, self._window, self._lent = True, None, memoryview(b"")
        return last._replace(value=value)

    def stay(self, last: Exit) -> None:
        self._send(Staying())
        self._send(last)
        self._channel.close()

    def exit(self, last: Exit) -> NoReturn:
        # File locks must be free before the next rank runs, however long the exit takes.
        low, high = sorted(self._channel.fds)
        for start, end in ((3, low), (low + 1, high), (high + 1, os.sysconf("SC_OPEN_MAX"))):
            os.closerange(start, end)
        self._send(last)
        _exit(0)


def _orphaned() -> NoReturn:
    os.killpg(0, signal.SIGKILL)
    _exit(1)


def live(
    index: int, folder: str, channel: Channel, guest: Guest, ahead: Callable[[], object] = bool
) -> NoReturn:
    """Be one rank. This never returns into the code that forked it.

    `ahead` is called before the rank's first turn, side by side with the other ranks.
    """
    try:
        line = connect(index, folder, channel)
        ahead()
        line.listen()
        line.die(guest(line, exit_handlers))
    except BaseException:
        traceback.print_exc()
    finally:
        _exit(1)


def connect(index: int, folder: str, channel: Channel) -> PipeLine:
    detach(folder)
    flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
    *streams, stack = (os.open(file_of(folder, index, n), flags) for n in (*STREAMS, "stack"))
    redirect(streams, stack)
    os.register_at_fork(after_in_child=channel.close)  # or its death would go unseen
    return PipeLine(channel, Measurement(folder, index), file_of(folder, index, "window"), stack)


def note_the_inherited_modules() -> None:
    """Before the fork: after it, to touch their names would copy a thousand pages."""
    _inherited_modules.update(sys.modules)


def die_with_parent() -> None:
    if sys.platform == "linux":
        _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def detach(folder: str) -> None:
    """Leave the parent's terminal, signal handlers, children and clean-up behind."""
    gc.freeze()
    if os.getsid(0) != os.getpid():
        os.setsid()
    die_with_parent()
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
    # For multiprocessing's sockets, which a rank that is killed would leave behind.
    _processes.current_process()._config["tempdir"] = folder
    _multiprocessing._finalizer_registry.clear()
    _multiprocessing._run_after_forkers()


def redirect(streams: Sequence[int], stack: int) -> None:
    for fd, (name, opened) in enumerate(zip(STREAMS, streams, strict=True), start=1):
        os.dup2(opened, fd)
        os.close(opened)
        console.note_captured(fd)
        stream = unbuffered_text(io.FileIO(fd, "w", closefd=False))
        stream.mode = "w"  # type: ignore[misc]
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)
    faulthandler.enable(stack, all_threads=False)
    faulthandler.register(STACK_SIGNAL, stack, all_threads=False)


def _finalize_the_programs_globals() -> None:
    """A gzip file or a temporary one that was left open is only completed or removed by this."""
    for name in sys.modules.keys() - _inherited_modules | {"__main__"}:
        file = getattr(sys.modules[name], "__dict__", {}).get("__file__")
        if file and origin(file) is Origin.USER:
            sys.modules[name] = types.ModuleType(name)
    gc.collect()


def exit_handlers(unload: bool) -> None:
    """What the interpreter does at exit, short of the seconds that unloading torch takes."""
    if threading.active_count() > 1:
        threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    _multiprocessing._exit_function()
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    if unload:
        _finalize_the_programs_globals()
    for found in gc.get_objects():  # only the rank's own: the rest are frozen
        if issubclass(type(found), io.TextIOWrapper | io.BufferedWriter | io.BufferedRandom):
            with contextlib.suppress(OSError, ValueError):
                found.flush()
    flush_inherited_files()


def flush_inherited_files() -> None:
    """The caller does so before it forks, or each rank would write its text again."""
    open_files.flush()
    _libc.fflush(None)

"""An interpreter that is one rank after another, where ranks cannot be forked.

After each it is put back as it was. If something is left that cannot be undone, such as a thread or
a native library, it exits as any other rank does.
"""

from __future__ import annotations

import contextlib
import contextvars
import faulthandler
import functools
import gc
import os
import signal
import socket
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Sequence
from os import _exit
from typing import Any, NamedTuple

from emulator.hosts import child
from emulator.hosts.channel import Channel
from emulator.hosts.checkpoint import Checkpoint
from emulator.hosts.processes import STACK_SIGNAL
from emulator.hosts.torch_imports import file_of_module, import_here, is_native
from emulator.trace.source import Origin, origin

_RELOADED = (Origin.USER, Origin.LIBRARY)


class Setting(NamedTuple):
    """State that is not a Python object. A change to one that has no `write` cannot be undone."""

    read: Callable[[], Any]
    write: Callable[[Any], object] | None = None


def _umask() -> int:
    os.umask(mask := os.umask(0))
    return mask


def _others_in_the_process_group() -> list[int]:
    import psutil  # late, since a fork server has no use for it

    def is_one(pid: int) -> bool:
        with contextlib.suppress(OSError):
            return os.getpgid(pid) == os.getpid() != pid
        return False

    return list(filter(is_one, psutil.pids()))


def _handler(number: int) -> Setting:
    return Setting(*(functools.partial(it, number) for it in (signal.getsignal, signal.signal)))


_SETTINGS = (
    *map(_handler, signal.valid_signals()),
    Setting(lambda: signal.getitimer(signal.ITIMER_REAL), lambda _: signal.alarm(0)),
    Setting(lambda: signal.pthread_sigmask(signal.SIG_BLOCK, ())),
    Setting(_umask, os.umask),
    Setting(sys.getrecursionlimit, sys.setrecursionlimit),
    Setting(sys.gettrace, sys.settrace),
    Setting(sys.getprofile, sys.setprofile),
    Setting(gc.isenabled, lambda is_on: gc.enable() if is_on else gc.disable()),
    Setting(gc.get_threshold, lambda thresholds: gc.set_threshold(*thresholds)),
    Setting(socket.getdefaulttimeout, socket.setdefaulttimeout),
    Setting(lambda: sorted(os.listdir("/dev/fd"))),
    Setting(_others_in_the_process_group),
)


class Interpreter:
    def __init__(self, control: int, settings: Sequence[Setting]) -> None:
        os.set_inheritable(control, False)
        self._settings = *settings, *_SETTINGS
        self._checkpoint = Checkpoint()
        self._worth_keeping: list[str] = []
        self._streams = os.dup(1), os.dup(2)

    def note_the_imports(self) -> None:
        """Those made so far are kept."""
        import_here(["psutil"])
        if self._checkpoint.modules != sys.modules.keys():
            self._checkpoint.advance()

    def be_a_rank(self, index: int, folder: str, channel: Channel, guest: child.Guest) -> None:
        """Returns only if it is fit to be another."""
        try:
            values = [setting.read() for setting in self._settings]
            line = child.connect(index, folder, channel)
            line.listen()
            last = line.pack_up(contextvars.copy_context().run(guest, line, child.exit_handlers))
            if not (self._can_be_undone() and self._undo(line, values)):
                line.exit(last)
            line.stay(last)
            import_here(self._worth_keeping)
        except BaseException:
            traceback.print_exc()
            _exit(1)

    def _can_be_undone(self) -> bool:
        names = sys.modules.keys() - self._checkpoint.modules
        origins = {name: origin(file) for name in names if (file := file_of_module(name))}
        self._worth_keeping = [name for name in origins if origins[name] not in _RELOADED]
        has_native_code = any(is_native(it) for it in names if origins.get(it) is not Origin.STDLIB)
        is_alone = threading.main_thread().is_alive() and threading.active_count() == 1
        return is_alone and not has_native_code

    def _undo(self, line: child.PipeLine, values: Sequence[object]) -> bool:
        faulthandler.unregister(STACK_SIGNAL)
        faulthandler.disable()
        os.close(line.stack)
        for fd, own in enumerate(self._streams, start=1):
            os.dup2(own, fd)
        try:
            self._checkpoint.restore()
            with warnings.catch_warnings():
                pass  # which tells Python that the filters have changed
            gc.collect()
            for setting, value in zip(self._settings, values, strict=True):
                if setting.read() != value:
                    if setting.write is None:
                        return False
                    setting.write(value)
        except Exception:  # the program may have left any function replaced
            return False
        return True

"""An interpreter that is one rank after another, where ranks cannot be forked.

After each it is put back as it was. If something is left that cannot be undone, such as a thread or
a native library, it exits as any other rank does.
"""

from __future__ import annotations

import contextlib
import contextvars
import csv
import faulthandler
import functools
import gc
import locale
import os
import re
import resource
import signal
import socket
import sys
import threading
import traceback
import tracemalloc
import warnings
from collections.abc import Callable, Sequence
from os import _exit
from typing import Any, NamedTuple

from emulator.hosts.process import child
from emulator.hosts.process.channel import Channel
from emulator.hosts.process.host import STACK_SIGNAL
from emulator.hosts.process.preload.torch_imports import file_of_module, import_here, is_native
from emulator.hosts.process.servers.checkpoint import Checkpoint
from emulator.model.source import Origin, origin

_RELOADED = (Origin.USER, Origin.LIBRARY)
_ROUNDS = 3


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


def setting_of(read: Callable[..., Any], write: Callable[..., object], *subject: object) -> Setting:
    return Setting(functools.partial(read, *subject), functools.partial(write, *subject))


def paired_settings(module: object, is_wanted: Callable[[str], object] = bool) -> list[Setting]:
    """Each getter of no arguments that has a setter, as `_get_x_enabled` has `_set_use_x`."""
    getters, setters = {}, {}
    for name in filter(is_wanted, dir(module)):
        if callable(function := getattr(module, name)) and not isinstance(function, type):
            words = set(re.sub("^([gs]et)(?=[a-z])", r"\1_", name).split("_"))
            subject = frozenset(words - {"", "get", "is", "set", "use", "enabled"})
            if "set" in words:
                setters[subject] = function
            elif words & {"get", "is", "enabled"}:
                getters[subject] = function
    pairs = (Setting(read, setters[it]) for it, read in getters.items() if it in setters)
    return [setting for setting in pairs if _value_of(setting) is not TypeError]


def _value_of(setting: Setting) -> object:
    """Or the type of its error: torch refuses to read a flag that another contradicts."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # some getters are deprecated
            return setting.read()
    except Exception as error:
        return type(error)


def put_back(settings: Sequence[Setting], values: Sequence[object]) -> bool:
    """Whether that has worked. To write one may change another, so all are read again."""
    for _ in range(_ROUNDS):
        is_in_order = True
        for setting, value in zip(settings, values, strict=True):
            if _value_of(setting) != value:
                if setting.write is None:
                    return False
                is_in_order = False
                with contextlib.suppress(Exception), warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    setting.write(value)
        if is_in_order:
            return True
    return False


_LIMITS = {value for name, value in vars(resource).items() if name.startswith("RLIMIT_")}
_SETTINGS = (
    *(setting_of(signal.getsignal, signal.signal, it) for it in signal.valid_signals()),
    *(setting_of(resource.getrlimit, resource.setrlimit, it) for it in _LIMITS),
    *paired_settings(sys),
    *paired_settings(socket),
    *(
        [setting_of(os.sched_getaffinity, os.sched_setaffinity, 0)]
        if sys.platform == "linux"
        else []
    ),
    setting_of(os.getpriority, os.setpriority, os.PRIO_PROCESS, 0),
    setting_of(locale.setlocale, locale.setlocale, locale.LC_ALL),
    Setting(csv.field_size_limit, csv.field_size_limit),
    Setting(threading.stack_size, threading.stack_size),
    Setting(tracemalloc.is_tracing),
    Setting(lambda: signal.getitimer(signal.ITIMER_REAL), lambda _: signal.alarm(0)),
    Setting(lambda: signal.pthread_sigmask(signal.SIG_BLOCK, ())),
    Setting(_umask, os.umask),
    Setting(gc.get_debug, gc.set_debug),
    Setting(gc.isenabled, lambda is_on: gc.enable() if is_on else gc.disable()),
    Setting(gc.get_threshold, lambda thresholds: gc.set_threshold(*thresholds)),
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
            values = list(map(_value_of, self._settings))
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
            return put_back(self._settings, values)
        except Exception:  # the program may have left any function replaced
            return False

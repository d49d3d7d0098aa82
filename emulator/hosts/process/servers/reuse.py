"""An interpreter that runs one rank after another, where ranks cannot be forked.

It is restored after each rank. If a rank leaves something that cannot be undone, such as a thread
or a native library, the interpreter exits as any other rank's process does.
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
from emulator.hosts.process.preload.torch_imports import file_of_module, import_all, is_native
from emulator.hosts.process.servers.checkpoint import Checkpoint
from emulator.model.source import Origin, origin
from emulator.runtime.children.descendants import others_in_process_group

_RELOADED = (Origin.USER, Origin.LIBRARY)
_RESTORE_ROUNDS = 3


class Setting(NamedTuple):
    """State outside Python's objects. A change to one without `write` cannot be undone."""

    read: Callable[[], Any]
    write: Callable[[Any], object] | None = None


def _umask() -> int:
    os.umask(mask := os.umask(0))
    return mask


def setting_of(read: Callable[..., Any], write: Callable[..., object], *subject: object) -> Setting:
    return Setting(functools.partial(read, *subject), functools.partial(write, *subject))


def paired_settings(module: object, is_wanted: Callable[[str], object] = bool) -> list[Setting]:
    """Finds the getters without arguments that have setters, such as `_get_x` and `_set_use_x`."""
    getters, setters = {}, {}
    for name in filter(is_wanted, dir(module)):
        if callable(function := getattr(module, name)) and not isinstance(function, type):
            words = set(re.sub("^([gs]et)(?=[a-z])", r"\1_", name).split("_"))
            subject = frozenset(words - {"", "get", "is", "set", "use", "enabled"})
            if "set" in words:
                setters[subject] = function
            elif words & {"get", "is", "enabled"}:
                getters[subject] = function
    pairs = (Setting(read, setters[key]) for key, read in getters.items() if key in setters)
    return [setting for setting in pairs if _value_of(setting) is not TypeError]


def _value_of(setting: Setting) -> object:
    """Returns the value, or the type of the error: torch will not read flags that contradict."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # some getters are deprecated
            return setting.read()
    except Exception as error:
        return type(error)


def restore_settings(settings: Sequence[Setting], values: Sequence[object]) -> bool:
    """Returns whether it succeeded. Writing one setting may change another, so it takes rounds."""
    for _ in range(_RESTORE_ROUNDS):
        is_restored = True
        for setting, value in zip(settings, values, strict=True):
            if _value_of(setting) != value:
                if setting.write is None:
                    return False
                is_restored = False
                with contextlib.suppress(Exception), warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    setting.write(value)
        if is_restored:
            return True
    return False


_LIMITS = {value for name, value in vars(resource).items() if name.startswith("RLIMIT_")}
_SETTINGS = (
    *(setting_of(signal.getsignal, signal.signal, number) for number in signal.valid_signals()),
    *(setting_of(resource.getrlimit, resource.setrlimit, limit) for limit in _LIMITS),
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
    Setting(lambda: others_in_process_group(os.getpid())),
)


class ReusedInterpreter:
    def __init__(self, control: int, settings: Sequence[Setting]) -> None:
        os.set_inheritable(control, False)
        self._settings = *settings, *_SETTINGS
        self._checkpoint = Checkpoint()
        self._imports_to_keep: list[str] = []
        self._streams = os.dup(1), os.dup(2)

    def keep_imports(self) -> None:
        """Adds the modules imported so far to the state that is restored after each rank."""
        import_all(["psutil"])
        if self._checkpoint.modules != sys.modules.keys():
            self._checkpoint.advance()

    def run_rank(
        self, index: int, folder: str, channel: Channel, rank_main: child.RankMain
    ) -> None:
        """Returns only if the interpreter could be restored for another rank."""
        try:
            values = list(map(_value_of, self._settings))
            connection = child.connect(index, folder, channel)
            connection.receive_reply()
            exit_message = connection.finish(
                contextvars.copy_context().run(rank_main, connection, child.exit_handlers)
            )
            if not (self._can_be_undone() and self._undo(connection, values)):
                connection.exit(exit_message)
            connection.disconnect(exit_message)
            import_all(self._imports_to_keep)
        except BaseException:
            traceback.print_exc()
            _exit(1)

    def _can_be_undone(self) -> bool:
        names = sys.modules.keys() - self._checkpoint.modules
        origins = {name: origin(file) for name in names if (file := file_of_module(name))}
        self._imports_to_keep = [name for name in origins if origins[name] not in _RELOADED]
        has_native_code = any(
            is_native(name) for name in names if origins.get(name) is not Origin.STDLIB
        )
        is_alone = threading.main_thread().is_alive() and threading.active_count() == 1
        return is_alone and not has_native_code

    def _undo(self, connection: child.PipeConnection, values: Sequence[object]) -> bool:
        faulthandler.unregister(STACK_SIGNAL)
        faulthandler.disable()
        os.close(connection.stack)
        for fd, saved_fd in enumerate(self._streams, start=1):
            os.dup2(saved_fd, fd)
        try:
            self._checkpoint.restore()
            with warnings.catch_warnings():
                pass  # leaving the block tells Python that the filters have changed
            gc.collect()
            return restore_settings(self._settings, values)
        except Exception:  # the program may have left any function replaced
            return False

"""An interpreter that runs one rank after another, where ranks cannot be forked.

It is restored after each rank. If a rank leaves something that cannot be undone, such as a thread
or a native library, the interpreter exits as any other rank's process does.
"""

from __future__ import annotations

import contextvars
import faulthandler
import functools
import gc
import os
import sys
import threading
import traceback
import warnings
from collections.abc import Sequence
from os import _exit

from emulator.hosts.process import child
from emulator.hosts.process.channel import Channel
from emulator.hosts.process.preload.torch_imports import file_of_module, import_all, is_native
from emulator.hosts.process.servers.checkpoint import Checkpoint
from emulator.hosts.process.servers.settings import (
    SEEN_BY_OTHERS,
    SETTINGS,
    restore_settings,
    value_of,
)
from emulator.hosts.process.stacks import STACK_SIGNAL
from emulator.model.source import Origin, origin

_RELOADED = (Origin.USER, Origin.LIBRARY)


class ReusedInterpreter:
    def __init__(self, control: int) -> None:
        os.set_inheritable(control, False)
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
            values = list(map(value_of, SETTINGS))
            connection = child.PipeConnection(index, folder, channel)
            in_use = list(map(value_of, SEEN_BY_OTHERS))
            connection.receive_reply()
            exit_message = connection.finish(contextvars.copy_context().run(rank_main, connection))
            undo = functools.cache(lambda: self._undo(connection, values))
            # Unless the rank has left something that its peers could notice, undoing waits for the
            # end of the run, when all the interpreters do it side by side.
            is_tidy = list(map(value_of, SEEN_BY_OTHERS)) == in_use
            if not (self._can_be_undone() and (is_tidy or undo())):
                connection.exit(exit_message)
            connection.offer_interpreter(exit_message, undo)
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
            return restore_settings(SETTINGS, values)
        except Exception:  # the program may have left any function replaced
            return False

"""Learning how a program has ended, in a process whose main code dryrank did not call."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from typing import Any, NoReturn

from emulator.runtime.patches import Patches

_EXIT_CODE = vars(SystemExit)["code"]


class Ending:
    def __init__(self, patches: Patches, on_end: Callable[[BaseException | None], None]) -> None:
        """Calls `on_end` with what ended the program, before its threads and exit handlers."""
        self._on_end = on_end
        self._error: BaseException | None = None
        self._is_over = False
        patches.wrap(threading, "_shutdown", self._shut_down)
        # Python has no hook for an uncaught SystemExit, but it does read the exception's code.
        patches.set_on_built_in(SystemExit, "code", property(self._read_code, _EXIT_CODE.__set__))
        patches.set(sys, "exit", _exit)

    def _read_code(self, exit: SystemExit) -> object:
        if sys._getframe().f_back is None:  # the reader is the interpreter itself
            self._error = exit
        return _EXIT_CODE.__get__(exit)

    def watch_processes(self, patches: Patches, module: Any) -> None:
        """multiprocessing catches whatever ends the program of one of its processes."""
        patches.wrap(module.BaseProcess, "_bootstrap", self._bootstrap)

    def _bootstrap(self, bootstrap: Callable[..., int], process: Any, *args: Any, **kw: Any) -> int:
        run, self._is_over = process.run, False

        def watched_run() -> None:
            try:
                run()
            except BaseException as error:
                # torch's launchers catch the exception, pass it on as text, and exit.
                has_failed = isinstance(error, SystemExit) and error.code
                self._error = (has_failed and error.__context__) or error
                raise

        process.run = watched_run
        return bootstrap(process, *args, **kw)

    def _shut_down(self, shut_down: Callable[[], None]) -> None:
        if not self._is_over:
            self._is_over = True
            self._on_end(self._error or getattr(sys, "last_value", None))
        shut_down()


def _exit(*status: object) -> NoReturn:
    """Before Python 3.12, the built-in one may end the program without making an exception."""
    raise SystemExit(*status)

"""Importing a script's libraries before its ranks are forked, as far as they can be shared."""

from __future__ import annotations

import atexit
import os
import pickle
import signal
import tempfile
from collections.abc import Collection, Sequence
from os import _exit
from typing import NoReturn

from emulator.hosts.process.child import drop_exit_handlers, wait_for_exit
from emulator.hosts.process.preload import bytecode
from emulator.hosts.process.preload.modules import import_quietly
from emulator.hosts.process.preload.shareable import ImportTrial, Shareable

_NOT_ALL = 1  # a trial's exit code


def import_for_ranks(libraries: Sequence[str], variables: Collection[str], limit: float) -> None:
    """Tries the libraries in a fork, since an import cannot be undone.

    If ranks can share them all, this returns in that fork, and the calling process waits for it.
    An import that takes `limit` seconds is left to the ranks, where the wall-clock limit applies.
    """
    with tempfile.TemporaryFile() as report:

        def give_up(found: Shareable) -> NoReturn:
            if not report.tell():  # an exit handler may give up again
                pickle.dump(found, report)
                report.flush()
                atexit._run_exitfuncs()  # they remove temporary folders and the like
            _exit(_NOT_ALL)

        if (trial := os.fork()) == 0:
            drop_exit_handlers()
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.setitimer(signal.ITIMER_REAL, limit)
            ImportTrial(variables, give_up).run(libraries)
            signal.setitimer(signal.ITIMER_REAL, 0)
            return
        code = wait_for_exit(trial)
        report.seek(0)
        data = report.read()
    if code == 0:
        _exit(0)
    found: Shareable = pickle.loads(data) if data else Shareable([], [], {})
    for module in (*found.libraries, *found.torch_modules):
        import_quietly(module)
    bytecode.keep(found.sources)

"""Importing a script's libraries before its ranks are forked, as far as they can be shared."""

from __future__ import annotations

import os
import pickle
import signal
import sys
import tempfile
from collections.abc import Callable, Sequence
from os import _exit
from typing import NoReturn

from emulator.cuda.seam import gpus_outside_ranks
from emulator.hosts.no_engine import NoEngine
from emulator.hosts.process.child import wait_for_exit
from emulator.hosts.process.preload import bytecode
from emulator.hosts.process.preload.modules import import_quietly
from emulator.hosts.process.preload.shareable import ImportTrial, Shareable
from emulator.model.job import Job, Script
from emulator.model.trace.waits import PARENT
from emulator.runtime.rank import Rank

_LONGEST_TRIAL = 120.0  # in seconds


def import_for_ranks(libraries: Sequence[str], job: Job) -> None:
    found = try_in_a_fork(libraries, job)
    for module in (*found.libraries, *found.torch_modules):
        import_quietly(module)
    bytecode.keep(found.sources)


def try_in_a_fork(libraries: Sequence[str], job: Job) -> Shareable:
    """An import cannot be undone. One that does not end is left to the ranks' wall-clock limit."""
    with tempfile.TemporaryFile() as report:

        def finish(found: Shareable) -> NoReturn:
            os.write(report.fileno(), pickle.dumps(found))
            _exit(0)

        if (trial := os.fork()) == 0:
            try:
                _try(libraries, job, finish)
            finally:
                _exit(1)
        has_finished = wait_for_exit(trial) == 0
        report.seek(0)
        data = report.read()
    return pickle.loads(data) if has_finished and data else Shareable([], [], {})


def _try(libraries: Sequence[str], job: Job, finish: Callable[[Shareable], NoReturn]) -> None:
    """What a library imports may depend on the arguments and the GPUs, so it sees the job's."""
    assert isinstance(job.program, Script)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_REAL, min(job.options.wall_limit, _LONGEST_TRIAL))
    sys.argv = job.program.argv
    with gpus_outside_ranks(Rank(job, PARENT, NoEngine(lambda hazard: None))):
        ImportTrial(job.environment(0), finish).run(libraries)

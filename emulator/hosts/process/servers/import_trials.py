"""Importing libraries in forks of a server, since an import cannot be undone."""

from __future__ import annotations

import os
import pickle
import signal
import sys
import tempfile
from collections.abc import Sequence
from os import _exit

from emulator.cuda.seam import gpus_outside_ranks
from emulator.hosts.no_engine import NoEngine
from emulator.hosts.process.child import wait_for_exit
from emulator.hosts.process.preload.shareable import Survey, survey
from emulator.model.job import Job, Script
from emulator.model.trace.waits import PARENT
from emulator.runtime.patches import Patches
from emulator.runtime.rank import Rank

_LONGEST_TRIAL = 120.0  # in seconds
_MOST_TRIALS = 4
_NOT_CLEAN = 1  # a trial's exit code


def import_what_ranks_can_share(libraries: Sequence[str], job: Job, seams: Patches) -> None:
    """Returns in a fork that has made the imports, or in this process if there are none.

    Each trial imports what the one before found shareable. The first that is clean takes over as
    the server, and this process waits for its end. An import that does not end is left to the
    ranks, where the wall-clock limit applies.
    """
    shareable: dict[str, int] | None = None
    for _ in range(_MOST_TRIALS):
        with tempfile.TemporaryFile() as report:
            if (trial := os.fork()) == 0:
                found = _try(
                    libraries if shareable is None else list(shareable), job, seams, shareable
                )
                if found.is_clean:
                    return
                pickle.dump(found.shareable, report)
                report.flush()
                _exit(_NOT_CLEAN)
            code = wait_for_exit(trial)
            report.seek(0)
            data = report.read()
        if code == 0:
            _exit(0)
        if not (data and (shareable := pickle.loads(data))):
            return


def _try(
    imports: Sequence[str], job: Job, seams: Patches, expected: dict[str, int] | None
) -> Survey:
    """A library may choose what to import by the arguments and the GPUs, so it sees the job's."""
    assert isinstance(job.program, Script)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_REAL, min(job.options.wall_limit, _LONGEST_TRIAL))
    with Patches() as patches:
        patches.callback(signal.setitimer, signal.ITIMER_REAL, 0)
        patches.set(sys, "argv", job.program.argv)
        patches.enter_context(gpus_outside_ranks(Rank(job, PARENT, NoEngine(lambda hazard: None))))
        return survey(imports, job.environment(0), seams, expected)

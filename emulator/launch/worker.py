"""The entry points of a rank's process."""

from __future__ import annotations

import multiprocessing
import os
import pickle
import sys
from pathlib import Path
from typing import Any

from emulator.comm.host import EngineConnection
from emulator.comm.protocol import Exit
from emulator.hosts.pickling import module_overlay
from emulator.hosts.process.child import exit_handlers
from emulator.hosts.program import run_rank
from emulator.hosts.seams import open_seams
from emulator.hosts.spawned import child, parent
from emulator.hosts.spawned.host import semaphore_prefix
from emulator.hosts.thread.rank_views import drop_inherited_groups
from emulator.model.job import ENVIRONMENT_DEFAULTS, Job, Script
from emulator.model.trace.waits import PARENT
from emulator.runtime.patches import Patches
from emulator.runtime.rank import Rank
from emulator.runtime.seeding.random_state import seed_global_generators


def set_up_rank(job: Job, index: int) -> None:
    """Gives this process a rank's environment variables and seeds, and no process group."""
    drop_inherited_groups()
    unset = {name: value for name, value in ENVIRONMENT_DEFAULTS.items() if name not in os.environ}
    os.environ.update(unset | job.environment(index))
    seed_global_generators(job, index)


def rank_main(job: Job, index: int, connection: EngineConnection) -> Exit:
    """Runs one rank, in a process that has called `set_up_rank`."""
    rank = Rank(job, PARENT if job.spawning else index, connection)
    module_overlay.report_refusal = rank.refuse
    with Patches() as patches:
        if job.spawning:
            process: Any = multiprocessing.current_process()
            process._config["semprefix"] = semaphore_prefix(job.spawning.folder)
            parent.install(patches)
        return run_rank(rank, lambda: exit_handlers(unload=isinstance(job.program, Script)))


def spawned_rank_main() -> None:
    """Runs a spawned rank in a new interpreter, where its parent could not fork."""
    child.tracker._fd, spec = pickle.loads(Path(sys.argv[1]).read_bytes())
    with open_seams() as patches:
        parent.install(patches)
        child.run_and_exit(spec)

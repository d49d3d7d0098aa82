"""The entry points of a rank's process, and of the server that it is forked from."""

from __future__ import annotations

import functools
import multiprocessing
import os
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from emulator.comm.host import EngineConnection
from emulator.comm.protocol import Exit
from emulator.hosts.pickling import module_overlay
from emulator.hosts.process.child import RankMain
from emulator.hosts.process.servers import torch_settings
from emulator.hosts.process.servers.server import RankServer, StartRankCommand
from emulator.hosts.program import run_rank
from emulator.hosts.seams import open_seams
from emulator.hosts.spawned import child, parent
from emulator.hosts.spawned.host import semaphore_prefix
from emulator.hosts.thread.rank_views import drop_inherited_groups
from emulator.model.job import ENVIRONMENT_DEFAULTS, Job, Script
from emulator.model.trace.waits import PARENT
from emulator.runtime.current_rank import disown_this_thread
from emulator.runtime.patches import Patches
from emulator.runtime.rank import Rank
from emulator.runtime.seeding.random_state import seed_global_generators


def set_up_rank(job: Job, index: int) -> Job:
    """Gives this process a rank's environment variables and seeds, and no process group."""
    drop_inherited_groups()
    unset = {name: value for name, value in ENVIRONMENT_DEFAULTS.items() if name not in os.environ}
    os.environ.update(unset | job.environment(index))
    seed_global_generators(job, index)
    return job


def make_rank_main(load_job: Callable[[], Job], index: int) -> RankMain:
    """Returns the function that runs one rank. `load_job` must also have called `set_up_rank`."""

    def run(connection: EngineConnection, exit_handlers: Callable[[bool], None]) -> Exit:
        job = load_job()
        rank = Rank(job, PARENT if job.spawning else index, connection)

        def clean_up() -> None:
            exit_handlers(isinstance(job.program, Script))

        module_overlay.report_refusal = rank.refuse
        with Patches() as patches:
            if job.spawning:
                process: Any = multiprocessing.current_process()
                process._config["semprefix"] = semaphore_prefix(job.spawning.folder)
                parent.install(patches)
            return run_rank(rank, clean_up)

    return run


def spawned_rank_main() -> None:
    """Runs a spawned rank in a new interpreter, where its parent could not fork."""
    child.tracker._fd, spec = pickle.loads(Path(sys.argv[1]).read_bytes())
    with open_seams() as patches:
        parent.install(patches)
        child.run_and_exit(spec)


def server_main() -> None:
    seams = Patches()

    def set_seams(are_open: bool) -> None:
        """Reopens the seams, since some of them depend on which modules have been imported."""
        nonlocal seams
        seams.close()
        seams = open_seams() if are_open else Patches()

    def main_for(command: StartRankCommand) -> RankMain:
        run = make_rank_main(
            lambda: set_up_rank(pickle.loads(command.job), command.rank), command.rank
        )
        return run if command.fork else functools.partial(_run_in_fresh_seams, run)

    set_seams(True)
    RankServer(int(sys.argv[1]), set_seams, main_for, torch_settings.SETTINGS).serve()


def _run_in_fresh_seams(
    run: RankMain, connection: EngineConnection, exit_handlers: Callable[[bool], None]
) -> Exit:
    """Runs a rank in an interpreter that may be reused, and so must be left clean."""
    with open_seams() as patches:
        patches.callback(torch_settings.unregister_groups)
        patches.callback(disown_this_thread)
        return run(connection, exit_handlers)

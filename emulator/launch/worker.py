"""What runs in a rank's process, and in the server that it is forked from."""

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
from emulator.hosts.process.child import Guest
from emulator.hosts.process.servers import torch_settings
from emulator.hosts.process.servers.server import Spawn, serve
from emulator.hosts.program import run_rank
from emulator.hosts.seams import open_seams
from emulator.hosts.spawned import child, parent
from emulator.hosts.spawned.host import semaphore_prefix
from emulator.hosts.thread.rank_views import forget_the_callers_groups
from emulator.model.job import ENVIRONMENT_DEFAULTS, Job, Script
from emulator.model.trace.records import PARENT
from emulator.runtime.patches import Patches
from emulator.runtime.random_state import seed_global_generators
from emulator.runtime.rank import Rank, disown_this_thread


def settle_in(job: Job, index: int) -> Job:
    forget_the_callers_groups()
    unset = {k: v for k, v in ENVIRONMENT_DEFAULTS.items() if k not in os.environ}
    os.environ.update(unset | job.environment(index))
    seed_global_generators(job, index)
    return job


def guest(load_job: Callable[[], Job], index: int) -> Guest:
    """By the time that it has the job, the process must have settled in."""

    def run(line: EngineConnection, exit_handlers: Callable[[bool], None]) -> Exit:
        job = load_job()
        rank = Rank(job, PARENT if job.spawning else index, line)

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


def spawned() -> None:
    """A rank that its parent could not fork."""
    child.tracker._fd, ticket = pickle.loads(Path(sys.argv[1]).read_bytes())
    with open_seams() as patches:
        parent.install(patches)
        child.live(ticket)


def main() -> None:
    seams = Patches()

    def set_seams(are_open: bool) -> None:
        """Some seams depend on what has been imported."""
        nonlocal seams
        seams.close()
        seams = open_seams() if are_open else Patches()

    def guest_for(spawn: Spawn) -> Guest:
        run = guest(lambda: settle_in(pickle.loads(spawn.job), spawn.rank), spawn.rank)
        return run if spawn.fork else functools.partial(_in_seams_of_its_own, run)

    set_seams(True)
    serve(int(sys.argv[1]), set_seams, guest_for, torch_settings.SETTINGS)


def _in_seams_of_its_own(
    run: Guest, line: EngineConnection, exit_handlers: Callable[[bool], None]
) -> Exit:
    with open_seams() as patches:
        patches.callback(torch_settings.forget_the_ranks_groups)
        patches.callback(disown_this_thread)
        return run(line, exit_handlers)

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

from emulator.engine.host import Line
from emulator.engine.messages import Exit
from emulator.hosts import overlay
from emulator.hosts.adopted import semaphore_prefix
from emulator.hosts.child import Guest
from emulator.hosts.server import Spawn, serve
from emulator.intercept import torch_settings
from emulator.intercept.entropy import seed_global_generators
from emulator.intercept.patches import Patches
from emulator.intercept.program import run_rank
from emulator.intercept.rank import Rank, disown_this_thread
from emulator.intercept.seams import open_seams
from emulator.intercept.spawning import children, offspring
from emulator.intercept.views import forget_the_callers_groups
from emulator.job import ENVIRONMENT_DEFAULTS, Job, Script
from emulator.trace.records import PARENT


def settle_in(job: Job, index: int) -> Job:
    forget_the_callers_groups()
    unset = {k: v for k, v in ENVIRONMENT_DEFAULTS.items() if k not in os.environ}
    os.environ.update(unset | job.environment(index))
    seed_global_generators(job, index)
    return job


def guest(load_job: Callable[[], Job], index: int) -> Guest:
    """By the time that it has the job, the process must have settled in."""

    def run(line: Line, exit_handlers: Callable[[bool], None]) -> Exit:
        job = load_job()
        rank = Rank(job, PARENT if job.spawning else index, line)

        def clean_up() -> None:
            exit_handlers(isinstance(job.program, Script))

        overlay.report_refusal = rank.refuse
        with Patches() as patches:
            if job.spawning:
                process: Any = multiprocessing.current_process()
                process._config["semprefix"] = semaphore_prefix(job.spawning.folder)
                children.install(patches)
            return run_rank(rank, clean_up)

    return run


def spawned() -> None:
    """A rank that its parent could not fork."""
    offspring.tracker._fd, ticket = pickle.loads(Path(sys.argv[1]).read_bytes())
    with open_seams() as patches:
        children.install(patches)
        offspring.live(ticket)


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


def _in_seams_of_its_own(run: Guest, line: Line, exit_handlers: Callable[[bool], None]) -> Exit:
    with open_seams() as patches:
        patches.callback(torch_settings.forget_the_ranks_groups)
        patches.callback(disown_this_thread)
        return run(line, exit_handlers)

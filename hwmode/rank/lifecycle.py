"""A real rank, from the fork to the exit."""

from __future__ import annotations

import functools
import os
import sys
import time
import traceback
from collections.abc import Callable
from typing import NoReturn

import torch
import torch.distributed as dist

from emulator.c10d import replicas, set_up_calls
from emulator.c10d.tensors import races
from emulator.c10d.training import context as training
from emulator.hosts.process import child
from emulator.hosts.process.preload.modules import import_quietly
from emulator.hosts.program import run_rank
from emulator.model.job import Script
from emulator.model.units import from_seconds
from emulator.runtime.clock import REAL_TIME_PACKAGES
from emulator.runtime.output import STREAMS
from emulator.runtime.patches import Aliases, Patches, StandIn
from emulator.runtime.rank_base import any_driving_rank
from emulator.runtime.seeding.random_state import seed_global_generators
from hwmode import protocol
from hwmode.rank import groups, operations, stores, threads
from hwmode.rank.real_rank import RealRank
from hwmode.record import entries

_DUMP_PREFIXES = "TORCH_FR_DUMP_TEMP_FILE", "TORCH_NCCL_DEBUG_INFO_TEMP_FILE"


def _sleep(real: Callable[[float], None], seconds: float) -> None:
    package = sys._getframe(2).f_globals.get("__name__", "").partition(".")[0]
    rank = None if package in REAL_TIME_PACKAGES else any_driving_rank()
    if isinstance(rank, RealRank) and isinstance(seconds, int | float) and 0 < seconds < 1e9:
        rank.sleep(from_seconds(seconds))
    else:
        real(seconds)


_ALIASES = Aliases([*set_up_calls.ALIASES, (time.sleep, StandIn(time.sleep, _sleep))])


def run_real_rank(
    start: protocol.StartRank, pipes: dict[str, int], proceed_fd: int, folder: str
) -> NoReturn:
    """Runs in a fork of the supervisor, and never returns into it."""
    try:
        if start.namespace is not None:
            start.namespace.enter_as_a_rank()
        child.record_inherited_modules()
        child.die_with_parent()
        child.detach(folder)
        child.redirect([pipes[name] for name in STREAMS], pipes[protocol.STACK])
        _set_up_environment(start, folder)
        with Patches() as patches:
            _run(start, RealRank(start, pipes[protocol.RECORDS], proceed_fd), patches)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _set_up_environment(start: protocol.StartRank, folder: str) -> None:
    environment = dict(os.environ) if start.environment is None else start.environment
    os.environ.clear()
    os.environ.update(start.defaults | environment | start.variables)
    if os.environ.keys().isdisjoint(_DUMP_PREFIXES):
        # In their default place, a timeout's dumps would overwrite those of the user's real jobs.
        os.environ[_DUMP_PREFIXES[0]] = os.path.join(folder, "flight_recorder_")
    dist.set_debug_level_from_env()
    if os.path.isdir(start.cwd):  # another node may lack the folder
        os.chdir(start.cwd)
    sys.path[:] = start.path + [entry for entry in sys.path if entry not in start.path]
    if start.gpu is not None:
        torch.cuda.set_device(start.gpu)
        torch.cuda.synchronize()  # creates the CUDA context before the clock starts
    for module in (*start.preloads.torch, *start.preloads.libraries):
        import_quietly(module)


def _run(start: protocol.StartRank, rank: RealRank, patches: Patches) -> NoReturn:
    job = rank.job
    call = getattr(job.program, "call", None)
    patches.enter_context(_ALIASES.swapped([getattr(call, "__globals__", {})]))
    for seam in (threads, groups, operations, stores):
        seam.install(patches, rank)
    races.install(patches)
    for part in (races.RaceWatcher, replicas.Replicas, training.Training):
        rank.part(part)  # now, or two threads could each make one
    replicas.install(patches)
    training.install(patches)
    seed_global_generators(job, start.rank)
    rank.record(entries.Ready())
    rank.wait_to_proceed()
    rank.started = time.monotonic_ns()
    clean_up = functools.partial(child.exit_handlers, isinstance(job.program, Script))
    open_store = functools.partial(dist.TCPStore, *start.store)
    last = run_rank(rank, clean_up, open_store)
    rank.ops.poll()
    rank.exit(last)

"""Running the user's program as one rank."""

from __future__ import annotations

import builtins
import contextlib
import importlib.util
import os
import sys
import types
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from importlib.machinery import SourceFileLoader

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from emulator.backends.registry import traits_of
from emulator.c10d.first_barrier import AssignedGpu
from emulator.c10d.meta_tensors import note_a_missing_kernel
from emulator.c10d.stores import kinds as stores
from emulator.c10d.training.memory_kinds import label_memory
from emulator.client.groups import world_prefix
from emulator.comm.host import RankEnded
from emulator.comm.protocol import Exit
from emulator.cuda.devices import current_gpus
from emulator.cuda.large_tensors import note_a_full_host
from emulator.cuda.made_up_uses import MadeUpUses
from emulator.cuda.seam import virtual_gpus
from emulator.hosts import signal_handlers
from emulator.model.job import Function, Script
from emulator.model.source import ErrorInfo
from emulator.runtime.call_sites import calls_user_code, describe, describe_ending
from emulator.runtime.children import console
from emulator.runtime.files.clock import FileClock
from emulator.runtime.files.overlay.seam import Confinement
from emulator.runtime.rank import Rank
from emulator.runtime.rank_base import RankBase


@calls_user_code
def run_rank(
    rank: RankBase,
    clean_up: Callable[[], None],
    open_store: Callable[[], dist.Store] = stores.RunStore,
    program: Callable[[], object] | None = None,
) -> Exit:
    """Runs the job's program, or for a spawned rank the one that its parent gave, to its end.

    `clean_up` is what the host does in place of the interpreter's exit.
    """
    _enter(rank)
    program = program or partial(_run_the_jobs_program, rank, open_store)
    with virtual_gpus(rank) if isinstance(rank, Rank) else contextlib.nullcontext():
        return _run_and_clean_up(rank, partial(_start_and_run, rank, program), clean_up)


def begin_in_place(rank: Rank) -> None:
    """Makes the program that is already running on this thread the rank's."""
    _enter(rank)
    _start(rank)


def end_in_place(rank: Rank, error: BaseException | None, clean_up: Callable[[], None]) -> Exit:
    """Ends a rank from `begin_in_place`, whose program has returned or has raised this error."""

    def end_again() -> None:
        if error is not None:
            raise error

    return _run_and_clean_up(rank, end_again, clean_up)


def _enter(rank: RankBase) -> None:
    rank.adopt_this_thread()
    signal_handlers.listen(rank)
    console.keep_from_children(rank.job.resources.console)
    torch.set_num_threads(1)  # OpenMP keeps this for each thread


def _run_and_clean_up(
    rank: RankBase, program: Callable[[], object], clean_up: Callable[[], None]
) -> Exit:
    try:
        last = Exit(value=program())
        if faults := rank.faults:
            rank.run(faults.finish())
    except RankEnded:
        raise
    except SystemExit as exit:
        last = Exit(_noted(rank, exit, describe_ending(exit)))
    except BaseException as error:
        note_a_missing_kernel(error)
        last = Exit(_noted(rank, error, describe(error)))
        # As in a real process, the exception is still alive during these: exit handlers can see it,
        # and the Work objects, groups and stores that its frames hold are not freed first.
        clean_up()
        return _end(rank, last)
    clean_up()
    return _end(rank, last)


def _noted(rank: RankBase, error: BaseException, described: ErrorInfo | None) -> ErrorInfo | None:
    """Reports how the error may follow from this machine, or from running without data."""
    if described is not None and isinstance(rank, Rank):
        note_a_full_host(rank, described)
    if described is not None and rank.job.skips_large_tensors:
        rank.part(MadeUpUses).report_unfollowed(described)
        rank.part(Confinement).explain(error, described)
    return described


def _end(rank: RankBase, last: Exit) -> Exit:
    if last.error is not None and last.error.shortage is not None:
        label_memory(rank)
    try:
        if last.error is None:
            rank.finish_collectives()
        elif isinstance(rank, Rank):
            rank.let_gpus_catch_up()
    except Exception as error:  # from a fault that fires after one of the calls
        last = last if last.error else Exit(describe(error))
    rank.flush()
    return last


def _start(rank: RankBase) -> None:
    if rank.job.skips_large_tensors:
        rank.part(Confinement).begin()
    if faults := rank.faults:
        rank.run(faults.at_start())
    if isinstance(rank, Rank) and not rank.job.runs_steps:
        rank.part(FileClock).start()
        rank.processor_time.start()


def _start_and_run(rank: RankBase, program: Callable[[], object]) -> object:
    _start(rank)
    return program()


def _run_the_jobs_program(rank: RankBase, open_store: Callable[[], dist.Store]) -> object:
    if isinstance(program := rank.job.program, Function):
        return _call_function(rank, program, open_store)
    _run_script(program)
    return None


@calls_user_code
def _call_function(
    rank: RankBase, function: Function, open_store: Callable[[], dist.Store]
) -> object:
    """Sets up the default group first, if the job names a backend."""
    job = rank.job
    if job.backend is None:
        return function.call(rank.index, *function.args)
    traits = traits_of(job.backend)
    gpus = current_gpus()  # None on hardware, where the rank's GPU is current already
    if traits and traits.uses_gpus and gpus and gpus.count:
        gpus.current_device = job.local_rank_of(rank.index) % gpus.count
        gpus.claim(gpus.current_device)
    if traits and traits.needs_gpus and torch.cuda.is_available():
        rank.part(AssignedGpu).index = gpus.current_device if gpus else torch.cuda.current_device()
    store = open_store()
    timeout = None if job.timeout is None else timedelta(seconds=job.timeout)
    # torch's rendezvous does the same. NCCL and UCC connect through the store, with its timeout.
    store.set_timeout(timeout or distributed_c10d._get_default_timeout(dist.Backend(job.backend)))
    dist.init_process_group(
        job.backend,
        store=dist.PrefixStore(world_prefix(job.attempt), store),
        rank=rank.index,
        world_size=job.world,
        timeout=timeout,
    )
    arguments = (store, *function.args) if function.takes_store else function.args
    return function.call(rank.index, *arguments)


@calls_user_code
def _run_script(script: Script) -> None:
    path = os.path.abspath(script.path)
    sys.argv = script.argv
    sys.path.insert(0, script.search_folder)
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(main).update(
        __file__=path, __builtins__=builtins, __loader__=SourceFileLoader("__main__", path)
    )
    if script.module is not None:
        main.__spec__ = spec = importlib.util.find_spec(script.module)
        assert spec is not None
        main.__package__, main.__loader__ = spec.parent, spec.loader
    with open(path, "rb") as source:
        code = compile(source.read(), path, "exec", dont_inherit=True)
    exec(code, vars(main))

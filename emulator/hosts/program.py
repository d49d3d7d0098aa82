"""Running the user's program as one rank."""

from __future__ import annotations

import builtins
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

from emulator.c10d import stores
from emulator.c10d.faults.injector import injector_of
from emulator.c10d.faults.operations import OperationFaults
from emulator.c10d.meta_tensors import note_a_missing_kernel
from emulator.c10d.pending_ops import finish_collectives
from emulator.comm.host import RankEnded
from emulator.comm.protocol import Exit
from emulator.cuda.devices import gpus_here
from emulator.cuda.seam import virtual_gpus
from emulator.model.job import Function, Script
from emulator.model.source import Error
from emulator.runtime.call_sites import describe, floor
from emulator.runtime.children import console
from emulator.runtime.files.clock import FileClock
from emulator.runtime.rank import Rank


@floor
def run_rank(
    rank: Rank,
    clean_up: Callable[[], None],
    open_store: Callable[[], dist.Store] = stores.RunStore,
    finish: Callable[[Rank], None] = finish_collectives,
    program: Callable[[], object] | None = None,
) -> Exit:
    """`clean_up` is what the host does in place of the interpreter's exit.

    A real rank brings its own store, and its own way to see its last collectives through. One that
    a parent has spawned brings its own program.
    """
    rank.adopt_this_thread()
    console.keep_from_children(rank.job.console)
    torch.set_num_threads(1)  # OpenMP keeps this for each thread
    with virtual_gpus(rank):
        return _run_to_the_end(
            rank, program or partial(_the_jobs, rank, open_store), clean_up, finish
        )


def _run_to_the_end(
    rank: Rank,
    program: Callable[[], object],
    clean_up: Callable[[], None],
    finish: Callable[[Rank], None],
) -> Exit:
    try:
        last = Exit(value=_run(rank, program))
    except RankEnded:
        raise
    except SystemExit as exit:
        last = Exit(_exit_error(exit))
    except BaseException as error:
        note_a_missing_kernel(error)
        last = Exit(describe(error))
        clean_up()  # in here, so that a collective in an exit handler knows of the exception
        rank.flush()
        return last
    clean_up()
    if last.error is None:
        try:
            finish(rank)
        except Exception as error:  # from a fault that waited for one of them
            last = Exit(describe(error))
    rank.flush()
    return last


def _run(rank: Rank, program: Callable[[], object]) -> object:
    if injector := injector_of(rank):
        injector.start()
    if rank.is_emulated and not rank.job.runs_steps:
        rank.part(FileClock).follow_the_rank()
        rank.processor_time.start()
    value = program()
    if injector:
        rank.part(OperationFaults).finish()
    return value


def _the_jobs(rank: Rank, open_store: Callable[[], dist.Store]) -> object:
    if isinstance(program := rank.job.program, Function):
        return _call(rank, program, open_store)
    _run_script(program)
    return None


@floor
def _call(rank: Rank, function: Function, open_store: Callable[[], dist.Store]) -> object:
    job = rank.job
    if job.backend is None:
        return function.call(rank.index, *function.args)
    if job.backend != "gloo" and (gpus := gpus_here()) and gpus.count:
        gpus.current_device = job.place(rank.index)[1] % gpus.count
    store = open_store()
    timeout = None if job.timeout is None else timedelta(seconds=job.timeout)
    # As torch's rendezvous does. NCCL and UCC connect through the store, with its timeout.
    store.set_timeout(timeout or distributed_c10d._get_default_timeout(dist.Backend(job.backend)))
    # The store outlives a restart, with the addresses of the ranks that are gone.
    prefix = f"attempt_{job.attempt}/default_pg" if job.attempt else "default_pg"
    dist.init_process_group(
        job.backend,
        store=dist.PrefixStore(prefix, store),
        rank=rank.index,
        world_size=job.world,
        timeout=timeout,
    )
    return function.call(rank.index, *[store] * function.takes_store, *function.args)


@floor
def _run_script(script: Script) -> None:
    path = os.path.abspath(script.path)
    sys.argv = [path if script.module else script.path, *script.args]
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


def _exit_error(exit: SystemExit) -> Error | None:
    if exit.code in (None, 0):
        return None
    # One that a handler raised is worth its traceback, which shows what was caught.
    error = describe(exit)
    return error if exit.__context__ else error._replace(traceback=None)

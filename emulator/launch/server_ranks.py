"""Starting a job's ranks in other interpreters, which get the job as a pickle."""

from __future__ import annotations

import contextlib
import os
import pickle
from collections.abc import Iterable, Sequence

from emulator.errors import InputError
from emulator.hosts.process.host import ProcessHost
from emulator.hosts.process.preload import torch_imports
from emulator.hosts.process.preload.modules import Preloads, find_preloads
from emulator.hosts.process.servers.pool import (
    Pool,
    PrepareCommand,
    ServerProcess,
    StartRankCommand,
    can_fork,
    import_path,
    is_keeping_warm,
    pool_for_a_run,
)
from emulator.model.job import Function, Job, Script


def start_from_servers(
    job: Job, hosts: Sequence[ProcessHost], folder: str, stack: contextlib.ExitStack
) -> None:
    """Forks the ranks from servers. Where there is no fork, each gets a whole interpreter."""
    data, fork = pickled(job), can_fork()
    preloads = preloads_of(job.program)
    environments = [(*preloads.variables, ("PYTHONHASHSEED", seed)) for seed in _hash_seeds(job)]
    pool = stack.enter_context(pool_for_a_run())
    is_reused = not fork and is_keeping_warm() and not job.skips_large_tensors  # it is confined
    if fork:
        servers = [pool.get(variables, preloads.libraries) for variables in environments]
    else:
        servers = []
        stack.callback(_release, pool if is_reused else None, servers, hosts)
        servers.extend(map(pool.acquire, environments))
        learned = torch_imports.modules_for_reuse(job.program) if is_reused else ()
        preloads = Preloads((*preloads.torch, *learned))
    prepare = PrepareCommand(
        preloads, data, import_path(), fork, is_reused, job.skips_large_tensors
    )
    for server in dict.fromkeys(servers):
        server.prepare(prepare)
    process_state = os.getcwd(), import_path(), dict(os.environ)
    for index, (host, server) in enumerate(zip(hosts, servers, strict=True)):
        spawn = StartRankCommand(index, folder, data, *process_state, fork)
        host.attach(server.spawn(spawn, host.rank_end))


def _release(pool: Pool | None, servers: list[ServerProcess], hosts: Sequence[ProcessHost]) -> None:
    """Returns interpreters to the pool. Those that have exited are replaced for the next run."""
    for position, (server, host) in enumerate(zip(servers, hosts, strict=False)):
        if not host.keeps_interpreter:
            server.close()
            servers[position] = server if pool is None else ServerProcess(server.variables)
    if pool is not None:
        pool.release(servers)


def preloads_of(program: Script | Function) -> Preloads:
    if isinstance(program, Script):
        return find_preloads(program)
    return Preloads((*program.preloads, *torch_imports.modules_needed_by(program)))


def warm_up(job: Job, hash_seeds: Iterable[int]) -> None:
    """Starts the fork servers that later runs need, so that they import in parallel."""
    preloads = preloads_of(job.program)
    prepare = PrepareCommand(preloads, pickled(job) if job.is_script else b"", import_path())
    with pool_for_a_run() as pool:
        for seed in hash_seeds if can_fork() else ():
            variables = *preloads.variables, ("PYTHONHASHSEED", str(seed))
            pool.get(variables, preloads.libraries).prepare(prepare)


def fixed_hash_seed() -> str | None:
    """Returns the user's own PYTHONHASHSEED, which applies to all ranks as under torchrun."""
    fixed = os.environ.get("PYTHONHASHSEED", "")
    return None if fixed in ("random", "") else fixed


def _hash_seeds(job: Job) -> list[str]:
    """Returns a string-hash seed for each rank. A replay file may have fewer seeds than ranks."""
    if chosen := job.rank_hash_seeds:
        return [str(chosen[rank % len(chosen)]) for rank in range(job.world)]
    count = job.options.hash_seeds if job.is_script else 1
    return [fixed_hash_seed() or str(job.hash_seed(rank % count)) for rank in range(job.world)]


def pickled(job: Job) -> bytes:
    """Pickles a job. Its function is pickled only once, however many runs it has."""
    if isinstance(job.program, Script):
        return pickle.dumps(job)
    from emulator.hosts.pickling import functions, module_state

    program = job.program
    needs_state = not (program.is_steps or program.packs_module_state)
    try:
        if not program.pickle:
            program.pickle.append((module_state if needs_state else functions).dumps(program))
        stand_in = functions.UnpicklesAs(pickle.loads, tuple(program.pickle))
        return functions.dumps(job, lambda value: stand_in if value is program else None)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"the function cannot be sent to another process: {error}") from None

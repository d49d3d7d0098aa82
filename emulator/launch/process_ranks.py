"""Starting a job's ranks as processes: forks of the caller where possible, or else from servers."""

from __future__ import annotations

import contextlib
import functools
import os
import resource
import sys
import warnings
from collections.abc import Iterator, Sequence

from emulator.errors import MachineError
from emulator.hosts import open_files
from emulator.hosts.process import child
from emulator.hosts.process.coverage_data import collecting_coverage
from emulator.hosts.process.host import ProcessHost, RankProcess, close_hosts
from emulator.hosts.process.overlap.host import OverlappingHost
from emulator.hosts.process.preload import torch_imports
from emulator.hosts.process.servers.pool import can_fork
from emulator.launch.server_ranks import start_from_servers
from emulator.model.job import Function, Job
from emulator.runtime.output import Echo
from emulator.temp_folders import temporary_folder


@contextlib.contextmanager
def process_hosts(job: Job, echo: Echo | None) -> Iterator[Sequence[ProcessHost]]:
    hosts: list[ProcessHost] = []
    if isinstance(job.program, Function):
        open_files.find()  # before the run opens files of its own
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(temporary_folder())
        stack.enter_context(collecting_coverage(folder))
        servers = stack.enter_context(contextlib.ExitStack())
        stack.callback(close_hosts, hosts)
        try:
            _allow_open_files(4 * job.world)
            hosts.extend(OverlappingHost(index, folder, echo) for index in range(job.world))
            uses_callers_hash_seed = isinstance(job.program, Function) and not job.rank_hash_seeds
            if uses_callers_hash_seed and can_fork() and _can_fork_the_caller():
                _fork_the_caller(job, hosts, folder)
            else:
                start_from_servers(job, hosts, folder, servers)
        except OSError as error:
            raise MachineError(f"cannot start {job.world} processes: {error.strerror}") from None
        yield hosts


def _allow_open_files(extra: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 < soft < 2 * extra:
        with contextlib.suppress(ValueError, OSError):
            wanted = soft + extra if hard == resource.RLIM_INFINITY else min(soft + extra, hard)
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def can_fork_here() -> bool:
    """Whether ranks can be forked from this process. Without torch, CUDA cannot spoil a fork."""
    return can_fork() and ("torch" not in sys.modules or _can_fork_the_caller())


def _can_fork_the_caller() -> bool:
    from emulator.hosts.seams import can_fork_this_process

    return can_fork_this_process()


def _fork_the_caller(job: Job, hosts: Sequence[ProcessHost], folder: str) -> None:
    from emulator.hosts.seams import keep_to_one_thread, open_seams, prepare_forks_without_data
    from emulator.launch.worker import rank_main, set_up_rank
    from emulator.runtime.children import callers_threads

    assert isinstance(job.program, Function)
    torch_imports.import_all(torch_imports.modules_needed_by(job.program))
    if job.skips_large_tensors:
        prepare_forks_without_data()
    for stream in (sys.stdout, sys.stderr):
        stream.flush()
    child.flush_inherited_files()
    with open_seams(job.program.namespace) as patches:
        keep_to_one_thread(patches)
        callers_threads.install(patches)
        if (index := _fork_ranks(hosts)) is not None:
            child.die_with_parent()
            for host in hosts:
                host.channel.close()
                if host is not hosts[index]:
                    host.rank_end.close()
            set_up = functools.partial(set_up_rank, job, index)
            main = functools.partial(rank_main, job, index)
            child.run_and_exit(index, folder, hosts[index].rank_end, main, set_up)


def _fork_ranks(hosts: Sequence[ProcessHost]) -> int | None:
    """Returns the rank's index in each child, and None in the caller.

    Nothing else happens between the forks, where every write would cause a page fault.
    """
    pids: list[int] = []
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # about forking with threads
            for index in range(len(hosts)):
                pids.append(os.fork())
                if pids[-1] == 0:
                    return index
        return None
    finally:
        for host, pid in zip(hosts, pids if all(pids) else (), strict=False):
            host.attach(RankProcess(pid, functools.partial(child.wait_for_exit, pid)))

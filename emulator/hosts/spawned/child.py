"""A spawned rank, from its start to its exit."""

from __future__ import annotations

import contextlib
import dataclasses
import multiprocessing.resource_tracker
import multiprocessing.spawn
import os
import pickle
import random
import signal
import stat
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn

import torch

from emulator.comm.host import EngineConnection
from emulator.comm.protocol import SIGNALS, Completion, Exit, RegisterRank, SignalHandlerSet
from emulator.cuda.seam import leave_the_parents_gpus
from emulator.hosts.process import child
from emulator.hosts.process.channel import Channel
from emulator.hosts.program import run_rank
from emulator.hosts.spawned.reimporting import forget_the_programs_modules
from emulator.hosts.thread.rank_views import forget_the_callers_groups
from emulator.model.job import MOST_GPUS, Job
from emulator.model.units import MILLISECOND
from emulator.runtime.patches import Patches
from emulator.runtime.process_waits import Waits
from emulator.runtime.random_state import seed_global_generators
from emulator.runtime.rank import Rank, driving

tracker: Any = multiprocessing.resource_tracker._resource_tracker


class Ticket(NamedTuple):
    job: Job
    op: int
    line: int  # file descriptors: the engine's socket, and those that the arguments hold
    kept: tuple[int, ...]
    preparation: dict[str, Any] | None  # multiprocessing's; None for the fork method
    process: Any  # pickled, unless the method is fork


class _Signals:
    """Those that the rank traps arrive between its turns."""

    def land(self, completion: Completion) -> None:
        signal.raise_signal(completion.news)


def _set_handler(real: Callable[..., object], signalnum: int, handler: object) -> object:
    before = real(signalnum, handler)
    if rank := driving():
        rank.tell(SignalHandlerSet(signalnum, handler is not signal.SIG_DFL))
    return before


def live(ticket: Ticket) -> NoReturn:
    def guest(line: EngineConnection, exit_handlers: Callable[[bool], None]) -> Exit:
        rank = _arrive(ticket.job, line)
        codes: list[int] = []

        with Patches() as patches:
            patches.wrap(signal, "signal", _set_handler)
            last = run_rank(
                rank, lambda: exit_handlers(False), program=lambda: _run(rank, ticket, codes)
            )
        return last._replace(value=codes[0] if codes else None)

    assert ticket.job.spawning is not None
    leave_the_parents_gpus()
    if ticket.preparation is not None:
        console = (file.fd for file in ticket.job.console)
        _drop_pipes(keep={ticket.line, tracker._fd, *ticket.kept, *console})
    child.live(ticket.op, ticket.job.spawning.folder, Channel(ticket.line, ticket.line), guest)


def _drop_pipes(keep: set[int]) -> None:
    """A new interpreter would not have them, and their other ends wait for them to close."""
    nothing = os.open(os.devnull, os.O_RDWR)
    for fd in set(map(int, os.listdir("/dev/fd"))) - keep - {0, 1, 2}:
        with contextlib.suppress(OSError):
            if stat.S_IFMT(os.fstat(fd).st_mode) in (stat.S_IFIFO, stat.S_IFSOCK):
                os.dup2(nothing, fd, inheritable=False)  # inherited objects may yet close it
    os.close(nothing)


def _arrive(job: Job, line: EngineConnection) -> Rank:
    forget_the_callers_groups()
    reply = line.ask(RegisterRank())
    index, siblings = reply.answer
    if job.gpus and job.spawning and job.spawning.adds_gpus:
        job = dataclasses.replace(job, gpus=min(max(job.gpus, siblings), MOST_GPUS))
    rank = Rank(job, index, line)
    rank.now = reply.now
    rank.in_flight[SIGNALS] = _Signals()
    return rank


def _unpack(rank: Rank, ticket: Ticket) -> Any:
    if ticket.preparation is None:
        random.seed(rank.job.seed_for("python", rank.index))  # the only one that a fork seeds anew
        return ticket.process
    seed_global_generators(rank.job, rank.index)
    torch.set_default_dtype(torch.float32)
    forget_the_programs_modules()
    running: Any = multiprocessing.current_process()
    running._inheriting = True  # which refuses a script that would spawn again
    if ticket.preparation.keys() & {"init_main_from_path", "init_main_from_name"}:
        sys.modules["__main__"] = types.ModuleType("__main__")
        sys.modules["__main__"].__spec__ = None
    multiprocessing.spawn.prepare(ticket.preparation)
    process = pickle.loads(ticket.process)
    del running._inheriting
    return process


@contextlib.contextmanager
def _outside_the_parents_blocks() -> Iterator[None]:
    """A new interpreter is in none of the `with` blocks in which it was started."""
    for device_type in ("cpu", "cuda"):
        torch.set_autocast_enabled(device_type, False)
    with torch.inference_mode(False):  # which also turns gradients on
        yield


def _run(rank: Rank, ticket: Ticket, codes: list[int]) -> None:
    """Raises what the process raised, which multiprocessing has turned into an exit code."""
    process = _unpack(rank, ticket)
    run, errors = process.run, []

    def watched_run() -> None:
        try:
            run()
        except BaseException as error:
            errors.append(error)
            raise
        finally:
            if rank.part(Waits).has_stirred:
                rank.sleep(MILLISECOND)  # a tensor can be fetched only while its sender lives

    process.run = watched_run
    process._config["tempdir"] = ticket.job.spawning and ticket.job.spawning.folder
    parents_sentinel, _ = os.pipe()  # never ready, since no rank outlives its parent
    with contextlib.nullcontext() if ticket.preparation is None else _outside_the_parents_blocks():
        codes.append(process._bootstrap(parents_sentinel) % 256)
    if codes[0] and errors:
        # torch's launchers catch the exception, pass it on as text, and exit.
        caught = errors[0].__context__ if isinstance(errors[0], SystemExit) else None
        raise caught or errors[0]

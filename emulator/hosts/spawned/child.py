"""A spawned rank's process, from its start to its exit."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib._bootstrap
import multiprocessing.resource_tracker
import multiprocessing.spawn
import os
import pickle
import random
import stat
import sys
import types
from collections.abc import Iterator
from functools import partial
from importlib.machinery import ModuleSpec
from typing import Any, NamedTuple, NoReturn

import torch

from emulator.comm.host import EngineConnection
from emulator.comm.protocol import Exit, RegisterRank
from emulator.cuda.seam import drop_inherited_gpus
from emulator.hosts.pickling.functions import can_be_imported
from emulator.hosts.process import child
from emulator.hosts.process.channel import Channel
from emulator.hosts.process.preload.torch_imports import file_of_module, is_native
from emulator.hosts.program import run_rank
from emulator.hosts.thread.rank_views import drop_inherited_groups
from emulator.model.job import MOST_GPUS, Job
from emulator.model.source import Origin, origin
from emulator.model.units import MILLISECOND
from emulator.runtime.process_waits import ProcessWaits
from emulator.runtime.rank import Rank
from emulator.runtime.seeding.random_state import seed_global_generators

_MAIN = ("__main__", "__mp_main__")
tracker: Any = multiprocessing.resource_tracker._resource_tracker


class SpawnedRankSpec(NamedTuple):
    """Everything that a new process needs in order to become a rank."""

    job: Job
    folder: str  # the run's
    op: int  # the parent's pending operation, which completes when this process exits
    engine_fd: int
    argument_fds: tuple[int, ...]  # the pipes and files that the process's arguments hold
    preparation: dict[str, Any] | None  # multiprocessing's data, or None for the fork method
    process: Any  # the Process object, pickled unless the method is fork


def run_and_exit(spec: SpawnedRankSpec) -> NoReturn:
    drop_inherited_gpus()
    if spec.preparation is not None:
        console = (file.fd for file in spec.job.resources.console)
        _close_inherited_pipes(keep={spec.engine_fd, tracker._fd, *spec.argument_fds, *console})
    channel = Channel(spec.engine_fd)
    child.run_and_exit(spec.op, spec.folder, channel, partial(_rank_main, spec))


def _rank_main(spec: SpawnedRankSpec, connection: EngineConnection) -> Exit:
    rank, exit_codes = _register(spec.job, connection), list[int]()
    clean_up = partial(child.exit_handlers, unload=False)
    exit_message = run_rank(rank, clean_up, program=lambda: _run(rank, spec, exit_codes))
    return exit_message._replace(value=exit_codes[0] if exit_codes else None)


def _close_inherited_pipes(keep: set[int]) -> None:
    """A new interpreter would not have these pipes, and their other ends wait for them to close."""
    null = os.open(os.devnull, os.O_RDWR)
    for fd in set(map(int, os.listdir("/dev/fd"))) - keep - {0, 1, 2}:
        with contextlib.suppress(OSError):
            if stat.S_IFMT(os.fstat(fd).st_mode) in (stat.S_IFIFO, stat.S_IFSOCK):
                # the number stays taken, since inherited objects may still close it
                os.dup2(null, fd, inheritable=False)
    os.close(null)


def _register(job: Job, connection: EngineConnection) -> Rank:
    """Asks the engine for this process's rank."""
    drop_inherited_groups()
    reply = connection.ask(RegisterRank())
    index, spawned_count = reply.answer
    if job.gpus and job.spawning and job.spawning.adds_gpus:
        job = dataclasses.replace(job, gpus=min(max(job.gpus, spawned_count), MOST_GPUS))
    rank = Rank(job, index, connection)
    rank.now = reply.now
    rank.signals.add(reply.signals)
    return rank


def _load_process(rank: Rank, spec: SpawnedRankSpec) -> Any:
    """Sets the process up as its start method would, and returns its Process object."""
    if spec.preparation is None:
        random.seed(rank.job.seed_for("python", rank.index))  # a fork reseeds only this generator
        return spec.process
    seed_global_generators(rank.job, rank.index)
    torch.set_default_dtype(torch.float32)
    _reimport_user_modules()
    current: Any = multiprocessing.current_process()
    current._inheriting = True  # multiprocessing then refuses a script that spawns on import
    if spec.preparation.keys() & {"init_main_from_path", "init_main_from_name"}:
        sys.modules["__main__"] = types.ModuleType("__main__")
        sys.modules["__main__"].__spec__ = None
    multiprocessing.spawn.prepare(spec.preparation)
    process = pickle.loads(spec.process)
    del current._inheriting
    return process


def _is_a_namespace(name: str) -> bool:
    return not file_of_module(name) and "__path__" in getattr(sys.modules[name], "__dict__", ())


def user_modules() -> dict[str, str]:
    """Returns their files, by name."""
    files = {name: file_of_module(name) for name in list(sys.modules) if name not in _MAIN}
    return {name: file for name, file in files.items() if file and origin(file) is Origin.USER}


def _reimport_user_modules() -> None:
    """Makes a fork import the user's modules again, as a new interpreter would."""
    own = user_modules()
    names = [name for name in own if not is_native(name) and can_be_imported(name, own[name])]
    # A namespace package has no file, and can't find its modules once its parent is gone.
    below = tuple(f"{name}." for name in names)
    names += [name for name in sys.modules if name.startswith(below) and _is_a_namespace(name)]
    parents_modules = {name: sys.modules.pop(name) for name in names}
    bootstrap: Any = importlib._bootstrap
    load = bootstrap._load_unlocked

    def load_or_reuse(spec: ModuleSpec) -> Any:
        """A library that the fork has kept may refuse to register a name for the second time."""
        try:
            return load(spec)
        except Exception:
            if spec.name not in parents_modules:
                raise
            return sys.modules.setdefault(spec.name, parents_modules[spec.name])

    bootstrap._load_unlocked = load_or_reuse


@contextlib.contextmanager
def _default_grad_modes() -> Iterator[None]:
    """Leaves the parent's autocast and inference modes, which a new interpreter would not have."""
    for device_type in ("cpu", "cuda"):
        torch.set_autocast_enabled(device_type, False)
    with torch.inference_mode(False):  # this also enables gradients
        yield


def _run(rank: Rank, spec: SpawnedRankSpec, exit_codes: list[int]) -> None:
    """Runs the process, and re-raises the error that multiprocessing turned into an exit code."""
    process = _load_process(rank, spec)
    run, errors = process.run, []

    def watched_run() -> None:
        try:
            run()
        except BaseException as error:
            errors.append(error)
            raise
        finally:
            if rank.part(ProcessWaits).has_notified:
                rank.sleep(MILLISECOND)  # a tensor can be fetched only while its sender lives

    process.run = watched_run
    process._config["tempdir"] = spec.folder
    parents_sentinel, _ = os.pipe()  # never ready, since no rank outlives its parent
    with contextlib.nullcontext() if spec.preparation is None else _default_grad_modes():
        exit_codes.append(process._bootstrap(parents_sentinel) % 256)
    if exit_codes[0] and errors:
        # torch's launchers catch the exception, pass it on as text, and exit.
        caught = errors[0].__context__ if isinstance(errors[0], SystemExit) else None
        raise caught or errors[0]

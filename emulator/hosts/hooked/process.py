"""A process below `dryrank exec` that has imported torch, from then until it exits.

It has virtual GPUs and stores at once. It becomes a rank in the middle of its program, which then
goes on in virtual time.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import os
import re
import signal
import sys
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d

from emulator.c10d.stores import outside as outside_stores
from emulator.cuda.devices import Gpus, current_gpus
from emulator.cuda.seam import gpus_outside_ranks, transfer_gpus
from emulator.hosts import program
from emulator.hosts.attached import messages
from emulator.hosts.attached.connection import AttachedConnection
from emulator.hosts.attached.messages import Admission, Arrival, Placement, number_in
from emulator.hosts.hooked import seeds
from emulator.hosts.no_engine import NoEngine
from emulator.hosts.process.child import exit_handlers
from emulator.hosts.seams import open_seams
from emulator.model.job import MOST_GPUS, Command, Job
from emulator.model.trace.waits import PARENT
from emulator.runtime import current_rank, early_threads
from emulator.runtime.rank import Rank
from emulator.runtime.threads.relays import is_relay
from emulator.startup.sitecustomize import report


class AttachedProcess:
    def __init__(
        self,
        job: Job,
        folder: str,
        origin: str,
        arrival: Callable[[Placement], Arrival],
        generators: seeds.GlobalGenerators,
    ) -> None:
        self.rank: Rank | None = None
        self._folder, self._arrival, self._generators = folder, arrival, generators
        self._job = job = dataclasses.replace(job, gpus=_gpu_count(job))
        no_engine = NoEngine(lambda hazard: report(origin, refused=hazard.what))
        self._placeholder = Rank(job, PARENT, no_engine)
        patches = self._patches = open_seams()
        patches.enter_context(gpus_outside_ranks(self._placeholder))
        self._gpu_seed = job.seed_for("cuda", PARENT)
        self._seed_gpus(job, seeds.likely_rank())
        patches.set(outside_stores, "ask", self._ask_outside)
        self._threads = early_threads.EarlyThreads(is_relay)
        patches.set(early_threads, "of_this_process", self._threads)
        patches.set(current_rank, "summoner", lambda: None)
        for module in (dist, distributed_c10d):
            patches.wrap(module, "init_process_group", self._init_process_group)
            functools.update_wrapper(module.init_process_group, _INIT_PROCESS_GROUP)
        os.register_at_fork(after_in_child=_spoil_initialized_gpus)

    def _seed_gpus(self, job: Job, rank: int | None) -> None:
        """A seed that the program has chosen stays."""
        gpus = current_gpus()
        if gpus and rank is not None and gpus.seed == self._gpu_seed:
            gpus.seed = self._gpu_seed = job.seed_for("cuda", rank)

    def _ask_outside(self, request: object) -> Any:
        with contextlib.closing(messages.send(self._folder, request)) as channel:
            return channel.receive()

    def _init_process_group(self, real: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.rank is None:
            self.join(_placement_in_call(args, kwargs))
        return real(*args, **kwargs)

    def join(self, placement: Placement | None) -> None:
        """Waits for the job's other ranks, and then for this one's first turn."""
        if placement is None:
            return  # torch will say what is wrong
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        channel = messages.send(self._folder, self._arrival(placement), (1, 2))
        admission: Admission = channel.receive()
        job, index = dataclasses.replace(admission.job, gpus=self._job.gpus), admission.rank
        assert job.resources.folder is not None
        connection = AttachedConnection(index, job.resources.folder, channel)
        self._generators.seed(job, index)
        self._seed_gpus(job, index)
        connection.receive_reply()
        self.rank = Rank(job, index, connection)
        transfer_gpus(self._placeholder, self.rank)
        program.begin_in_place(self.rank)
        self._threads.claim(self.rank)
        _set_handlers_again()

    def finish(self, error: BaseException | None) -> None:
        """Ends the rank. It returns only in a fork of it."""
        if (rank := self.rank) and not rank.is_in_a_fork:
            clean_up = functools.partial(exit_handlers, unload=True)
            rank.line.die(program.end_in_place(rank, error, clean_up))


_INIT_PROCESS_GROUP = distributed_c10d.init_process_group


def _placement_in_call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Placement | None:
    try:
        given = inspect.signature(_INIT_PROCESS_GROUP).bind(*args, **kwargs).arguments
    except TypeError:
        return None
    if given.get("backend") == "fake":
        return None
    url = str(given.get("init_method") or "")
    return messages.placement_in_call(url, given.get("rank", -1), given.get("world_size", -1))


def _gpu_count(job: Job) -> int:
    """Unless the user has chosen, a node has a GPU for each of its ranks, and any it names."""
    assert isinstance(job.program, Command)
    if not (job.gpus and job.program.adjusts_gpus):
        return job.gpus
    named = re.findall(r"\b\d+\b", os.environ.get("CUDA_VISIBLE_DEVICES", ""))
    count = number_in("LOCAL_WORLD_SIZE") or max(job.gpus, number_in("WORLD_SIZE") or 0)
    return min(max([count, *(int(number) + 1 for number in named)]), MOST_GPUS)


def _set_handlers_again() -> None:
    """The engine learns of a signal handler when it is set."""
    for number in signal.valid_signals():
        if (handler := signal.getsignal(number)) not in (None, signal.SIG_DFL):
            with contextlib.suppress(ValueError):  # on any thread but the main one
                signal.signal(number, handler)


def _spoil_initialized_gpus() -> None:
    if (gpus := current_gpus()) and gpus.is_initialized:
        Gpus.is_bad_fork = True

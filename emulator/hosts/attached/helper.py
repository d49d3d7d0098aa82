"""A rank's helper process, which becomes a task of the engine when it opens a store.

Its output and its exit stay its own. A process that joins a group of more members than the job has
ranks, or a group of one, is a worker that the rank has launched, and stays a real process. Only a
lone worker that needs an emulated store, such as its launcher's, becomes a helper.
"""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Callable
from time import monotonic_ns
from typing import Any

from torch.distributed import distributed_c10d

from emulator.c10d.stores import outside as outside_stores
from emulator.comm.protocol import HelperArrival
from emulator.cuda.seam import drop_inherited_gpus, virtual_gpus
from emulator.hosts.attached import messages
from emulator.hosts.attached.connection import HelperConnection
from emulator.hosts.process.channel import Channel
from emulator.model.source import CallSite, Frame
from emulator.runtime import current_rank, thread_tasks
from emulator.runtime.call_sites import capture_site, is_on_stack
from emulator.runtime.children.helpers import DATA_LOADER
from emulator.runtime.patches import Patches
from emulator.runtime.rank import Rank
from emulator.runtime.rank_base import this_thread

_HELPER = "helper process"  # stands where a call site has the name of a thread
_IDS_OF_A_PROCESS = 1 << 40  # a rank and its helpers number their operations apart
_patches = Patches()  # these last as long as the process


class Candidate:
    """A process that may yet become a helper."""

    def __init__(self, origin: Callable[[], str | None], prepare: Callable[[], object]) -> None:
        """`origin` gives None in a process that is no rank's real child."""
        self._origin, self._prepare = origin, prepare
        self._worker: int | None = None  # the pid, once the process has turned out to be one
        self._is_alone = False  # in its group

    def install(self, patches: Patches) -> None:
        patches.set(outside_stores, "before_opening", self._before_opening)
        patches.wrap(distributed_c10d, "rendezvous", self._rendezvous)

    def _details(self) -> dict[str, Any] | None:
        details = json.loads(self._origin() or "{}")
        # A DataLoader's worker would have to take a turn for every batch.
        return details if "helpers" in details and not is_on_stack(DATA_LOADER) else None

    def _rendezvous(
        self, real: Callable[..., Any], url: str, rank: int = -1, world_size: int = -1, **kw: Any
    ) -> Any:
        if details := self._details():
            placement = messages.placement_in_call(url, rank, world_size)
            if placement and 1 < placement.world <= details["world"]:
                self._ask(details, None)
            else:
                self._worker = os.getpid()
                self._is_alone = placement is not None and placement.world == 1
        return real(url, rank, world_size, **kw)

    def _before_opening(self, dialed_port: int | None) -> None:
        if details := self._details():
            if self._worker != os.getpid():
                self._ask(details, None)
            elif dialed_port is not None:  # the engine knows whether that store is emulated
                self._ask(details, dialed_port)

    def _ask(self, details: dict[str, Any], workers_port: int | None) -> None:
        import psutil  # late, since most children open no store

        started_at = tuple(Frame(*frame) for frame in details["started_at"])
        site = CallSite(capture_site().frames or started_at)
        pids = os.getpid(), *(parent.pid for parent in psutil.Process().parents())
        is_in_session = os.getsid(0) == details["session"]
        arrival = HelperArrival(
            details["rank"], pids, is_in_session, workers_port, self._is_alone, site
        )
        try:
            channel = messages.send(details["helpers"], arrival)
            admission = channel.receive()
        except (OSError, EOFError):
            return  # the run is over
        if admission is None:
            channel.close()
        else:
            self._prepare()
            _attach(channel, admission, started_at)


def _attach(channel: Channel, admission: messages.Admission, origin: tuple[Frame, ...]) -> None:
    job = admission.job
    assert job.resources.folder is not None
    connection = HelperConnection(admission.number, job.resources.folder, channel)
    drop_inherited_gpus()
    thread_tasks.waiters.clear()  # a fork has none of its rank's threads
    now = connection.receive_reply().now
    # A fork may have timestamps of its rank's, and gets that clock. Any other process has only read
    # the real monotonic clock, which must not seem to jump.
    if current_rank.current() is None:
        clocks = dataclasses.replace(job.resources.clocks, monotonic=monotonic_ns() - now)
        job = job.with_resources(clocks=clocks)
    helper = Rank(job, admission.rank, connection)
    helper.is_a_helper = True
    helper.now, helper.next_op = now, admission.number * _IDS_OF_A_PROCESS
    helper.adopt_this_thread()
    this_thread.name, this_thread.origin = _HELPER, origin
    _patches.enter_context(virtual_gpus(helper))


def _origin_in_a_fork() -> str | None:
    rank = current_rank.current()
    return rank.origin() if rank is not None and rank.is_in_a_fork else None


def install(patches: Patches) -> None:
    """Serves the forks of a rank, which have its seams."""
    Candidate(_origin_in_a_fork, prepare=bool).install(patches)

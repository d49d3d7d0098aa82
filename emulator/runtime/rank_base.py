"""What the seams need of any rank that runs torch, emulated or real, and whose thread this is."""

from __future__ import annotations

import os
import re
import threading
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from emulator.client.blocking import Blocking
from emulator.client.faults.injector import FaultInjector
from emulator.comm.protocol import Note
from emulator.model.job import Job
from emulator.model.source import Frame
from emulator.model.trace.marks import Mark
from emulator.model.trace.waits import PARENT
from emulator.runtime.pending_signals import PendingSignals

T = TypeVar("T")


class Parts(dict[type, Any]):
    def __init__(self, rank: RankBase) -> None:
        self._rank = rank

    def __missing__(self, kind: type) -> Any:
        part = self[kind] = kind(self._rank)
        return part


class PartGetter(Protocol):
    def __call__(self, kind: type[T], /) -> T:
        """Returns this rank's instance of a seam's state, made from the rank on first use."""


class RankBase:
    job: Job
    index: int
    activity: int  # counts what the rank has done other than wait and poll
    marks: list[Mark]
    record: Callable[[Note], None]  # sends a note from any thread, with no effect on turns

    def __init__(self) -> None:
        self.is_in_a_fork = False  # this object is a copy, in a child process of the rank
        self.in_hand: object = None  # a Work, kept alive on its way through C++
        self.main_ident: int | None = None
        self.signals = PendingSignals()
        self._parts = Parts(self)
        self.part: PartGetter = self._parts.__getitem__

    @property
    def faults(self) -> FaultInjector | None:
        return self.part(FaultInjector) if self.job.counts_calls else None

    def adopt_this_thread(self) -> None:
        """The first thread to call this is the rank's main one."""
        self.main_ident = self.main_ident or threading.get_ident()
        is_main = self.main_ident == threading.get_ident()
        this_thread.rank, this_thread.origin = self, ()
        this_thread.name = None if is_main else name_of(threading.current_thread())

    def tell(self, note: Note) -> None:
        """Sends a note from a thread that has been adopted."""
        raise NotImplementedError

    def run(self, steps: Blocking[T]) -> T:
        """Blocks this thread until one of the client's generators has finished."""
        raise NotImplementedError

    def interruptibly(self, steps: Blocking[T]) -> Blocking[T]:
        """Lets signal handlers run in a part of a call, which they otherwise wait out."""
        with self.signals.interruptible():
            return (yield from steps)

    def flush(self) -> None:
        """Sends whatever the rank has yet to report."""
        raise NotImplementedError

    def finish_collectives(self) -> None:
        """Waits for the collectives in flight, as a backend does before its process exits."""
        raise NotImplementedError


class _ThisThread(threading.local):
    rank: RankBase | None = None  # that has adopted it
    name: str | None = None  # None for the rank's main thread
    origin: tuple[Frame, ...] = ()  # the user's lines that started it, or gave it its present work
    task: Any = None  # the RankThread, in an emulated rank


this_thread = _ThisThread()


def name_of(thread: threading.Thread) -> str:
    """Leaves out the count in a name that Python made up, which differs from run to run."""
    if made_up := re.fullmatch(r"(?:Thread|Dummy)-\d+(?: \((.*)\))?", thread.name):
        return made_up[1] or type(thread).__name__
    return re.sub(r"^ThreadPoolExecutor-\d+", "ThreadPoolExecutor", thread.name)


def any_rank() -> RankBase | None:
    """Returns the rank of this thread, or of the thread that started it."""
    return this_thread.rank or getattr(threading.current_thread(), "dryrank_owner", None)


def any_driving_rank() -> RankBase | None:
    """Returns the rank that has adopted this thread. Its forks get None."""
    rank = this_thread.rank
    return rank if rank is not None and not rank.is_in_a_fork else None


def release_this_thread() -> None:
    """Lets a rank's thread outlive the run, in real time."""
    this_thread.rank = this_thread.task = this_thread.name = None
    for name in ("dryrank_owner", "dryrank_task"):
        vars(threading.current_thread()).pop(name, None)


def _after_fork() -> None:
    this_thread.task = None
    if rank := any_rank():
        rank.is_in_a_fork = True
        if rank.index == PARENT and not rank.job.is_script:
            # A test's real children behave the same whether or not a run is going on.
            this_thread.rank = threading.current_thread().dryrank_owner = None  # type: ignore[attr-defined]


os.register_at_fork(after_in_child=_after_fork)

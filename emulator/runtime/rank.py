"""The rank that the running code belongs to, and its dealings with the engine."""

from __future__ import annotations

import itertools
import json
import math
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Protocol, TypeVar

import torch.distributed as dist

from emulator.backends.stores import ErrorReply
from emulator.comm import protocol
from emulator.comm.host import EngineConnection
from emulator.comm.protocol import Completion, External, Note, Releaser, Request
from emulator.engine.inbox import inbox_of
from emulator.errors import UnsupportedError
from emulator.model.job import Job
from emulator.model.operations import Signature
from emulator.model.source import Site
from emulator.model.trace.marks import Mark
from emulator.model.trace.records import PARENT, Hazard, UnobservedError
from emulator.runtime.call_sites import capture_site
from emulator.runtime.processor_time import ProcessorTime
from emulator.startup.sitecustomize import report

T = TypeVar("T")

_ERRORS: dict[str, type[Exception]] = {
    error.__name__: error
    for error in (
        dist.DistBackendError,
        dist.DistNetworkError,
        dist.DistStoreError,
        dist.QueueEmptyError,
        NotImplementedError,
        RuntimeError,
        ValueError,
    )
}
# The engine must hear of a rank that sleeps in a loop, to notice one that never stops.
_SLEEPS_PER_REPORT = 100


class InFlight(Protocol):
    def land(self, completion: Completion) -> None: ...


class _Local(threading.local):
    rank: Rank | None = None


_local = _Local()


def current() -> Rank | None:
    """The rank of this thread, or of the one that started it."""
    return _local.rank or getattr(threading.current_thread(), "dryrank_owner", None)


_latest: Callable[[], Rank | None] = type(None)


def nearest() -> Rank | None:
    """Also for a thread that belongs to none: the last rank that began to run in this process."""
    return current() or _latest()


def _note_fork() -> None:
    if rank := current():
        rank.is_in_a_fork = True
        if rank.index == PARENT and not rank.job.is_script:
            # A test's real children are the same whether or not a run happens to be going on.
            _local.rank = threading.current_thread().dryrank_owner = None  # type: ignore[attr-defined]


os.register_at_fork(after_in_child=_note_fork)


def driving() -> Rank | None:
    """The rank whose main thread this is. Its other threads and its children live in real time."""
    rank = _local.rank
    return rank if rank is not None and not rank.is_in_a_fork else None


def call_outside_rank(function: Callable[[], None]) -> None:
    """Calls the function as if this thread belonged to no rank, so that no seam intercepts it."""
    rank, _local.rank = _local.rank, None
    try:
        function()
    finally:
        _local.rank = rank


def disown_this_thread() -> None:
    _local.rank = None


# Set while the process stands ready to become the parent of a run.
summoner: Callable[[], Rank | None] | None = None


def summon() -> Rank | None:
    """The rank of this thread, for a call that may begin such a run."""
    return current() or (summoner() if summoner else None)


def is_ready_to_emulate() -> bool:
    return current() is not None or summoner is not None


def own_rank(what: str) -> Rank:
    """The rank on whose behalf `what` may be done here."""
    if rank := driving():
        return rank
    owner = current()
    if owner is not None and owner.is_in_a_fork:
        owner.refuse(
            f"{what} outside the rank that it belongs to: the workers of a Pool, an executor or a "
            "DataLoader, and whatever a rank starts, are not ranks"
        )
    if owner is not None:
        owner.refuse(f"{what} on a background thread ({threading.current_thread().name})")
    what = f"{what} outside the rank that it belongs to"
    if rank := nearest():
        report(rank.origin(), refused=what)
    raise UnsupportedError(f"dryrank cannot emulate {what}")


class _Parts(dict[type, Any]):
    def __init__(self, rank: Rank) -> None:
        self._rank = rank

    def __missing__(self, kind: type) -> Any:
        part = self[kind] = kind(self._rank)
        return part


class _Part(Protocol):
    def __call__(self, kind: type[T], /) -> T:
        """This rank's instance of a seam's state, made on first use from the rank."""


class Rank:
    is_emulated = True

    def __init__(self, job: Job, index: int, line: EngineConnection) -> None:
        self.job = job
        self.index = index
        self.line = line
        self.is_in_a_fork = False  # this is a copy, in a child of the rank
        self.has_helpers: Callable[[], bool] = bool  # live threads or processes of its own
        self.has_lost_a_helper = False  # one of its threads was refused
        self.now = self._engine_now = job.start
        self.turns = 0  # that it has ended
        self.has_looked = False  # between these sleeps, at what only another rank can change
        self.processor_time = ProcessorTime()
        self.alarm: tuple[float, Callable[[], object]] = math.inf, bool  # a time, and what to call
        self.activity = 0  # counts what the rank has done other than wait and look
        self.in_flight: dict[int, InFlight] = {}
        self.unheeded: dict[
            int, UnobservedError
        ] = {}  # errors that the program has not been told of
        self.in_hand: object = None  # kept alive on its way through C++, until the next call
        # Finalizers run at any moment and on any thread, so they only leave their work here.
        self.chores: deque[Callable[[], None]] = deque()
        self.marks: list[Mark] = []  # the stretches of code that it is in
        self.polled: tuple[int, tuple[str, ...]] | None = None
        self._horizon = self._unreported_sleeps = 0
        self._sleeping_since = self._sleeps = 0
        self._spent: set[External] = set()  # that get no more real time
        self.undelivered: deque[Completion] = deque()
        self._op_ids = itertools.count()
        self._parts = _Parts(self)
        self.part: _Part = self._parts.__getitem__

    def adopt_this_thread(self) -> None:
        _local.rank = self
        self.answer_for_stray_threads()

    def answer_for_stray_threads(self) -> None:
        global _latest
        _latest = weakref.ref(self)

    def origin(self, site: Site | None = None) -> str:
        """What a report to the run's inbox says of the rank that it is about."""
        about = {"inbox": inbox_of(self.job), "rank": self.index, "time": self.now}
        return json.dumps(about | {"started_at": site.frames[:2] if site else ()})

    @property
    def mark_of_children(self) -> str:
        """How every `origin` of this rank's begins, which its descendants have in a variable."""
        return self.origin().partition('"time"')[0]

    def share(self, kind: type[T], owner: Rank) -> T:
        part = self._parts[kind] = owner.part(kind)
        return part

    def let_go(self) -> None:
        self._parts.clear()
        self.in_flight.clear()
        self.in_hand = None

    def elapsed(self) -> int:
        return self.now

    def mark(self, signature: Signature, continues: bool) -> tuple[str, ...]:
        """Counts a call in the stretches that are open, and gives their names."""
        return tuple(mark.add(signature, continues) for mark in self.marks)

    def new_op(self, flight: InFlight) -> int:
        op = next(self._op_ids)
        self.in_flight[op] = flight
        self.activity += 1
        self.polled = None
        return op

    def tell(self, note: Note) -> None:
        self.flush()
        self._horizon = 0  # the note may set off events that the horizon did not allow for
        self.line.tell(note)

    def ask(self, request: Request) -> Any:
        now, self._horizon, completions, answer = self._ask_the_engine(request)
        if now > self.now:
            self.now = self._engine_now = now
        self.check_the_alarm()
        if completions:
            self.undelivered += completions
            self.deliver()
        if type(answer) is ErrorReply:
            raise _ERRORS[answer.type](answer.message)
        return answer

    def check_the_alarm(self) -> None:
        if self.now >= self.alarm[0]:
            self.alarm[1]()

    def _ask_the_engine(self, request: Request) -> protocol.Reply:
        with self.processor_time.paused():
            self.flush()
            self.turns += 1
            return self.line.ask(request)

    def deliver(self) -> bool:
        """Act on completions. A future's callback may block, and so come back here."""
        any_delivered = bool(self.undelivered)
        while self.undelivered:
            completion = self.undelivered.popleft()
            if completion.is_interim:
                self.in_flight[completion.op].land(completion)
            else:
                self.in_flight.pop(completion.op).land(completion)
        return any_delivered

    def flush(self) -> None:
        self.in_hand = None
        if worked := self.processor_time.collect():
            self.line.tell(protocol.CpuTimeUsed(worked))
        if self.now > self._engine_now:
            self._engine_now = self.now
            self.line.tell(protocol.Elapsed(self.now))
        while self.chores:
            self.chores.popleft()()

    def nap(self, until: int, externals: Sequence[External] = ()) -> None:
        """Sleep until then, or until an operation ends."""
        if (repeats := self.count_a_sleep()) >= _SLEEPS_PER_REPORT:
            self.processor_time.excuse(until - self.now)
        self._unreported_sleeps += 1
        unspent = tuple(it for it in externals if it not in self._spent) if externals else ()
        is_news = self._unreported_sleeps >= _SLEEPS_PER_REPORT or unspent
        if until < self._horizon and not (is_news or self.chores or self.in_hand):
            self.now = until
            self.check_the_alarm()
        elif not self.deliver():
            polls, self._unreported_sleeps = self._unreported_sleeps, 0
            if self.job.runs_steps:  # no loop of theirs is endless
                polls = repeats = 0
            request = protocol.Sleep(
                until, capture_site(), polls, repeats, self.polled, unspent, self.has_looked
            )
            self._spent.update(self.ask(request) or ())

    def count_a_sleep(self) -> int:
        """Gives how many came before it, since the rank last did anything else."""
        if self._sleeping_since != self.activity:
            self._sleeping_since, self._sleeps = self.activity, 0
            self._spent.clear()
            self.has_looked = False
        self._sleeps += 1
        return self._sleeps - 1

    def sleep(self, duration: int, externals: Sequence[External] = ()) -> None:
        until = self.now + duration
        self.nap(until, externals)
        while self.now < until:
            self.nap(until, externals)

    def refuse(self, what: str, site: Site | None = None) -> NoReturn:
        if self.is_in_a_fork:
            report(self.origin(), refused=what)
            raise UnsupportedError(f"dryrank cannot emulate {what}")
        site = site or capture_site()
        self.line.tell(Hazard("unsupported", what, site))
        if driving() is None:
            self.has_lost_a_helper = True
            # In case the main thread is already waiting for this one, now in vain.
            self.line.tell(protocol.Parked(site, Releaser.OTHER_RANK))
        raise UnsupportedError(f"dryrank cannot emulate {what}")

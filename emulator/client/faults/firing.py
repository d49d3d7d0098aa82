"""Counting a rank's calls, and firing the faults that leave the call itself alone."""

from __future__ import annotations

from _thread import RLock, get_ident
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

from emulator.client.blocking import Blocking
from emulator.comm.protocol import Inject, Note, Request, TriggerMatched
from emulator.model.faults.fault import (
    START,
    STORE_USE,
    Fault,
    FaultEffect,
    FaultKind,
    Phase,
    kinds_with,
)
from emulator.model.faults.triggers import TriggerPoint, Triggers
from emulator.model.job import Job
from emulator.model.source import CallSite
from emulator.model.torch_errors import error_class
from emulator.model.trace.rank_events import DataCorrupted, FaultNotApplied, FaultPointReached

T = TypeVar("T")

_SLOWDOWNS = kinds_with(FaultEffect.DELAYS)


class FaultTarget(Protocol):
    """A rank: a `Client`, or a real process in hardware mode."""

    job: Job
    index: int
    record: Callable[[Note], None]

    def elapsed(self) -> int: ...

    def tell(self, note: Note) -> None: ...

    def request(self, request: Request) -> Blocking[Any]: ...

    def pause(self, duration: int) -> Blocking[None]: ...

    def interruptibly(self, steps: Blocking[T]) -> Blocking[T]: ...


class DueFault(NamedTuple):
    """A fault, at the call where it is to fire."""

    fault: Fault
    label: str  # of the call, as in "its 5th all_reduce"
    site: CallSite
    point: TriggerPoint

    @property
    def hits_all_members(self) -> bool:
        fault, members = self.fault, self.point.members
        return fault.trigger.probability is None and all(rank in fault.ranks for rank in members)


class DueFaults(NamedTuple):
    before: list[DueFault]
    during: list[DueFault]
    after: list[DueFault]


class StoreTooSlowError(Exception):
    """A slow store would answer only after the call's timeout."""


def _slows(fault: Fault, point: TriggerPoint) -> bool:
    if fault.kind is FaultKind.STORE_SLOW:
        return STORE_USE in point.names
    return point.fits(fault.trigger)


class FaultFiring:
    """Where a method takes `store_timeout`, it is that of a store call which waits for keys."""

    def __init__(self, rank: FaultTarget) -> None:
        self._rank, job = rank, rank.job
        seed = f"{job.seed}.{job.attempt}" if job.attempt else job.seed
        self._triggers = Triggers(job.faults, rank.index, seed, self._note_a_match)
        self._slow_until: dict[Fault, float] = {}
        self._during_set_up: dict[int, list[DueFault]] = {}  # by thread
        self._lock = RLock()  # a real rank's threads run at once
        # Takes an error's message, and returns whether the rank had a GPU in use to give it to.
        self.fail_gpu: Callable[[str], bool] = lambda message: False
        self.let_gpus_catch_up: Callable[[], None] = lambda: None

    def _note_a_match(self, fault: Fault) -> None:
        self._rank.tell(TriggerMatched(fault.index))

    def count(
        self, point: TriggerPoint, site: CallSite, store_timeout: int = 0
    ) -> Blocking[DueFaults]:
        """Waits out the delays that earlier faults add to a call, and returns those due at it."""
        rank = self._rank
        if (instrumentation := rank.job.instrumentation) and instrumentation.lists_calls:
            rank.record(FaultPointReached(point.names, site))
        for fault, until in list(self._slow_until.items()):
            if _slows(fault, point) and rank.elapsed() < until:
                yield from self._delay(fault, store_timeout)
        due: dict[Phase, list[DueFault]] = {Phase.BEFORE: [], Phase.DURING: [], Phase.AFTER: []}
        with self._lock:
            for fault in self._triggers.due(point, rank.elapsed()):
                label = self._triggers.label(point)
                due[fault.trigger.phase].append(DueFault(fault, label, site, point))
        if due[Phase.BEFORE] or due[Phase.DURING]:
            self.let_gpus_catch_up()
        return DueFaults(*due.values())

    def _delay(self, fault: Fault, store_timeout: int) -> Blocking[None]:
        if fault.kind is FaultKind.STORE_SLOW and 0 < store_timeout <= fault.by:
            raise StoreTooSlowError
        return self._rank.interruptibly(self._rank.pause(fault.by))

    def inject(self, due: DueFault) -> Blocking[None]:
        """Has the engine record the fault, and do what acts from outside. It may kill the rank."""
        fault = due.fault
        is_start = fault.kind is FaultKind.LATE_START
        when = "at its start" if is_start else f"{fault.trigger.phase.value} {due.label}"
        steps = self._rank.request(Inject(fault.index, when, due.site, due.point.keys))
        is_before_the_call = fault.kind is FaultKind.PREEMPT and fault.trigger.phase is Phase.BEFORE
        return self._rank.interruptibly(steps) if is_before_the_call else steps

    def fire(self, faults: Iterable[DueFault], store_timeout: int = 0) -> Blocking[None]:
        for due in faults:
            fault = due.fault
            if fault.kind is FaultKind.GPU_ERROR and not self.fail_gpu(fault.message):
                self.note_not_applied(due, "came before the rank had used a GPU")
                continue
            yield from self.inject(due)
            if fault.kind is FaultKind.RAISE:
                raise error_class(fault.error)(fault.message)
            if fault.kind in _SLOWDOWNS:
                now = self._rank.elapsed()
                was_slow = now < self._slow_until.get(fault, 0)
                self._slow_until[fault] = now + fault.lasts
                if _slows(fault, due.point) and not was_slow:
                    yield from self._delay(fault, store_timeout)

    def note_not_applied(self, due: DueFault, why: str) -> None:
        self._rank.tell(FaultNotApplied(due.fault.index, f"{due.label} {why}"))

    def note_corruption(self, due: DueFault) -> None:
        self._rank.tell(DataCorrupted(due.fault.index))

    def fire_after(self, call: Blocking[T], faults: Sequence[DueFault]) -> Blocking[T]:
        """Makes the call, and fires the faults unless it fails."""
        try:
            result = yield from call
        except Exception:
            for due in faults:
                self.note_not_applied(due, "failed")
            raise
        yield from self.fire(faults)
        return result

    def at_start(self) -> Blocking[None]:
        due = yield from self.count(TriggerPoint((START,)), CallSite())
        yield from self.fire(due.before)

    def around_set_up(self, point: TriggerPoint, site: CallSite, call: Blocking[T]) -> Blocking[T]:
        """For init_process_group and new_group, which must call `while_connecting`."""
        due = yield from self.count(point, site)
        yield from self.fire(due.before)
        self._during_set_up[get_ident()] = due.during
        return (yield from self.fire_after(call, due.after))

    def while_connecting(self) -> Blocking[None]:
        """The rank has reached the store, and has yet to reach its peers."""
        return self.fire(self._during_set_up.pop(get_ident(), ()))

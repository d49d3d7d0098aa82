"""Firing one rank's faults at its calls. Emulated and real ranks both go through here."""

from __future__ import annotations

import builtins
import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.distributed as dist

from emulator.engine.messages import Counted, Inject
from emulator.faults import model
from emulator.faults.model import Fault, FaultKind, Phase
from emulator.faults.triggers import Occasion, Triggers
from emulator.intercept.rank import Rank
from emulator.intercept.survey import Surveyor
from emulator.trace.records import Misfire, Spoilt
from emulator.trace.source import Site


class Due(NamedTuple):
    """A fault, at the call where it is to fire."""

    fault: Fault
    label: str
    site: Site
    occasion: Occasion


class StoreCall(NamedTuple):
    method: str
    keys: tuple[str, ...]
    site: Site
    timeout: int
    make: Callable[[], object]
    pretend: Callable[[], object]  # gives the answer to a write that is lost
    time_out: Callable[[], object]  # waits in vain, and raises


class _TooSlow(Exception):
    pass


def _slows(fault: Fault, occasion: Occasion) -> bool:
    if fault.kind is FaultKind.STORE_SLOW:
        return model.STORE_USE in occasion.names
    return occasion.fits(fault.trigger)


class Injector:
    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        job = rank.job
        seed = f"{job.seed}.{job.attempt}" if job.attempt else job.seed
        self._triggers = Triggers(job.faults, rank.index, seed, self._count)
        self._drags: dict[Fault, float] = {}  # until when each slows the rank down
        self._in_set_up: list[Due] = []
        self._patience = 0  # of the store call that is being made, if it waits for keys

    def _count(self, fault: Fault) -> None:
        self._rank.tell(Counted(fault.index))

    def due(self, occasion: Occasion, site: Site) -> dict[Phase, list[Due]]:
        """Counts the call, and lets the time pass that earlier faults add to it."""
        if (survey := self._rank.job.survey) and survey.lists_calls:
            self._rank.part(Surveyor).reach(occasion, site)
        self._drag_on(occasion)
        found: dict[Phase, list[Due]] = {phase: [] for phase in Phase}
        for fault in self._triggers.due(occasion, self._rank.elapsed()):
            label = self._triggers.label(occasion)
            found[fault.trigger.phase].append(Due(fault, label, site, occasion))
        return found

    def _drag_on(self, occasion: Occasion) -> None:
        for fault, until in self._drags.items():
            if _slows(fault, occasion) and self._rank.elapsed() < until:
                self._delay(fault)

    def record(self, due: Due) -> None:
        """Does not return if the fault kills this rank."""
        fault = due.fault
        is_start = fault.kind is FaultKind.LATE_START
        occasion = "at its start" if is_start else f"{fault.trigger.phase.value} {due.label}"
        self._rank.ask(Inject(fault.index, occasion, due.site, due.occasion.keys))

    def misfire(self, due: Due, why: str) -> None:
        self._rank.tell(Misfire(due.fault.index, f"{due.label} {why}"))

    def spoil(self, due: Due) -> None:
        self._rank.tell(Spoilt(due.fault.index))

    def fire(self, due: Due) -> None:
        """For faults that leave the call itself alone."""
        fault, rank = due.fault, self._rank
        self.record(due)
        if fault.kind is FaultKind.RAISE:
            homes = (builtins, torch, dist)
            error = next(getattr(home, fault.error) for home in homes if hasattr(home, fault.error))
            raise error(fault.message)
        if fault.kind in (FaultKind.SLOW, FaultKind.STORE_SLOW, FaultKind.LATE_START):
            was_dragging = rank.elapsed() < self._drags.get(fault, 0)
            self._drags[fault] = rank.elapsed() + fault.lasts
            if _slows(fault, due.occasion) and not was_dragging:
                self._delay(fault)

    def _delay(self, fault: Fault) -> None:
        if fault.kind is FaultKind.STORE_SLOW and 0 < self._patience <= fault.by:
            raise _TooSlow
        self._rank.sleep(fault.by)

    def fire_all(self, dues: list[Due]) -> None:
        for due in dues:
            self.fire(due)

    def start(self) -> None:
        self.fire_all(self.due(Occasion((model.START,)), Site())[Phase.BEFORE])

    @contextlib.contextmanager
    def set_up(self, occasion: Occasion, site: Site) -> Iterator[None]:
        """Around init_process_group or new_group."""
        due = self.due(occasion, site)
        self.fire_all(due[Phase.BEFORE])
        self._in_set_up = due[Phase.DURING]
        with self._unless_it_fails(due[Phase.AFTER]):
            yield

    def connecting(self) -> None:
        """The rank has reached the store, and has yet to reach its peers."""
        dues, self._in_set_up = self._in_set_up, []
        self.fire_all(dues)

    @contextlib.contextmanager
    def _unless_it_fails(self, afterwards: list[Due]) -> Iterator[None]:
        try:
            yield
        except Exception:
            for due in afterwards:
                self.misfire(due, "failed")
            raise
        self.fire_all(afterwards)

    def store_call(self, call: StoreCall) -> object:
        self._patience = call.timeout if call.method in model.STORE_WAITS else 0
        try:
            make, after = self._before_a_store_call(call)
        except _TooSlow:
            make, after = call.time_out, []
        finally:
            self._patience = 0
        with self._unless_it_fails(after):
            return make()

    def _before_a_store_call(self, call: StoreCall) -> tuple[Callable[[], object], list[Due]]:
        is_write = call.method in model.STORE_WRITES
        families = *[model.STORE_WRITE] * is_write, model.STORE, model.STORE_USE
        occasion = Occasion((model.STORE_CALLS[call.method], *families), keys=call.keys)
        due, make = self.due(occasion, call.site), call.make
        for each in due[Phase.BEFORE] + due[Phase.DURING]:
            is_loss = each.fault.kind is FaultKind.LOST_WRITE
            if is_loss and call.method in ("compare_set", "delete_key"):
                self.misfire(each, "gets its answer from the store")
            elif is_loss:
                self.record(each)
                make = call.pretend
                if call.method not in ("set", "multi_set"):  # which a later set makes good
                    self.spoil(each)
            elif is_write and each in due[Phase.DURING]:
                due[Phase.AFTER].append(each)  # it has left the rank; a read has no answer yet
            else:
                self.fire(each)
        return make, due[Phase.AFTER]


def injector_of(rank: Rank | None) -> Injector | None:
    return rank.part(Injector) if rank is not None and rank.job.counts_calls else None

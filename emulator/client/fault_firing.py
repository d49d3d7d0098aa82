"""Firing one rank's faults at its calls, whatever runs the rank.

What takes time or ends the call is yielded as an act, for the caller to carry out.
"""

from __future__ import annotations

from collections.abc import Generator, Iterable, Iterator
from typing import NamedTuple, Protocol

from emulator.comm.protocol import Inject, Note, TriggerMatched
from emulator.model.faults.fault import STORE_USE, Fault, FaultKind, Phase
from emulator.model.faults.triggers import Occasion, Triggers
from emulator.model.job import Job
from emulator.model.source import Site
from emulator.model.trace.records import DataCorrupted, FaultNotApplied

DISGUISES = (FaultKind.WRONG_SHAPE, FaultKind.WRONG_DTYPE)
REORDERINGS = (FaultKind.SKIP, FaultKind.REPEAT, FaultKind.SWAP)
_DRAGS = (FaultKind.SLOW, FaultKind.STORE_SLOW, FaultKind.LATE_START)


class Victim(Protocol):
    job: Job
    index: int

    def elapsed(self) -> int: ...

    def tell(self, note: Note) -> None: ...


class Due(NamedTuple):
    """A fault, at the call where it is to fire."""

    fault: Fault
    label: str
    site: Site
    occasion: Occasion

    @property
    def request(self) -> Inject:
        """It is not answered if the fault kills this rank."""
        fault = self.fault
        is_start = fault.kind is FaultKind.LATE_START
        occasion = "at its start" if is_start else f"{fault.trigger.phase.value} {self.label}"
        return Inject(fault.index, occasion, self.site, self.occasion.keys)

    @property
    def hits_all_members(self) -> bool:
        fault, members = self.fault, self.occasion.members
        return fault.trigger.probability is None and all(it in fault.ranks for it in members)


Dues = dict[Phase, list[Due]]
# A request to make; or a fault whose error is to be raised, or else whose delay is to pass.
Act = Inject | Fault


def _slows(fault: Fault, occasion: Occasion) -> bool:
    if fault.kind is FaultKind.STORE_SLOW:
        return STORE_USE in occasion.names
    return occasion.fits(fault.trigger)


class Firing:
    def __init__(self, rank: Victim) -> None:
        self._rank, job = rank, rank.job
        seed = f"{job.seed}.{job.attempt}" if job.attempt else job.seed
        self._triggers = Triggers(job.faults, rank.index, seed, self._count)
        self._drags: dict[Fault, float] = {}  # until when each slows the rank down

    def _count(self, fault: Fault) -> None:
        self._rank.tell(TriggerMatched(fault.index))

    def drags(self, occasion: Occasion) -> Iterator[Act]:
        """What earlier faults add to this call."""
        for fault, until in self._drags.items():
            if _slows(fault, occasion) and self._rank.elapsed() < until:
                yield fault

    def count(self, occasion: Occasion, site: Site) -> Dues:
        found: Dues = {Phase.BEFORE: [], Phase.DURING: [], Phase.AFTER: []}
        for fault in self._triggers.due(occasion, self._rank.elapsed()):
            label = self._triggers.label(occasion)
            found[fault.trigger.phase].append(Due(fault, label, site, occasion))
        return found

    def acts(self, dues: Iterable[Due]) -> Generator[Act, None, None]:
        """For faults that leave the call itself alone."""
        for due in dues:
            yield due.request
            if (fault := due.fault).kind is FaultKind.RAISE:
                yield fault
            elif fault.kind in _DRAGS:
                was_dragging = self._rank.elapsed() < self._drags.get(fault, 0)
                self._drags[fault] = self._rank.elapsed() + fault.lasts
                if _slows(fault, due.occasion) and not was_dragging:
                    yield fault

    def misfire(self, due: Due, why: str) -> None:
        self._rank.tell(FaultNotApplied(due.fault.index, f"{due.label} {why}"))

    def spoil(self, due: Due) -> None:
        self._rank.tell(DataCorrupted(due.fault.index))

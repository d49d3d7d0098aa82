"""Firing the faults of a rank that runs torch, emulated or real."""

from __future__ import annotations

import builtins
import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch
import torch.distributed as dist

from emulator.client.fault_firing import Act, Due, Dues, Firing
from emulator.comm.protocol import Inject
from emulator.model.faults import fault
from emulator.model.faults.fault import FaultKind, Phase
from emulator.model.faults.triggers import Occasion
from emulator.model.source import Site
from emulator.runtime.rank import Rank
from emulator.runtime.survey import Surveyor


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


class Injector(Firing):
    def __init__(self, rank: Rank) -> None:
        super().__init__(rank)
        self._owner = rank
        self._in_set_up: list[Due] = []
        self._patience = 0  # of the store call that is being made, if it waits for keys

    def due(self, occasion: Occasion, site: Site) -> Dues:
        """Counts the call, and lets the time pass that earlier faults add to it."""
        if (survey := self._owner.job.survey) and survey.lists_calls:
            self._owner.part(Surveyor).reach(occasion, site)
        self._carry_out(self.drags(occasion))
        return self.count(occasion, site)

    def record(self, due: Due) -> None:
        self._owner.ask(due.request)

    def fire_all(self, dues: list[Due]) -> None:
        self._carry_out(self.acts(dues))

    def _carry_out(self, acts: Iterable[Act]) -> None:
        for act in acts:
            if isinstance(act, Inject):
                self._owner.ask(act)
            elif act.kind is FaultKind.RAISE:
                homes = (builtins, torch, dist)
                error = next(getattr(home, act.error) for home in homes if hasattr(home, act.error))
                raise error(act.message)
            elif act.kind is FaultKind.STORE_SLOW and 0 < self._patience <= act.by:
                raise _TooSlow
            else:
                self._owner.sleep(act.by)

    def start(self) -> None:
        self.fire_all(self.due(Occasion((fault.START,)), Site())[Phase.BEFORE])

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
        self._patience = call.timeout if call.method in fault.STORE_WAITS else 0
        try:
            make, after = self._before_a_store_call(call)
        except _TooSlow:
            make, after = call.time_out, []
        finally:
            self._patience = 0
        with self._unless_it_fails(after):
            return make()

    def _before_a_store_call(self, call: StoreCall) -> tuple[Callable[[], object], list[Due]]:
        is_write = call.method in fault.STORE_WRITES
        families = *[fault.STORE_WRITE] * is_write, fault.STORE, fault.STORE_USE
        occasion = Occasion((fault.STORE_CALLS[call.method], *families), keys=call.keys)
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
                self.fire_all([each])
        return make, due[Phase.AFTER]


def injector_of(rank: Rank | None) -> Injector | None:
    return rank.part(Injector) if rank is not None and rank.job.counts_calls else None

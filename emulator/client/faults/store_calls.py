"""Faults at a store call."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from emulator.client.blocking import Blocking
from emulator.client.faults.firing import DueFault, FaultFiring, StoreTooSlowError
from emulator.model.faults import fault
from emulator.model.faults.fault import FaultKind
from emulator.model.faults.triggers import TriggerPoint
from emulator.model.source import CallSite

Outcome = Callable[[], Blocking[Any]]


class StoreAttempt(NamedTuple):
    """A call of a store, emulated or real, and the three ways in which it can go."""

    method: str
    keys: tuple[str, ...]
    site: CallSite
    timeout: int
    make: Outcome
    lose: Outcome  # returns what the write would have returned, without making it
    time_out: Outcome  # waits in vain, and raises


def call_store(faults: FaultFiring, attempt: StoreAttempt) -> Blocking[Any]:
    try:
        outcome, after = yield from _before(faults, attempt)
    except StoreTooSlowError:
        outcome, after = attempt.time_out, []
    return (yield from faults.fire_after(outcome(), after))


def _before(faults: FaultFiring, attempt: StoreAttempt) -> Blocking[tuple[Outcome, list[DueFault]]]:
    method, outcome = attempt.method, attempt.make
    is_write = method in fault.STORE_WRITES
    families = (fault.STORE_WRITE, fault.STORE) if is_write else (fault.STORE,)
    point = TriggerPoint((fault.STORE_CALLS[method], *families, fault.STORE_USE), keys=attempt.keys)
    timeout = attempt.timeout if method in fault.STORE_WAITS else 0
    before, during, after = yield from faults.count(point, attempt.site, timeout)
    for due in before + during:
        is_loss = due.fault.kind is FaultKind.LOST_WRITE
        if is_loss and method in ("compare_set", "delete_key"):
            faults.note_not_applied(due, "gets its answer from the store")
        elif is_loss:
            yield from faults.inject(due)
            outcome = attempt.lose
            if method not in ("set", "multi_set"):  # a later set would repair these
                faults.note_corruption(due)
        elif is_write and due in during:
            after.append(due)  # a write has already left the rank, while a read awaits its answer
        else:
            yield from faults.fire([due], timeout)
    return outcome, after

"""Faults at collectives and messages, for emulated and real ranks alike."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
import torch.distributed as dist

from emulator.faults.model import ON_DATA, FaultKind, Phase
from emulator.faults.triggers import Occasion
from emulator.intercept import tampering
from emulator.intercept.injector import Due, Injector
from emulator.intercept.invocations import Invocation
from emulator.intercept.rank import Rank
from emulator.intercept.stand_in_work import StandInWork
from emulator.trace.operations import POINT_TO_POINT, Kind, counted_as

_DISGUISES = (FaultKind.WRONG_SHAPE, FaultKind.WRONG_DTYPE)
_REORDERINGS = (FaultKind.SKIP, FaultKind.REPEAT, FaultKind.SWAP)


class Issuer(Protocol):
    """The backend under a call."""

    def issue(self, call: Invocation) -> dist.Work | None:
        """None if it is over, or if it was only put on the caller's stream."""

    def get_under_way(self) -> None:
        """Give the call that was just issued a moment, too short for it to end."""

    def when_over(self, work: dist.Work | None, action: Callable[[bool], None]) -> None:
        """Before the program learns of it. The action is told whether the call succeeded."""


class _PutOff(NamedTuple):
    due: Due
    call: Invocation
    make: Callable[[Invocation], dist.Work | None]
    stand_in: StandInWork


def _occasion(call: Invocation) -> Occasion:
    try:
        members = tuple(sorted(dist.get_process_group_ranks(call.group)))
    except (KeyError, ValueError):  # one that was built directly, or has been destroyed
        members = ()
    return Occasion(counted_as(call.kind), members, call.group is dist.group.WORLD)


def _lane(call: Invocation) -> tuple[object, ...]:
    """Calls in different lanes meet the right partners in any order."""
    if call.kind not in POINT_TO_POINT:
        return (id(call.group),)
    return id(call.group), call.get("src"), call.get("dst"), call.get("tag")


def _hits_all_members(due: Due) -> bool:
    fault = due.fault
    return fault.trigger.probability is None and set(due.occasion.members) <= set(fault.ranks)


class OperationFaults:
    def __init__(self, rank: Rank) -> None:
        self._injector = rank.part(Injector)
        self._put_off: _PutOff | None = None
        self._kept: list[dist.Work | None] = []  # C++ may hold them, or nobody at all

    def carry_out(self, call: Invocation, issuer: Issuer) -> dist.Work | None:
        due = self._injector.due(_occasion(call), call.site)
        early = due[Phase.BEFORE] + due[Phase.DURING]
        on_the_call = [
            it for it in early if it.fault.kind in (*_REORDERINGS, *_DISGUISES, *ON_DATA)
        ]
        before, during = ([it for it in due[p] if it not in on_the_call] for p in list(Phase)[:2])
        self._injector.fire_all(before)
        make = functools.partial(self._make, issuer, on_the_call, during, due[Phase.AFTER])
        earlier, self._put_off = self._put_off, None
        reordering = next((it for it in on_the_call if it.fault.kind in _REORDERINGS), None)
        work = make(call) if reordering is None else self._reorder(reordering, call, issuer, make)
        if earlier is not None:
            mispairs = _lane(earlier.call) == _lane(call) and not _hits_all_members(earlier.due)
            self._injector.record(earlier.due, spoils=mispairs)
            if call.is_blocking and work is not None:
                work.wait()
            self._catch_up(earlier)
        return work

    def finish(self) -> None:
        if (last := self._put_off) is not None:
            self._put_off = None
            self._injector.misfire(last.due, "has no call after it to swap with")
            self._catch_up(last)

    def _reorder(
        self,
        due: Due,
        call: Invocation,
        issuer: Issuer,
        make: Callable[[Invocation], dist.Work | None],
    ) -> dist.Work | None:
        forged = dataclasses.replace(call, is_forged=True)
        if due.fault.kind is FaultKind.REPEAT:
            reduces_twice = call.kind in (Kind.ALL_REDUCE, Kind.REDUCE)
            self._injector.record(due, spoils=reduces_twice or not _hits_all_members(due))
            self._kept.append(extra := issuer.issue(forged))
            if extra is not None and (call.is_blocking or call.kind not in POINT_TO_POINT):
                extra.wait()
            return make(call)
        self._kept.append(stand_in := StandInWork(call))
        if due.fault.kind is FaultKind.SKIP:
            self._injector.record(due, spoils=bool(call.share))
        else:
            self._put_off = _PutOff(due, forged, make, stand_in)
        return stand_in

    def _catch_up(self, late: _PutOff) -> None:
        work = late.stand_in.real = late.make(late.call)
        if work is not None and (late.stand_in.was_believed or late.call.is_blocking):
            work.wait()

    def _make(
        self,
        issuer: Issuer,
        on_the_call: list[Due],
        during: list[Due],
        after: list[Due],
        call: Invocation,
    ) -> dist.Work | None:
        sent, after = call, list(after)
        with torch._C.DisableTorchFunction():
            for due in on_the_call:
                if due.fault.kind in ON_DATA and not sent.inputs:
                    after.append(due)  # all that the rank has is what it receives
                elif due.fault.kind not in _REORDERINGS:
                    sent = self._tamper(due, sent, sent.inputs)
        work = issuer.issue(sent)
        if after or sent is not call:
            issuer.when_over(work, functools.partial(self._afterwards, call, sent, after))
        if during:
            self._kept.append(work)  # or an exception would withdraw a message
            issuer.get_under_way()
            self._injector.fire_all(during)
        return work

    def _tamper(self, due: Due, call: Invocation, tensors: list[torch.Tensor]) -> Invocation:
        if why := tampering.obstacle(due.fault, call, tensors or call.outputs):
            self._injector.misfire(due, why)
            return call
        self._injector.record(due)
        if due.fault.kind in _DISGUISES:
            return tampering.disguise(due.fault, call)
        tampering.corrupt(due.fault, tensors)
        return call

    def _afterwards(
        self, call: Invocation, sent: Invocation, after: list[Due], succeeded: bool
    ) -> None:
        with torch._C.DisableTorchFunction():
            if succeeded and sent is not call:
                tampering.copy_back(sent, call)
            for due in after:
                if not succeeded:
                    self._injector.misfire(due, "failed")
                elif due.fault.kind in ON_DATA:
                    self._tamper(due, call, call.outputs or call.inputs)
                else:
                    self._injector.fire(due)

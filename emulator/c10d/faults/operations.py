"""Faults at collectives and messages, for emulated and real ranks alike."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
import torch.distributed as dist

from emulator.c10d.faults import tampering
from emulator.c10d.faults.injector import Injector
from emulator.c10d.faults.stand_in_work import StandInWork
from emulator.c10d.invocations import Invocation
from emulator.client.fault_firing import DISGUISES, REORDERINGS, Due
from emulator.model.faults.fault import DEFAULT_GROUP, ON_DATA, FaultKind, Phase
from emulator.model.faults.triggers import Occasion
from emulator.model.operations import POINT_TO_POINT, Kind, counted_as
from emulator.runtime.rank import Rank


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
    name = DEFAULT_GROUP if call.group is dist.group.WORLD else call.group.group_desc
    return Occasion(counted_as(call.kind), members, name)


def _lane(call: Invocation) -> tuple[object, ...]:
    """Calls in different lanes meet the right partners in any order."""
    if call.kind not in POINT_TO_POINT:
        return (id(call.group),)
    return id(call.group), call.get("src"), call.get("dst"), call.get("tag")


class OperationFaults:
    def __init__(self, rank: Rank) -> None:
        self._injector = rank.part(Injector)
        self._put_off: _PutOff | None = None
        self._kept: list[dist.Work | None] = []  # C++ may hold them, or nobody at all

    def carry_out(self, call: Invocation, issuer: Issuer) -> dist.Work | None:
        due = self._injector.due(_occasion(call), call.site)
        early = due[Phase.BEFORE] + due[Phase.DURING]
        on_the_call = [it for it in early if it.fault.kind in (*REORDERINGS, *DISGUISES, *ON_DATA)]
        before, during = ([it for it in due[p] if it not in on_the_call] for p in list(Phase)[:2])
        self._injector.fire_all(before)
        make = functools.partial(self._make, issuer, on_the_call, during, due[Phase.AFTER])
        earlier, self._put_off = self._put_off, None
        reorderings = [it for it in on_the_call if it.fault.kind in REORDERINGS]
        for surplus in reorderings[1:]:
            self._injector.misfire(surplus, f"was taken by `{reorderings[0].fault.text}`")
        work = self._reorder(reorderings[0], call, issuer, make) if reorderings else make(call)
        if earlier is not None:
            if _lane(earlier.call) == _lane(call) and not earlier.due.hits_all_members:
                self._injector.spoil(earlier.due)
            if call.is_blocking and work is not None:
                self._kept.append(stand_in := StandInWork(call))
                stand_in.see_through(work, call)
                work = stand_in
            self._catch_up(earlier)
        return work

    def finish(self) -> None:
        if (last := self._put_off) is not None:
            self._put_off = None
            self._catch_up(last)

    def _reorder(
        self,
        due: Due,
        call: Invocation,
        issuer: Issuer,
        make: Callable[[Invocation], dist.Work | None],
    ) -> dist.Work | None:
        self._injector.record(due)
        forged = dataclasses.replace(call, is_forged=True)
        if due.fault.kind is FaultKind.REPEAT:
            if call.kind in (Kind.ALL_REDUCE, Kind.REDUCE) or not due.hits_all_members:
                self._injector.spoil(due)
            self._kept.append(extra := issuer.issue(forged))
            if extra is not None and (call.is_blocking or call.kind not in POINT_TO_POINT):
                extra.wait()
            return make(call)
        self._kept.append(stand_in := StandInWork(call))
        if due.fault.kind is FaultKind.SWAP:
            self._put_off = _PutOff(due, forged, make, stand_in)
        elif call.share:
            self._injector.spoil(due)
        return stand_in

    def _catch_up(self, late: _PutOff) -> None:
        was_awaited = late.stand_in.was_believed or late.call.is_blocking
        if was_awaited and late.call.outputs:
            self._injector.spoil(late.due)  # the program went on without the result
        work = late.stand_in.real = late.make(late.call)
        if work is not None and was_awaited:
            late.stand_in.see_through(work, late.call)

    def _make(
        self,
        issuer: Issuer,
        on_the_call: list[Due],
        during: list[Due],
        after: list[Due],
        call: Invocation,
    ) -> dist.Work | None:
        sent, after = call, list(after)
        spoiling: list[Due] = []
        with torch._C.DisableTorchFunction():
            for due in on_the_call:
                if due.fault.kind in ON_DATA and not sent.inputs:
                    after.append(due)  # all that the rank has is what it receives
                elif due.fault.kind not in REORDERINGS:
                    sent = self._tamper(due, sent, sent.inputs, spoiling)
        work = issuer.issue(sent)
        if after or spoiling or sent is not call:
            issuer.when_over(work, functools.partial(self._afterwards, call, sent, after, spoiling))
        if during:
            self._kept.append(work)  # or an exception would withdraw a message
            issuer.get_under_way()
            self._injector.fire_all(during)
        return work

    def _tamper(
        self, due: Due, call: Invocation, tensors: list[torch.Tensor], spoiling: list[Due]
    ) -> Invocation:
        if why := tampering.obstacle(due.fault, call, tensors or call.outputs):
            self._injector.misfire(due, why)
            return call
        self._injector.record(due)
        if due.fault.kind in ON_DATA:
            tampering.corrupt(due.fault, tensors)
            spoiling.append(due)
            return call
        disguised = tampering.disguise(due.fault, call)
        if tampering.loses_values(call, disguised):
            spoiling.append(due)
        return disguised

    def _afterwards(
        self,
        call: Invocation,
        sent: Invocation,
        after: list[Due],
        spoiling: list[Due],
        succeeded: bool,
    ) -> None:
        if not succeeded:
            for due in after:
                self._injector.misfire(due, "failed")
            return
        with torch._C.DisableTorchFunction():
            if sent is not call:
                tampering.copy_back(sent, call)
            for due in after:
                if due.fault.kind in ON_DATA:
                    self._tamper(due, call, call.outputs or call.inputs, spoiling)
        for due in spoiling:
            self._injector.spoil(due)
        self._injector.fire_all([due for due in after if due.fault.kind not in ON_DATA])

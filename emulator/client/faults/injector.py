"""Faults at collectives and messages: skipping, repeating, swapping and tampering with a call."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from emulator.client.blocking import Blocking
from emulator.client.faults import tampering
from emulator.client.faults.firing import DueFault, DueFaults, FaultFiring, FaultTarget
from emulator.client.handles import WhenOver
from emulator.client.invocation import Invocation
from emulator.model.faults.fault import ON_DATA, FaultEffect, FaultKind, kinds_with
from emulator.model.faults.triggers import TriggerPoint
from emulator.model.operations import counted_as
from emulator.model.units import MICROSECOND

AnyWork = Any  # whatever the `Issuer` returns for a call: a handle, or torch's Work
_MakeCall = Callable[[Invocation], Blocking[AnyWork]]

TIME_TO_GET_GOING = 50 * MICROSECOND  # no operation ends sooner than this
_REORDERINGS = kinds_with(FaultEffect.REORDERS)
_ON_THE_CALL = _REORDERINGS | ON_DATA | kinds_with(FaultEffect.ALTERS_CALL)


@dataclass(eq=False)
class DeferredCall:
    """A call that a fault has dropped or put off. It seems to be over until it is really made."""

    real: AnyWork = None  # while the program has yet to wait for it
    finished: AnyWork = None  # once the fault has waited in the program's place
    was_believed: bool = False  # the program took it to be over


class Issuer(Protocol):
    """The group under a call, emulated or real."""

    @property
    def group_key(self) -> Hashable: ...

    def issue(self, call: Invocation) -> Blocking[AnyWork]:
        """Returns None if the call is over, or was only put on the caller's stream."""

    def wait(self, work: AnyWork) -> Blocking[None]: ...

    def let_it_start(self) -> Blocking[None]:
        """Gives the call that was just issued a moment, too short for it to end."""

    def when_over(self, work: AnyWork, action: WhenOver) -> Blocking[None]: ...

    def stand_in_for(self, call: Invocation, deferred: DeferredCall) -> AnyWork: ...


class _Swapped(NamedTuple):
    """A call that is to be made after the next one."""

    due: DueFault
    call: Invocation
    issuer: Issuer
    make: _MakeCall
    deferred: DeferredCall


def needs_values(due: DueFaults) -> bool:
    """Whether a fault is about to read or change the call's tensors."""
    return any(each.fault.kind in _ON_THE_CALL - _REORDERINGS for each in due.before + due.during)


def _matching_queue(call: Invocation, issuer: Issuer) -> Hashable:
    """Calls in different queues meet the right partners in any order."""
    spec = call.spec
    return (
        (issuer.group_key, spec.kind, spec.peer, spec.tag) if spec.is_message else issuer.group_key
    )


class FaultInjector(FaultFiring):
    def __init__(self, rank: FaultTarget) -> None:
        super().__init__(rank)
        self._swapped: list[_Swapped] = []  # more than one only if threads swap at once
        self.kept: list[AnyWork] = []  # to let go of these would cancel a message, or upset C++

    def count_call(
        self, call: Invocation, members: tuple[int, ...], group_name: str
    ) -> Blocking[DueFaults]:
        return self.count(TriggerPoint(counted_as(call.spec.kind), members, group_name), call.site)

    def issue(self, call: Invocation, issuer: Issuer, due: DueFaults) -> Blocking[AnyWork]:
        on_the_call = [each for each in due.before + due.during if each.fault.kind in _ON_THE_CALL]
        yield from self.fire(each for each in due.before if each not in on_the_call)
        during = [each for each in due.during if each not in on_the_call]
        reorderings = [each for each in on_the_call if each.fault.kind in _REORDERINGS]
        changes = [each for each in on_the_call if each not in reorderings]
        make = functools.partial(self._make, issuer, DueFaults(changes, during, due.after))

        earlier = self._take_swapped()
        for surplus in reorderings[1:]:
            self.note_not_applied(surplus, f"was taken by `{reorderings[0].fault.text}`")
        if reorderings:
            work = yield from self._reorder(reorderings[0], call, issuer, make)
        else:
            work = yield from make(call)
        if earlier is None:
            return work
        queue = _matching_queue(earlier.call, earlier.issuer)
        if queue == _matching_queue(call, issuer) and not earlier.due.hits_all_members:
            self.note_corruption(earlier.due)
        if call.is_blocking and work is not None:
            yield from issuer.wait(work)
            work = self._stand_in(call, issuer, DeferredCall(finished=work))
        yield from self._make_late(earlier)
        return work

    def finish(self) -> Blocking[None]:
        """Makes the swapped calls that no other has followed."""
        while (last := self._take_swapped()) is not None:
            yield from self._make_late(last)

    def _take_swapped(self) -> _Swapped | None:
        with self._lock:
            return self._swapped.pop(0) if self._swapped else None

    def _stand_in(self, call: Invocation, issuer: Issuer, deferred: DeferredCall) -> AnyWork:
        self.kept.append(work := issuer.stand_in_for(call, deferred))
        return work

    def _reorder(
        self, due: DueFault, call: Invocation, issuer: Issuer, make: _MakeCall
    ) -> Blocking[AnyWork]:
        yield from self.inject(due)
        spec, injected = call.spec, dataclasses.replace(call, is_injected=True)
        if due.fault.kind is FaultKind.REPEAT:
            reduces_twice = spec.operation.reduces and spec.operation.is_in_place
            if reduces_twice or not due.hits_all_members:
                self.note_corruption(due)
            extra = yield from issuer.issue(injected)
            self.kept.append(extra)
            if extra is not None and (call.is_blocking or not spec.is_message):
                yield from issuer.wait(extra)
            return (yield from make(dataclasses.replace(call, is_repeat=True)))
        deferred = DeferredCall()
        if due.fault.kind is FaultKind.SWAP:
            self._swapped.append(_Swapped(due, injected, issuer, make, deferred))
        elif spec.share:
            self.note_corruption(due)
        return self._stand_in(call, issuer, deferred)

    def _make_late(self, late: _Swapped) -> Blocking[None]:
        deferred = late.deferred
        was_awaited = deferred.was_believed or late.call.is_blocking
        if was_awaited and late.call.spec.outputs:
            self.note_corruption(late.due)  # the program went on without the result
        deferred.real = yield from late.make(late.call)
        if deferred.real is not None and was_awaited:
            yield from late.issuer.wait(deferred.real)  # a message cannot be waited for twice
            deferred.real, deferred.finished = None, deferred.real

    def _make(self, issuer: Issuer, faults: DueFaults, call: Invocation) -> Blocking[AnyWork]:
        """Of the faults before the call, only those that change its tensors are left to fire."""
        sent, after = call, list(faults.after)
        corrupting: list[DueFault] = []
        for due in faults.before:
            if due.fault.kind in ON_DATA and not sent.spec.inputs:
                after.append(due)  # all that the rank has is what it receives
            else:
                sent = yield from self._tamper(due, sent, corrupting, is_over=False)
        work = yield from issuer.issue(sent)
        if after or corrupting or sent is not call:
            action = functools.partial(self._afterwards, call, sent, after, corrupting)
            yield from issuer.when_over(work, action)
        if faults.during:
            self.kept.append(work)
            yield from issuer.let_it_start()
            yield from self.fire(faults.during)
            is_signalled = any(due.fault.kind is FaultKind.PREEMPT for due in faults.during)
            if is_signalled and call.is_blocking and work is not None:
                yield from issuer.wait(work)  # or a handler would run before the program's wait
                work = self._stand_in(call, issuer, DeferredCall(finished=work))
        return work

    def _tamper(
        self, due: DueFault, call: Invocation, corrupting: list[DueFault], is_over: bool
    ) -> Blocking[Invocation]:
        spec = call.spec
        in_outputs = bool(spec.outputs) if is_over else not spec.inputs
        tensors = spec.outputs if in_outputs else spec.inputs
        if why := tampering.why_not_applicable(due.fault, spec, tensors):
            self.note_not_applied(due, why)
            return call
        yield from self.inject(due)
        if due.fault.kind in ON_DATA:
            tampering.corrupt(due.fault, call, in_outputs)
            corrupting.append(due)
            return call
        changed = tampering.altered(due.fault, call)
        if tampering.loses_values(spec, changed.spec):
            corrupting.append(due)
        return changed

    def _afterwards(
        self,
        call: Invocation,
        sent: Invocation,
        after: list[DueFault],
        corrupting: list[DueFault],
        succeeded: bool,
    ) -> Blocking[None]:
        if not succeeded:
            for due in after:
                self.note_not_applied(due, "failed")
            return
        if sent is not call:
            tampering.copy_back(sent, call)
        for due in after:
            if due.fault.kind in ON_DATA:
                yield from self._tamper(due, call, corrupting, is_over=True)
        for due in corrupting:
            self.note_corruption(due)
        yield from self.fire(due for due in after if due.fault.kind not in ON_DATA)

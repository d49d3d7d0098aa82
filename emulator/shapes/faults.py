"""One rank's faults, on shapes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import NamedTuple

from emulator.backends.gloo import rules as gloo
from emulator.client.fault_firing import DISGUISES, REORDERINGS, Act, Due, Dues, Firing
from emulator.comm.protocol import Inject
from emulator.model.faults.fault import DEFAULT_GROUP, ON_DATA, FaultKind, Phase
from emulator.model.faults.triggers import Occasion
from emulator.model.operations import Kind, counted_as
from emulator.model.source import Site
from emulator.model.trace.records import FaultPointReached
from emulator.shapes import tampering
from emulator.shapes.backend import Backend, WhenOver, Work
from emulator.shapes.calls import Invocation, Tensors
from emulator.shapes.player import Play, Player, Raised

_Make = Callable[[], Play[Work | None]]


class _StandIn:
    """The Work of a call that was dropped or put off. It seems over until that is really made."""

    def __init__(self) -> None:
        self.real: Work | None = None
        self.was_believed = False

    def wait(self, timeout: int = 0) -> Play[None]:
        self.was_believed |= self.real is None
        yield from self.real.wait(timeout) if self.real else ()

    def when_over(self, action: WhenOver) -> None:
        raise AssertionError("only a backend's own Work is watched")

    def let_go(self) -> None:
        """The fault holds on to the real one."""


class _PutOff(NamedTuple):
    due: Due
    lane: object
    call: Invocation
    make: _Make
    stand_in: _StandIn


def _lane(backend: Backend, call: Invocation) -> object:
    """Calls in different lanes meet the right partners in any order."""
    return (backend, call.kind, call.peer, call.options.tag) if call.is_message else backend


class Faults(Firing):
    def __init__(self, player: Player) -> None:
        super().__init__(player)
        self._player = player
        self.put_off: _PutOff | None = None

    def due(self, occasion: Occasion, site: Site) -> Play[Dues]:
        if (survey := self._player.job.survey) and survey.lists_calls:
            self._player.tell(FaultPointReached(occasion.names, site))
        yield from self._act(self.drags(occasion))
        return self.count(occasion, site)

    def due_at(self, backend: Backend, call: Invocation) -> Play[Dues]:
        name = DEFAULT_GROUP if backend.enrolment.is_default else backend.description
        return self.due(Occasion(counted_as(call.kind), backend.members, name), call.site)

    def fire(self, dues: list[Due]) -> Play[None]:
        return self._act(self.acts(dues))

    def _act(self, acts: Iterable[Act]) -> Play[None]:
        for act in acts:
            if isinstance(act, Inject):
                yield from self._player.ask(act)
            elif act.kind is FaultKind.RAISE:
                raise Raised(act.error, act.message)
            else:
                yield from self._player.sleep(act.by)

    def carry_out(self, backend: Backend, call: Invocation, due: Dues) -> Play[Work | None]:
        early = due[Phase.BEFORE] + due[Phase.DURING]
        on_the_call = [it for it in early if it.fault.kind in (*REORDERINGS, *DISGUISES, *ON_DATA)]
        before, during = ([it for it in due[p] if it not in on_the_call] for p in list(Phase)[:2])
        yield from self.fire(before)
        make = functools.partial(self._make, backend, call, on_the_call, during, due[Phase.AFTER])
        earlier, self.put_off = self.put_off, None
        reorderings = [it for it in on_the_call if it.fault.kind in REORDERINGS]
        for surplus in reorderings[1:]:
            self.misfire(surplus, f"was taken by `{reorderings[0].fault.text}`")
        if not reorderings:
            work = yield from make()
        elif reorderings[0].fault.kind is FaultKind.REPEAT:
            work = yield from make((yield from self._repeat(reorderings[0], backend, call)))
        else:
            work = yield from self._leave_out(reorderings[0], backend, call, make)
        if earlier is not None:
            if earlier.lane == _lane(backend, call) and not earlier.due.hits_all_members:
                self.spoil(earlier.due)
            if call.is_blocking and work is not None:
                yield from work.wait()
                work = None
            yield from self._catch_up(earlier)
        return work

    def finish(self) -> Play[None]:
        if (last := self.put_off) is not None:
            self.put_off = None
            yield from self._catch_up(last)

    def _repeat(self, due: Due, backend: Backend, call: Invocation) -> Play[Work | None]:
        yield from self._player.ask(due.request)
        if call.kind in (Kind.ALL_REDUCE, Kind.REDUCE) or not due.hits_all_members:
            self.spoil(due)
        extra = yield from backend.issue(call)
        if extra is not None and (call.is_blocking or not call.is_message):
            yield from extra.wait()
        return extra

    def _leave_out(self, due: Due, backend: Backend, call: Invocation, make: _Make) -> Play[Work]:
        yield from self._player.ask(due.request)
        stand_in = _StandIn()
        if due.fault.kind is FaultKind.SWAP:
            self.put_off = _PutOff(due, _lane(backend, call), call, make, stand_in)
        elif call.share:
            self.spoil(due)
        return stand_in

    def _catch_up(self, late: _PutOff) -> Play[None]:
        was_awaited = late.stand_in.was_believed or late.call.is_blocking
        if was_awaited and late.call.outputs:
            self.spoil(late.due)  # the steps went on without the result
        work = late.stand_in.real = yield from late.make()
        if work is not None and was_awaited:
            yield from work.wait()
            late.stand_in.real = None

    def _make(
        self,
        backend: Backend,
        call: Invocation,
        on_the_call: list[Due],
        during: list[Due],
        after: list[Due],
        again: Work | None = None,
    ) -> Play[Work | None]:
        sent, after = call, list(after)
        spoiling: list[Due] = []
        for due in on_the_call:
            if due.fault.kind in ON_DATA and not sent.inputs:
                after.append(due)  # all that the rank has is what it receives
            elif due.fault.kind not in REORDERINGS:
                sent = yield from self._tamper(due, sent, sent.inputs or sent.outputs, spoiling)
        work = yield from backend.issue(sent, again if sent is call else None)
        if after or spoiling:
            action = functools.partial(self._afterwards, call, after, spoiling)
            if work is None:
                yield from action(True)
            else:
                work.when_over(action)
        if during:
            yield from self._player.sleep(gloo.LATENCY // 2)
            yield from self.fire(during)
            if work is not None:
                work, real = _StandIn(), work
                work.real = real
        return work

    def _tamper(
        self, due: Due, call: Invocation, tensors: Tensors | None, spoiling: list[Due]
    ) -> Play[Invocation]:
        if why := tampering.obstacle(due.fault, call, tensors):
            self.misfire(due, why)
            return call
        yield from self._player.ask(due.request)
        changed = call if due.fault.kind in ON_DATA else tampering.disguise(due.fault, call)
        if changed is call or tampering.loses_values(call, changed):
            spoiling.append(due)
        return changed

    def _afterwards(
        self, call: Invocation, after: list[Due], spoiling: list[Due], succeeded: bool
    ) -> Play[None]:
        if not succeeded:
            for due in after:
                self.misfire(due, "failed")
            return
        for due in after:
            if due.fault.kind in ON_DATA:
                yield from self._tamper(due, call, call.outputs or call.inputs, spoiling)
        for due in spoiling:
            self.spoil(due)
        yield from self.fire([due for due in after if due.fault.kind not in ON_DATA])

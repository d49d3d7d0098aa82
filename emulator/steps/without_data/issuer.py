"""How the fault injector reaches a group of a rank without data."""

from __future__ import annotations

from emulator.client.blocking import Blocking
from emulator.client.faults.injector import TIME_TO_GET_GOING, DeferredCall
from emulator.client.groups import GroupClient
from emulator.client.handles import CallHandle, WhenOver
from emulator.client.invocation import Invocation


class DeferredHandle:
    """It seems to be over until the call is really made, and from then on follows that call."""

    def __init__(self, deferred: DeferredCall) -> None:
        self._deferred = deferred

    def wait(self, timeout: int = 0) -> Blocking[None]:
        if self._deferred.real is None:
            self._deferred.was_believed = True
        else:
            yield from self._deferred.real.wait(timeout)


class HandleIssuer:
    def __init__(self, group: GroupClient, gpu: int | None) -> None:
        self.group_key, self._gpu = group, gpu

    def issue(self, call: Invocation) -> Blocking[CallHandle | None]:
        return self.group_key.issue(call, self._gpu)

    def wait(self, work: CallHandle | DeferredHandle) -> Blocking[None]:
        return work.wait()

    def let_it_start(self) -> Blocking[None]:
        return self.group_key.client.pause(TIME_TO_GET_GOING)

    def when_over(self, work: CallHandle | None, action: WhenOver) -> Blocking[None]:
        if work is None:
            yield from action(True)
        else:
            work.when_over(action)

    def stand_in_for(self, call: Invocation, deferred: DeferredCall) -> DeferredHandle:
        return DeferredHandle(deferred)

"""The `Work` of a call that a fault has dropped or put off."""

from __future__ import annotations

from typing import Any

import torch

from emulator.c10d.timeouts import NO_TIMEOUT, Timeout, as_timedelta
from emulator.c10d.works.work import RegisteredWork
from emulator.client.faults.injector import DeferredCall
from emulator.client.invocation import Invocation
from emulator.model.operations import OpKind


class StandInWork(RegisteredWork):
    """It seems to be over until the call is really made, and from then on follows that call."""

    def __init__(self, call: Invocation, deferred: DeferredCall) -> None:
        super().__init__()
        assert call.tensors is not None
        spec, self._deferred = call.spec, deferred
        self._tensors = list(spec.outputs_among(call.tensors) or spec.inputs_among(call.tensors))
        self._is_from_any_source = spec.kind is OpKind.RECV and spec.peer is None
        self._other_member = 0 if spec.position else 1  # torch raises if the source is the caller

    def _real(self) -> Any:
        """The program is looking, so if there is no real Work yet it takes the call to be over."""
        self._deferred.was_believed |= self._deferred.real is None
        return self._deferred.real

    def wait(self, timeout: Timeout = NO_TIMEOUT) -> bool:
        limit = as_timedelta(timeout)
        self.synchronize()
        if (real := self._real()) is None:
            return True
        return bool(real.wait(limit))

    def is_completed(self) -> bool:
        return (real := self._real()) is None or bool(real.is_completed())

    def result(self) -> list[torch.Tensor]:
        return self._tensors

    def source_rank(self) -> int:
        work = self._deferred.real or (self._is_from_any_source and self._deferred.finished)
        return int(work._source_rank()) if work else self._other_member

    _source_rank = source_rank

    def get_future(self) -> Any:
        if (real := self._real()) is not None:
            return real.get_future()
        future: torch.futures.Future[Any] = torch.futures.Future()
        future.set_result(self._tensors)
        return future

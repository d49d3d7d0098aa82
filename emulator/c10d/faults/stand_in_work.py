"""Work for a call that a fault has dropped or put off."""

from __future__ import annotations

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from emulator.c10d.invocations import Invocation


class StandInWork(dist.Work):
    """It seems over until the call is really made, and from then on follows that."""

    def __init__(self, call: Invocation) -> None:
        super().__init__()
        self.real: dist.Work | None = None
        self.was_believed = False  # the program took it to be over
        self._source = 0
        self._tensors = call.outputs or call.inputs

    def see_through(self, work: dist.Work, call: Invocation) -> None:
        """Wait in the program's place. A real message cannot be waited for a second time."""
        work.wait()
        self.real, self._source = (
            None,
            work._source_rank() if call.name == "recv_any_source_" else 0,
        )

    def wait(self, timeout: timedelta | None = None) -> bool:
        self.was_believed |= self.real is None
        return self.real is None or self.real.wait(*[timeout] if timeout else ())

    def is_completed(self) -> bool:
        self.was_believed |= self.real is None
        return self.real is None or self.real.is_completed()

    def result(self) -> list[torch.Tensor]:
        return self._tensors

    def source_rank(self) -> int:
        return self._source if self.real is None else self.real._source_rank()

    _source_rank = source_rank

    def get_future(self) -> Any:
        if self.real is not None:
            return self.real.get_future()
        self.was_believed = True
        future: torch.futures.Future[Any] = torch.futures.Future()
        future.set_result(self._tensors)
        return future

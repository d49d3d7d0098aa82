"""The `Work` of a call that is queued on a stream."""

from __future__ import annotations

import functools
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch

from emulator.c10d.works.futures import FutureDriver
from emulator.c10d.works.run_ahead import RunAhead
from emulator.c10d.works.work import BaseWork, nanoseconds
from emulator.client.invocation import OBJECT_FUNCTIONS
from emulator.client.stream_ops import StreamHandle
from emulator.runtime.call_sites import capture_site
from emulator.runtime.current_rank import own_rank
from emulator.runtime.rank import Rank

_SUCCESS, _TIMEOUT, _COMM_ERROR = range(3)  # torch's WorkResult


class StreamWork(BaseWork):
    handle: StreamHandle

    def __init__(
        self, rank: Rank, handle: StreamHandle, is_on_a_gpu: bool, on_wait: Callable[[], None]
    ) -> None:
        """`on_wait` is the backend's, which therefore lives for as long as its Work does."""
        super().__init__(rank, handle)
        self._on_wait = on_wait
        if handle.gpu is not None:
            # Only uses of virtual GPU tensors can be watched, and only outside torch's own code.
            site = handle.site
            may_run_ahead = is_on_a_gpu and site.via is None and site.api not in OBJECT_FUNCTIONS
            run_ahead = rank.part(RunAhead).after_ordering
            handle.after_ordering = functools.partial(run_ahead, handle.ops, may_run_ahead)

    def hand_to_the_caller(self) -> None:
        super().hand_to_the_caller()
        if self.watch is not None and self.handle.gpu is not None:
            self._rank.part(RunAhead).watch_until_ordered(self.handle.ops[-1], self.watch)

    def wait(self, timeout: timedelta | None = None) -> bool:
        if not self.handle.is_posted:
            return True
        if self.handle.is_async:
            self._on_wait()
        with self._rank.signals:  # a handler may use the tensors
            try:
                own_rank("waiting for a collective").run(self.handle.wait(nanoseconds(timeout)))
            finally:
                self._settle()
        return True

    def synchronize(self) -> None:
        if self.handle.gpu is not None:
            rank = own_rank("waiting for a collective")
            rank.run(self.handle.order_current_stream(capture_site()))

    block_current_stream = synchronize

    def is_completed(self) -> bool:
        if not self.handle.has_verdict:
            self._poll()
        return self.handle.has_verdict

    def result(self) -> list[torch.Tensor]:
        self.synchronize()
        return self._value()

    def get_future_result(self) -> torch.futures.Future[Any]:
        future: torch.futures.Future[Any] = torch.futures.Future()

        def report() -> None:
            if not self.handle.has_verdict or torch._C.Future.done(future):
                return
            if (error := self.exception()) is None:
                future.set_result(_SUCCESS)
            else:
                future.set_result(_TIMEOUT if "timeout" in str(error) else _COMM_ERROR)

        for op in self.handle.ops:
            op.on_verdict.append(report)
            self._rank.thread.part(FutureDriver).expect(op)
        report()
        return future

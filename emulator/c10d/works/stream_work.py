"""The `Work` of a call that is queued on a stream."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from emulator.c10d.tensors.races import RaceWatcher
from emulator.c10d.timeouts import NO_TIMEOUT, Timeout, nanoseconds
from emulator.c10d.works.futures import FutureDriver
from emulator.c10d.works.work import COMM_ERROR, SUCCESS, TIMEOUT, BaseWork
from emulator.client.invocation import OBJECT_FUNCTIONS
from emulator.client.stream_ops import StreamHandle
from emulator.cuda.devices import Gpus
from emulator.cuda.futures import promise
from emulator.cuda.streams import Event
from emulator.model.source import CallSite
from emulator.runtime.call_sites import capture_site
from emulator.runtime.current_rank import own_rank
from emulator.runtime.rank import Rank


def _order_kernels(
    rank: Rank, handle: StreamHandle, is_on_a_gpu: bool, site: CallSite, has_host_waited: bool
) -> None:
    """The program has waited for the call. It may use CPU tensors at once, so those block it."""
    gpus = rank.part(Gpus)
    # Steps queue no operators, and torch's object functions read a result before the step ends.
    reads_at_once = not gpus.has_queues and handle.site.api in OBJECT_FUNCTIONS
    if not is_on_a_gpu or handle.has_a_fault or gpus.thread.reads_directly or reads_at_once:
        for op in handle.ops:
            rank.wait_for(op, site)
    for op in handle.ops:
        gpus.current_stream(handle.gpu).queue.wait(op.end)
        if has_host_waited:
            gpus.host.learn(op.end)


class StreamWork(BaseWork):
    handle: StreamHandle

    def __init__(
        self, rank: Rank, handle: StreamHandle, is_on_a_gpu: bool, on_wait: Callable[[], None]
    ) -> None:
        """`on_wait` is the backend's, which therefore lives for as long as its Work does."""
        super().__init__(rank, handle)
        self._on_wait = on_wait
        self._is_among_kernels = is_on_a_gpu and rank.part(Gpus).has_queues
        if handle.gpu is not None:
            order = functools.partial(_order_kernels, rank, weakref.proxy(handle), is_on_a_gpu)
            handle.order_kernels = order

    def hand_to_the_caller(self) -> None:
        super().hand_to_the_caller()
        if self.handle.gpu is None:
            return
        if self.watch is not None:  # a GPU has many ways to wait, so the end of the call counts too
            release = functools.partial(self._rank.part(RaceWatcher).release, self.watch)
            self.handle.ops[-1].before_done.insert(0, release)
        if self._is_among_kernels and self._rank.part(Gpus).connections.blocks_host:
            self._rank.part(Gpus).synchronize(self.handle.gpu)

    def get_future(self) -> torch.futures.Future[Any]:
        """It is complete at once, and whoever waits for it makes a stream wait."""
        handle = self.handle
        if (
            self._future is None
            and self._is_among_kernels
            and handle.is_posted
            and not handle.has_a_fault
        ):
            ready = Event(gpus := self._rank.part(Gpus))
            ready.record_end_of(handle.ops, gpus.current_stream(handle.gpu).device)
            promise(gpus, self._result, ready)
            self._future, self.settled = torch.futures.Future(), True
            self._future.set_result(self._value())
        return super().get_future()

    def wait(self, timeout: Timeout = NO_TIMEOUT) -> bool:
        limit = nanoseconds(timeout)
        super().synchronize()
        if not self.handle.is_posted:
            return True
        if self.handle.is_async:
            self._on_wait()
        with self._rank.signals:  # a handler may use the tensors
            try:
                own_rank("waiting for a collective").run(self.handle.wait(limit))
            finally:
                self._settle()
        return True

    def synchronize(self) -> None:
        super().synchronize()
        if self.handle.gpu is not None and self.handle.is_posted:
            rank = own_rank("waiting for a collective")
            rank.run(self.handle.order_current_stream(capture_site()))

    block_current_stream = synchronize

    def is_completed(self) -> bool:
        if not self.handle.has_verdict:
            self._poll()
        if self.handle.is_over and self.handle.gpu is not None and self.handle.is_posted:
            self._rank.part(Gpus).host.learn(self.handle.ops[-1].end)
        return self.handle.has_verdict

    def result(self) -> list[torch.Tensor]:
        self.synchronize()
        return self._value()

    def get_future_result(self) -> torch.futures.Future[Any]:
        future: torch.futures.Future[Any] = torch.futures.Future()

        def report() -> None:
            if not self.handle.has_verdict or torch._C.Future.done(future):
                return
            if (error := self.handle.observe_errors()) is None:
                future.set_result(SUCCESS)
            else:
                future.set_result(TIMEOUT if "timeout" in str(error) else COMM_ERROR)

        for op in self.handle.ops:
            op.on_verdict.append(report)
            self._rank.thread.part(FutureDriver).expect(op)
        report()
        return future

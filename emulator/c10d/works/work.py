"""The `Work` of an emulated call, which wraps the client's handle."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from emulator.backends import versions
from emulator.c10d.tensors.races import RaceWatcher, Watch
from emulator.c10d.timeouts import NO_TIMEOUT, Timeout, nanoseconds
from emulator.c10d.works.futures import FutureDriver
from emulator.c10d.works.kept import KeptWorks
from emulator.client.cpu_groups import CpuHandle
from emulator.client.handles import CallHandle
from emulator.client.invocation import BLOCKING_MESSAGE_FUNCTIONS
from emulator.model.operations import OpKind
from emulator.runtime.current_rank import own_rank
from emulator.runtime.pending_futures import PendingFutures
from emulator.runtime.rank import Rank

OP_TYPES = torch._C._distributed_c10d.OpType  # type: ignore[attr-defined]
_is_registering = torch._C._distributed_c10d._allow_inflight_collective_as_graph_input
SUCCESS, TIMEOUT, COMM_ERROR = range(3)  # torch's WorkResult


class RegisteredWork(dist.Work):
    def synchronize(self) -> None:
        """Waiting undoes what `allow_inflight_collective_as_graph_input_ctx` has registered.

        From a function of any other name, pybind11 would call this override again.
        """
        if _is_registering():
            super().synchronize()


class BaseWork(RegisteredWork):
    """Subclasses say how to wait. The methods are torch's."""

    watch: Watch | None = None
    settled = False  # the program has waited for it, or its future is complete
    _is_among_kernels = False  # then the streams' own race detector sees its tensors
    _future: torch.futures.Future[Any] | None = None

    def __init__(self, rank: Rank, handle: CallHandle) -> None:
        super().__init__()
        assert handle.bound is not None
        self._rank, self.handle, self._result = rank, handle, handle.bound.result

    def hand_to_the_caller(self) -> None:
        """Watches the tensors for races, and keeps the Work alive while C++ may need it."""
        rank, handle, site = self._rank, self.handle, self.handle.site
        bound, handle.bound = handle.bound, None
        kept = rank.part(KeptWorks)
        if kept.with_tensors:
            kept.tidy()
        outlives_call = handle.is_async and site.api not in BLOCKING_MESSAGE_FUNCTIONS
        # torch's own callers are trusted: they reuse memory in ways that only they can judge.
        is_watched = site.via is None and not (handle.is_injected or self._is_among_kernels)
        if bound and outlives_call and is_watched:
            ends_in_wait = bound.on_wait is not None
            watch = Watch(handle.kind, site, handle.ops, bound.reads, bound.writes, ends_in_wait)
            self.watch = rank.part(RaceWatcher).start(watch)
            if handle.is_repeat:  # the fault's own call writes these tensors too
                watch.hashes = []
        if site.api is None or (outlives_call and site.via is not None):
            kept.add(self)

    def release_tensors(self) -> None:
        self._result, self._future = (), None

    def _settle(self) -> None:
        self.settled = True
        if self._rank.in_hand is self:  # it has arrived, and must not keep its tensors' memory
            self._rank.in_hand = None
        if self.watch is not None:
            self._rank.part(RaceWatcher).release(self.watch)
            self.watch = None
        if self.handle.kind is OpKind.BARRIER:
            self._rank.part(RaceWatcher).release_group(self.handle.ops[0].group)

    def _poll(self) -> None:
        own_rank("waiting for a collective").thread.part(PendingFutures).poll()

    def _value(self) -> list[Any]:
        return [list(item) if isinstance(item, Sequence) else item for item in self._result]

    # Where the binding returns a C++ type, as in torch 2.11, every call of it raises TypeError.
    if "exception_ptr" not in (dist.Work.exception.__doc__ or ""):

        def exception(self) -> Any:
            return self.handle.observe_errors()

    def is_success(self) -> bool:
        return self.handle.observe_errors() is None

    def _get_op_type(self) -> int:
        return int(OP_TYPES.__members__[self.handle.op_type])

    def source_rank(self) -> int:
        return super()._source_rank()

    def _source_rank(self) -> int:
        return self.source_rank()

    def get_future(self) -> torch.futures.Future[Any]:
        if not self.handle.has_future:
            raise RuntimeError("Work::getFuture not implemented.")
        future = self._future
        if future is None:
            future = self._future = torch.futures.Future()
            if self.handle.is_over:
                self._resolve(future)
            else:
                for op in self.handle.ops:
                    op.after_done.append(lambda: self._resolve(future))
                    self._rank.thread.part(FutureDriver).expect(op)
        return future

    def _resolve(self, future: torch.futures.Future[Any]) -> None:
        if not self.handle.is_over:
            return
        self._settle()
        if error := self.handle.observe_errors():
            future.set_exception(error)
        else:
            future.set_result(self._value())


class Work(BaseWork):
    """Of a backend that runs calls on worker threads."""

    handle: CpuHandle

    def __init__(self, rank: Rank, handle: CpuHandle, number: int) -> None:
        super().__init__(rank, handle)
        self._number = number

    def __del__(self) -> None:
        if (drop := self.handle.cancellation()) is not None:
            self._rank.tell_later(drop)

    def wait(self, timeout: Timeout = NO_TIMEOUT) -> bool:
        handle, limit = self.handle, nanoseconds(timeout)
        if not handle.is_over:
            own_rank("waiting for a collective")
        elif handle.is_message and self.settled:
            own_rank("waiting for a message")
        with self._rank.signals:  # a handler may use the tensors
            try:
                self._rank.run(handle.wait(limit))
            finally:
                if handle.was_waited_for:
                    self._settle()
        self.synchronize()
        return True

    def release_tensors(self) -> None:
        super().release_tensors()
        self.handle.on_wait = None

    def is_completed(self) -> bool:
        handle = self.handle
        if not handle.is_over or not (handle.has_future or self.settled):
            self._poll()
        if not handle.has_future:
            # Gloo learns of a message's end only in wait(), and of a reduce-scatter's never.
            return handle.is_message and self.settled
        if handle.is_over:
            self._settle()
        return handle.is_over

    def source_rank(self) -> int:
        if self.handle.kind is not OpKind.RECV:
            return super().source_rank()
        source = self.handle.ops[0].source
        return -1 if source is None else source

    def result(self) -> list[torch.Tensor]:
        if not self.handle.has_future:
            raise RuntimeError("result() not implemented.")
        if not self.handle.is_over:
            raise RuntimeError(
                "Work needs to be completed before calling result(). "
                "Should call wait() before result()."
            )
        value = self._value()
        if value and isinstance(value[0], list):
            raise RuntimeError(
                "work result does not support list of lists, use .getFuture() and value()"
            )
        return value

    if hasattr(dist.Work, "_get_sequence_number"):

        def _get_sequence_number(self) -> int:
            if not (self.handle.has_future or self.handle.is_message):
                raise RuntimeError("This Backend doesn't support getSequencenumber.")
            return self._number

    if versions.overrides("ProcessGroupGloo", "getFutureResult"):

        def get_future_result(self) -> torch.futures.Future[Any]:
            """Gloo counts a timeout as any other error."""
            if not self.handle.has_future:
                self._rank.refuse("get_future_result of a message or a reduce-scatter on Gloo")
            handle = self.handle
            return self.get_future().then(
                lambda _: COMM_ERROR if handle.observe_errors() else SUCCESS
            )

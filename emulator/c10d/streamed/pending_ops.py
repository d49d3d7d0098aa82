"""An operation on a stream, and its Work."""

from __future__ import annotations

from collections.abc import Callable
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from emulator.backends.nccl import rules as nccl
from emulator.c10d.pending_ops import GroupState, PendingOp
from emulator.c10d.plans import Plan
from emulator.c10d.races import Races, Watch
from emulator.c10d.streamed import param_comms
from emulator.c10d.streamed.backlog import Backlog
from emulator.c10d.work import Work, Works
from emulator.comm.protocol import Await, Completion
from emulator.cuda.streams import Stream
from emulator.model.operations import Kind
from emulator.model.source import Site
from emulator.model.trace.records import UnobservedError
from emulator.model.units import from_seconds
from emulator.runtime.call_sites import capture_site
from emulator.runtime.rank import Rank, own_rank

if TYPE_CHECKING:
    from emulator.c10d.streamed.backend import StreamedBackend


class PendingStreamOp(PendingOp):
    def __init__(self, rank: Rank, group: GroupState, seq: int, plan: Plan, site: Site) -> None:
        super().__init__(rank, group, seq, plan.transfers[0])
        self.signature, self.site = plan.transfers[0].signature, site
        self.inputs, self.outputs = plan.inputs, plan.outputs
        self.timeout = group.timeout
        self.watch: Watch | None = None
        self.stream: Stream | None = None  # the backend's own, on which it runs
        self.posted: int | None = None  # not until its batch ends
        self.after: list[Any] = []  # those that it is queued behind
        self.on_verdict: list[Callable[[], None]] = []

    def land(self, completion: Completion) -> None:
        if completion.is_interim:
            self.error, self.group.has_timed_out = completion.error, True
        else:
            self.after, verdict = [], self.error
            self.group.was_aborted |= completion.error == nccl.aborted(self.group.seat.position)
            super().land(completion)
            self.error, self.inputs, self.outputs = verdict or self.error, (), ()
            self.stop_watching()  # on a GPU there are many ways to have waited
            if self.error is not None and self.is_awaited_at_exit:
                self._rank.unheeded[self.op] = UnobservedError.of(
                    self.group.id, self.seq, self.kind
                )
        while self.on_verdict:
            self.on_verdict.pop(0)()

    def stop_watching(self) -> None:
        if self.watch is not None:
            self._rank.part(Races).release(self.watch)
            self.watch = None

    def wait_on_the_host(self, site: Site, timeout: int) -> None:
        """Until it ends or has an error. The time counts from when it was queued."""
        while not (self.done or self.error):
            if not self._rank.deliver():
                self._rank.ask(Await(self.op, site, timeout, self.posted or 0))


class StreamWork(Work):
    def __init__(
        self,
        backend: StreamedBackend,
        plan: Plan,
        flights: list[PendingStreamOp],
        site: Site,
        gpu: int | None,
        may_go_on: bool,
    ) -> None:
        """`may_go_on` is whether the host can safely run ahead of the results."""
        super().__init__(backend.owner, plan, list(flights), site)
        self._backend, self._own = backend, flights
        self._gpu, self._may_go_on = gpu, may_go_on
        self._is_message = False  # nothing withdraws one, and it can be waited for twice
        self._is_ordered = False

    def wait(self, timeout: timedelta | None = None) -> bool:
        if any(flight.posted is None for flight in self._own):
            return True
        site = capture_site() if self._is_async else self._site
        if self._is_async and self._backend.NAME == "nccl":
            param_comms.record_wait(self._backend)
        try:
            given = from_seconds(timeout.total_seconds()) if timeout else 0
            limit = self._backend.limit_of(self._own[0], given)
            if self._backend.blocks_the_host(self._own, self._gpu, limit):
                own_rank("waiting for a collective")
                for flight in self._own:
                    flight.wait_on_the_host(site, limit)
                self._raise_any_error()
            else:
                self._raise_any_error()
                self.synchronize(site)
        except dist.DistBackendError:
            self._backend.after_a_failed_wait()
            for flight in self._own:
                flight.heed()
            raise
        finally:
            self._settle()
        return True

    def _raise_any_error(self) -> None:
        # A blocking call has no Work that could hold one.
        for flight in self._own if self._is_async or self._backend.raises_in_blocking_calls else ():
            flight.raise_if_failed()

    def synchronize(self, site: Site | None = None) -> None:
        if self._gpu is not None and not (self._is_ordered and not self._is_async):
            self._is_ordered = True
            is_barrier = any(flight.kind is Kind.BARRIER for flight in self._own)
            backlog = own_rank("waiting for a collective").part(Backlog)
            backlog.order(self._own, self._gpu, site or capture_site(), self._may_go_on, is_barrier)

    block_current_stream = synchronize

    def _has_a_verdict(self) -> bool:
        return all(flight.done for flight in self._own) or any(it.error for it in self._own)

    def is_completed(self) -> bool:
        if not self._has_a_verdict():
            own_rank("waiting for a collective").part(Works).poll()
        return self._has_a_verdict()

    def result(self) -> list[torch.Tensor]:
        self.synchronize()
        return self._value()

    def get_future_result(self) -> torch.futures.Future[Any]:
        future: torch.futures.Future[Any] = torch.futures.Future()

        def report() -> None:
            if self._has_a_verdict() and not torch._C.Future.done(future):
                errors = [flight.heed() for flight in self._own if flight.error]
                future.set_result(0 if not errors else 1 if "timeout" in str(errors[0]) else 2)

        for flight in self._own:
            flight.on_verdict.append(report)
            self._rank.part(Works).await_future(flight)
        report()
        return future

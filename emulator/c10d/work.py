"""`Work` and its futures."""

from __future__ import annotations

import itertools
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from emulator.backends.gloo import rules as gloo
from emulator.c10d.pending_ops import PendingOp, waited_twice
from emulator.c10d.plans import Plan
from emulator.c10d.races import Races, Watch
from emulator.comm.protocol import Await, Drop
from emulator.model.operations import POINT_TO_POINT, Kind
from emulator.model.source import Site
from emulator.model.units import MICROSECOND, from_seconds
from emulator.runtime.call_sites import capture_site
from emulator.runtime.patches import Patches
from emulator.runtime.polling import Backoff
from emulator.runtime.rank import Rank, current, driving, own_rank

_OP_TYPES = torch._C._distributed_c10d.OpType  # type: ignore[attr-defined]
_is_done = torch._C.Future.done
_has_landed = operator.attrgetter("done")
# To a kept Work while it is tidied: two lists, a loop variable and getrefcount's argument.
_OWN_REFERENCES = 4
_TIDIED_EACH_CALL = 32  # on average


class Work(dist.Work):
    def __init__(self, rank: Rank, plan: Plan, flights: list[PendingOp], site: Site) -> None:
        super().__init__()
        self.watch: Watch | None = None
        self._rank = rank
        self._flights = flights
        self._site = site
        self._op_type = plan.op_type
        self._is_async = plan.is_async
        self._has_future = plan.result is not None
        self._result = plan.result
        self._on_wait = plan.on_wait
        self._future: torch.futures.Future[Any] | None = None
        self._is_message = bool(flights) and flights[0].kind in POINT_TO_POINT
        self._after_wait: Callable[[bool], None] | None = None
        self.settled = False  # waited on, or its future completed

    def __del__(self) -> None:
        if self._is_message and not self._flights[0].done:
            rank, drop = self._rank, Drop(self._flights[0].op)
            rank.chores.append(lambda: rank.tell(drop))

    def wait(self, timeout: timedelta | None = None) -> bool:
        if self._is_message and self.settled and self.is_success():
            self._wait_in_vain(timeout)
        for flight in self._flights:
            if not flight.done:
                own_rank("waiting for a collective")
                limited = timeout and (self._has_future or self._is_message)
                limit = from_seconds(timeout.total_seconds()) if timeout and limited else None
                flight.wait(capture_site() if self._is_async else self._site, limit)
        self._settle()
        succeeded = self.is_success()
        if succeeded and self._on_wait is not None:
            with torch._C.DisableTorchFunction():
                self._on_wait()
        if self._after_wait is not None:
            action, self._after_wait, self._on_wait = self._after_wait, None, None
            action(succeeded)
        for flight in self._flights:
            flight.raise_if_failed()
        return True

    def _wait_in_vain(self, timeout: timedelta | None) -> NoReturn:
        """Gloo counts a message's completions, and each wait() uses one up."""
        rank, flight = own_rank("waiting for a message"), self._flights[0]
        rank.tell(waited_twice(flight.kind, self._site, capture_site()))
        patience = from_seconds(timeout.total_seconds()) if timeout else flight.group.timeout
        rank.sleep(patience)
        raise RuntimeError(gloo.timed_out(flight.kind is Kind.SEND, patience))

    def when_over(self, action: Callable[[bool], None]) -> None:
        if self._has_future:
            flight = self._flights[0]
            flight.after_landing.append(lambda: action(flight.error is None))
        else:
            self._after_wait = action

    def _is_over(self) -> bool:
        return all(flight.done for flight in self._flights)

    def _settle(self) -> None:
        self.settled = True
        if self.watch is not None:
            self._rank.part(Races).release(self.watch)
            self.watch = None
        if self._op_type == "BARRIER":
            self._rank.part(Races).release_group(self._flights[0].group)

    def is_completed(self) -> bool:
        if not self._is_over() or not (self._has_future or self.settled):
            own_rank("waiting for a collective").part(Works).poll()
        if not self._has_future:
            # Gloo only ever learns of these in wait(), and of a reduce-scatter not even then.
            return self._is_message and self.settled
        if self._is_over():
            self._settle()
        return self._is_over()

    def exception(self) -> RuntimeError | None:
        errors = [flight.heed() for flight in self._flights]
        return next(filter(None, errors), None)

    def is_success(self) -> bool:
        return self.exception() is None

    def synchronize(self) -> None:
        """There is no stream to order."""

    def source_rank(self) -> int:
        if not (self._is_message and self._flights[0].kind is Kind.RECV):
            return super()._source_rank()
        source = self._flights[0].source
        return -1 if source is None else source

    _source_rank = source_rank

    def _get_op_type(self) -> int:
        return int(_OP_TYPES.__members__[self._op_type])

    def result(self) -> list[torch.Tensor]:
        if not self._has_future:
            raise RuntimeError("result() not implemented.")
        if not self._is_over():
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

    def _value(self) -> list[Any]:
        return [list(item) if isinstance(item, Sequence) else item for item in self._result or ()]

    def get_future(self) -> torch.futures.Future[Any]:
        if not self._has_future:
            raise RuntimeError("Work::getFuture not implemented.")
        future = self._future
        if future is None:
            future = self._future = torch.futures.Future()
            if self._is_over():
                self._resolve(future)
            else:
                for flight in self._flights:
                    flight.after_landing.append(lambda: self._resolve(future))
                    self._rank.part(Works).await_future(flight)
        return future

    def _resolve(self, future: torch.futures.Future[Any]) -> None:
        if not self._is_over():
            return
        self._settle()
        if error := self.exception():
            future.set_exception(error)
        else:
            future.set_result(self._value())

    def let_go_of_tensors(self) -> None:
        self._result = self._on_wait = self._future = None


class Works:
    """A rank's hold on its Work objects, and on the futures that it has handed out."""

    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self._kept: list[Work] = []
        self.kept_with_tensors: list[Work] = []
        self._with_futures: list[PendingOp] = []
        self._until_tidying = 0
        self._draining_task = -1
        self._is_draining = False
        self._backoff = Backoff(rank, 10 * MICROSECOND, free_looks=100)

    def keep(self, work: Work) -> None:
        """C++ holds a Work without keeping its Python half alive, and never says for how long."""
        self._kept.append(work)
        self.kept_with_tensors.append(work)

    def tidy(self) -> None:
        """Free the tensors of settled Work that no Python code holds."""
        self._until_tidying -= 1
        if self._until_tidying > 0:
            return
        busy = []
        for work in self.kept_with_tensors:
            if work.settled and sys.getrefcount(work) <= _OWN_REFERENCES:
                work.let_go_of_tensors()
            else:
                busy.append(work)
        self.kept_with_tensors, self._until_tidying = busy, len(busy) // _TIDIED_EACH_CALL

    def poll(self) -> None:
        self._rank.nap(self._rank.now + self._backoff.next_cost())

    def await_future(self, flight: PendingOp) -> None:
        """DDP's reducer waits for its futures in C++, so they must be complete before it does."""
        self._with_futures = [*self.pending_futures(), flight]
        task = torch._C._current_graph_task_id()
        if task == -1 or self._is_draining:
            return
        if torch._C._current_autograd_node() is None:
            self._drain()  # the backward pass is already at its callbacks
        elif task != self._draining_task:
            self._draining_task = task
            torch.autograd.Variable._execution_engine.queue_callback(self._drain)

    def _drain(self) -> None:
        site = capture_site()
        self._is_draining = True
        try:
            while self._with_futures:
                flight = self._with_futures.pop(0)
                flight.wait(site)
                if flight.error is not None:
                    raise RuntimeError(flight.error)
        finally:
            self._is_draining = False

    def pending_futures(self) -> Iterator[PendingOp]:
        return itertools.filterfalse(_has_landed, self._with_futures)

    def oldest_pending(self) -> PendingOp | None:
        return next(self.pending_futures(), None)

    def finish_futures(self) -> None:
        while pending := self.oldest_pending():
            pending.wait(capture_site())

    def drive(self, future: Any) -> None:
        """Run the engine until the future is done, or no operation is left that could do it."""
        while not _is_done(future):
            if self._rank.deliver():
                continue
            if (pending := self.oldest_pending()) is None:
                return
            self._rank.ask(Await(pending.op, capture_site(), None, self._rank.now))


def _wait(wait: Callable[[Any], Any], future: Any) -> Any:
    if (rank := current()) and not _is_done(future) and rank.part(Works).oldest_pending():
        own_rank("waiting for a collective's future").part(Works).drive(future)
    return wait(future)


def _value(value: Callable[[Any], Any], future: Any) -> Any:
    """On a stream, a future has its value as soon as its operation is queued."""
    if (rank := driving()) and rank.job.gpus and not _is_done(future):
        works = rank.part(Works)
        if any(flight.group.backend != "gloo" for flight in works.pending_futures()):
            works.drive(future)
    return value(future)


def _done(done: Callable[[Any], bool], future: Any) -> bool:
    rank = driving()
    if rank and not done(future) and rank.in_flight:
        rank.part(Works).poll()
    return done(future)


def install(patches: Patches) -> None:
    patches.wrap(torch._C.Future, "wait", _wait)
    patches.wrap(torch._C, "wait", _wait)  # torch.jit.wait
    patches.wrap(torch._C.Future, "value", _value)
    patches.wrap(torch._C.Future, "done", _done)

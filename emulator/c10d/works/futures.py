"""Running the engine while the program, or torch's C++, waits for a collective's future."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from emulator.client.pending_ops import PendingOp
from emulator.comm.protocol import Await
from emulator.runtime.call_sites import capture_site
from emulator.runtime.current_rank import driving
from emulator.runtime.patches import Patches
from emulator.runtime.pending_futures import PendingFutures
from emulator.runtime.rank import Rank
from emulator.runtime.thread_order import Ordering
from emulator.runtime.thread_tasks import wake
from emulator.runtime.threads.waits import Awaited, wait, waiting_for

_is_done = torch._C.Future.done
_add_done_callback: Any = torch._C.Future.add_done_callback


class FutureDriver:
    def __init__(self, rank: Rank) -> None:
        self._rank, self._pending = rank, rank.thread.part(PendingFutures)
        self._draining_task = -1
        self._is_draining = False
        # The node that started the running backward pass, if that pass is nested in another.
        self.outer_node: object = None

    def expect(self, op: PendingOp) -> None:
        """DDP's reducer waits for its futures in C++, so they must be complete before it does."""
        self._pending.add(op)
        task = torch._C._current_graph_task_id()
        if task == -1 or self._is_draining:
            return
        if torch._C._current_autograd_node() is self.outer_node:
            self._drain()  # the backward pass is already running its callbacks
        elif task != self._draining_task:
            self._draining_task = task
            torch.autograd.Variable._execution_engine.queue_callback(self._drain)

    def _drain(self) -> None:
        site, ops = capture_site(), self._pending
        self._is_draining = True
        with self._rank.signals:
            try:
                while (op := ops.pop()) is not None:
                    self._rank.wait_for(op, site)
                    if op.error is not None:
                        raise RuntimeError(op.error)
            finally:
                self._is_draining = False

    def drive(self, future: Any) -> None:
        """Returns once the future is done, or no operation is left that could complete it."""
        rank = self._rank
        if rank.threads:  # one of them may complete it instead
            _wake_when_done(future)
        while not _is_done(future):
            if rank.deliver():
                continue
            if (op := self._pending.oldest()) is None:
                return
            with waiting_for(id(future), rank.thread):
                rank.ask(Await(op.id, capture_site(), None, rank.now))


def _wake_when_done(future: Any) -> None:
    key = id(future)
    _add_done_callback(future, lambda _: wake(key))


def _run_backward(run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A nested pass, as in reentrant checkpointing, runs its callbacks inside the outer's node."""
    node = torch._C._current_autograd_node()
    if node is None or (rank := driving()) is None:
        return run(*args, **kwargs)
    driver = rank.thread.part(FutureDriver)
    before, driver.outer_node = driver.outer_node, node
    try:
        return run(*args, **kwargs)
    finally:
        driver.outer_node = before


def _wait(real: Callable[[Any], Any], future: Any) -> Any:
    if (rank := driving()) is None or _is_done(future):
        return real(future)
    with rank.signals:  # torch waits in C++
        _await(rank, future)
    return real(future)


def _await(rank: Rank, future: Any) -> None:
    if rank.thread.part(PendingFutures).oldest():
        rank.thread.part(FutureDriver).drive(future)

    def attempt(seconds: float | None) -> bool:
        return seconds is None or _is_done(future)

    # A future from native code, such as RPC's, is completed by a thread that dryrank can't see.
    if not _is_done(future) and (rank.in_flight or type(future) is not torch._C.Future):
        _wake_when_done(future)
        wait(Awaited(id(future), "in Future.wait()", owner=future), attempt, None)
    if rank.has_had_threads:
        rank.thread.part(Ordering).may_have_polled()


def _done(done: Callable[[Any], bool], future: Any) -> bool:
    rank = driving()
    if rank and not done(future) and (rank.in_flight or rank.threads):
        rank.thread.part(PendingFutures).poll()
    return done(future)


def install(patches: Patches) -> None:
    patches.wrap(torch.autograd, "_engine_run_backward", _run_backward)
    patches.wrap(torch._C.Future, "wait", _wait)
    patches.wrap(torch._C, "wait", _wait)  # torch.jit.wait
    patches.wrap(torch._C.Future, "done", _done)

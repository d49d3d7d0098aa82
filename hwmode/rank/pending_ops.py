"""Learning when a real operation ends, without changing when it does.

Work is polled. A callback on its future would need the GIL on the backend's thread, and a
destructor that holds the GIL may be waiting for that thread.
"""

from __future__ import annotations

import contextlib
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from emulator.c10d.tensors.races import RaceWatcher, Watch
from emulator.client.blocking import run_in_place
from emulator.client.cpu_groups import waited_twice
from emulator.client.handles import WhenOver
from emulator.client.pending_ops import GroupState
from emulator.model.operations import POINT_TO_POINT, OpKind
from emulator.model.source import CallSite
from emulator.model.trace.rank_events import UnobservedError
from emulator.runtime.call_sites import capture_site
from hwmode.rank.probes import Probe, host_probe, stream_probe
from hwmode.rank.recording import RecordingRank, real_sleep
from hwmode.record import entries

_POLL_EVERY = 0.001


class RealOp:
    """One call of the program's. Gloo may make several entries of the trace of it."""

    def __init__(
        self,
        rank: RecordingRank,
        deferred_errors: dict[RealOp, BaseException],
        group: GroupState,
        kind: OpKind,
        site: CallSite,
    ) -> None:
        self.group, self.kind, self.site = group, kind, site
        self.thread = threading.get_ident()
        self.ids: list[int] = []
        self.seq = 0
        self.is_observed = self.has_ended = False
        self.error: str | None = None
        self.probe: Probe | None = None
        self.ends_in_wait = False  # there is no way to poll it
        self.watch: Watch | None = None
        self.actions: list[WhenOver] = []
        self.before_done: list[Callable[[], None]] = []  # never called: a backend gives no warning
        self._rank, self._deferred_errors = rank, deferred_errors
        self._ending = threading.RLock()

    @property
    def done(self) -> bool:
        """Polls first. If another thread is recording the end, this waits for it."""
        with self._ending:
            try:
                is_over = self.probe is not None and self.probe()
            except RuntimeError as error:
                self.end(str(error))
            else:
                if is_over:
                    self.end()
            return self.has_ended

    def is_unlocked(self) -> bool:
        """Two threads that each end one operation and poll the other's would deadlock."""
        if is_free := self._ending.acquire(blocking=False):
            self._ending.release()
        return is_free

    def end(self, error: str | None = None, source: int | None = None) -> None:
        with self._ending:
            if not self.has_ended:
                self.error, self.has_ended, self.probe = error, True, None
                for op in self.ids:
                    self._rank.record(entries.OpEnded(op, error, source))
                self._run_actions()

    def when_over(self, action: WhenOver) -> None:
        with self._ending:
            self.actions.append(action)
            if self.has_ended:
                self._run_actions()

    def _run_actions(self) -> None:
        while self.actions:
            try:
                run_in_place(self.actions.pop(0)(self.error is None))
            except BaseException as error:
                self._deferred_errors[self] = error


class _WorkForCpp(dist.Work):
    """Wraps a Work that ends only in wait(), so that a wait() from C++ is seen too."""

    def __init__(self, work: dist.Work) -> None:
        super().__init__()
        self._work: dist.Work | None = work

    def wait(self, timeout: timedelta | None = None) -> bool:
        if self._work is not None:
            self._work.wait(timeout) if timeout else self._work.wait()
            self._work = None  # which frees its tensors
        return True

    def is_completed(self) -> bool:
        return self._work is None or self._work.is_completed()


class RealOps:
    """A rank's operations in flight, and the thread that polls them."""

    def __init__(self, rank: RecordingRank) -> None:
        self._rank = rank
        self._by_work: weakref.WeakKeyDictionary[dist.Work, list[RealOp]]
        self._by_work = weakref.WeakKeyDictionary()
        self._kept: list[_WorkForCpp] = []  # C++ holds these without keeping them alive
        self._polled: dict[RealOp, None] = {}
        self._failed: list[RealOp] = []
        self._has_work = threading.Event()
        self.batches: dict[GroupState, list[RealOp]] = {}  # between start and end of coalescing
        # Raised by faults after an operation, on whichever thread happened to see its end.
        self.deferred_errors: dict[RealOp, BaseException] = {}
        threading.Thread(target=self._keep_polling, name="dryrank", daemon=True).start()

    def track(self, ops: list[RealOp], work: dist.Work | None, gpu: int | None) -> Any:
        """Returns the Work for the program. `gpu` is given for operations on its streams."""
        if work is not None:
            self._by_work[work] = ops
        kind, group = ops[0].kind, ops[0].group
        probe = host_probe(kind, work) if gpu is None else stream_probe(group, work, gpu)
        for op in ops:
            op.probe, op.ends_in_wait = probe, probe is None
            if probe is not None:
                self._polled[op] = None
                self._has_work.set()
        is_for_cpp = kind not in POINT_TO_POINT and ops[0].site.api is None
        if work is not None and probe is None and is_for_cpp:
            self._kept.append(_WorkForCpp(work))
            return self._kept[-1]
        return work

    def poll(self, thread: int | None = None) -> None:
        """Polls one thread's operations, or all. Whoever sees an end runs the faults after it."""
        for op in list(self._polled):
            if thread not in (None, op.thread):
                continue
            # Of two threads that see the end, only the one that removes the entry goes on.
            is_mine = op.is_unlocked() and op.done and self._polled.pop(op, False) is None
            if is_mine and op.error:
                self._failed.append(op)

    def _keep_polling(self) -> None:
        while self._has_work.wait():
            self._has_work.clear()
            while self._polled:
                real_sleep(_POLL_EVERY)
                self.poll()

    def around_wait(
        self, real: Callable[..., bool], work: dist.Work, /, *args: Any, **kwargs: Any
    ) -> bool:
        rank, ops = self._rank, self._by_work.get(work, [])
        rank.in_hand = None  # a Work keeps its group's connections open
        args = tuple(map(rank.scaled, args))
        kwargs = {name: rank.scaled(value) for name, value in kwargs.items()}
        with self._record_a_wait(ops[0]) if ops else contextlib.nullcontext():
            try:
                answer = real(work, *args, **kwargs)
            except RuntimeError as error:
                self._after_wait(ops, work, str(error))
                raise
            self._after_wait(ops, work, None)
        if not rank.is_in_a_fork:
            self.raise_any_deferred_error(ops)
        return answer

    def raise_any_deferred_error(self, awaited: Sequence[RealOp] = ()) -> None:
        """An error is for the thread that made the call, or for one that has waited for it."""
        for op in list(self.deferred_errors):
            is_for_this_thread = op.thread == threading.get_ident() or op in awaited
            if is_for_this_thread and (error := self.deferred_errors.pop(op, None)) is not None:
                raise error

    def _record_a_wait(self, op: RealOp) -> contextlib.AbstractContextManager[None]:
        site = site if (site := capture_site()).frames else op.site
        if not op.has_ended:
            return self._rank.blocked(entries.WaitForOp(op.ids[0], site))
        if op.ends_in_wait and op.kind in POINT_TO_POINT and not op.error:
            self._rank.tell(waited_twice(op.kind, op.site, site))
        return contextlib.nullcontext()

    def _after_wait(self, ops: list[RealOp], work: dist.Work, error: str | None) -> None:
        for op in ops:
            if op.ends_in_wait:
                has_source = op.kind is OpKind.RECV and error is None
                op.end(error, _source(work) if has_source else None)
            elif op.actions and error is None:
                self.wait_until_done(op)  # on a GPU, wait() has only ordered the stream
            self.observe(op)
            if op.kind is OpKind.BARRIER:
                self._rank.part(RaceWatcher).release_group(op.group)

    def observe(self, op: RealOp, through_a_future: bool = False) -> None:
        """The program knows of the operation's end, or will before it uses the tensors."""
        if op.done or through_a_future:
            op.is_observed = True
            if (watch := op.watch) is not None:
                self._rank.part(RaceWatcher).release(watch)
                op.watch = None

    def around_query(self, real: Callable[[dist.Work], Any], work: dist.Work) -> Any:
        """Wraps is_completed(), and get_future(), whose callbacks may use the tensors."""
        answer = real(work)
        if answer is not False:
            for op in self._by_work.get(work, []):
                self.observe(op, through_a_future=answer is not True)
        return answer

    def wait_until_done(self, op: RealOp) -> None:
        if op.probe is not None and not op.done:
            with self._rank.blocked(entries.WaitForOp(op.ids[0], op.site)):
                while not op.done:
                    real_sleep(_POLL_EVERY)

    def finish(self) -> None:
        """Waits for what is in flight, as a backend does before its process exits.

        The threads that are still running are daemons, whose calls do not hold up the exit.
        """
        daemons = sys._current_frames().keys() - {threading.get_ident()}
        for op in list(self._polled):
            if op.thread not in daemons:
                self.wait_until_done(op)
        self.poll()
        for op in self._failed:
            if not op.is_observed and op.site.via is None and op.thread not in daemons:
                self._rank.tell(UnobservedError(op.group.id, op.seq))
        unraised = list(self.deferred_errors)
        self.raise_any_deferred_error([op for op in unraised if op.thread not in daemons])


def _source(work: dist.Work) -> int | None:
    with contextlib.suppress(RuntimeError):
        return int(work._source_rank())
    return None

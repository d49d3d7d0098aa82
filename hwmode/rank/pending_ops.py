"""Learning when a real operation ends, without changing when it does.

Work is polled. A callback on its future would need the GIL on the backend's thread, and a
destructor that holds the GIL may be waiting for that thread.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from emulator.c10d.pending_ops import GroupState, waited_twice
from emulator.c10d.races import Races, Watch
from emulator.model.operations import POINT_TO_POINT, Kind
from emulator.model.source import Site
from emulator.model.trace.records import UnobservedError
from emulator.runtime.call_sites import capture_site
from emulator.runtime.rank import driving
from hwmode.rank.real_rank import RealRank, real_sleep
from hwmode.record import entries

_POLL_EVERY = 0.001
# Not through the seam, which takes a call of these for the program's.
_get_future, _is_completed = dist.Work.get_future, dist.Work.is_completed

Probe = Callable[[], bool]  # whether it is over; raises its error


class Flight:
    """One call of the program's. Gloo may make several operations of it."""

    def __init__(self, rank: RealRank, group: GroupState, kind: Kind, site: Site) -> None:
        self.group, self.kind, self.site = group, kind, site
        self.ops: list[int] = []
        self.seq = 0
        self.is_heeded = self.has_landed = False
        self.error: str | None = None
        self.probe: Probe | None = None
        self.ends_in_wait = False  # nothing but wait() tells
        self.watch: Watch | None = None
        self.actions: list[Callable[[bool], None]] = []
        self.before_landing: list[Callable[[], None]] = []  # the backend lands it unannounced
        self._rank = rank
        self._landing = threading.RLock()

    @property
    def done(self) -> bool:
        """Looks first. If another thread is landing it, this waits until that is through."""
        with self._landing:
            try:
                is_over = self.probe is not None and self.probe()
            except RuntimeError as error:
                self.land(str(error))
            else:
                if is_over:
                    self.land()
            return self.has_landed

    def is_unattended(self) -> bool:
        """Two threads that each land one flight and look at the other's would deadlock."""
        if is_free := self._landing.acquire(blocking=False):
            self._landing.release()
        return is_free

    def land(self, error: str | None = None, source: int | None = None) -> None:
        with self._landing:
            if not self.has_landed:
                self.error, self.has_landed, self.probe = error, True, None
                for op in self.ops:
                    self._rank.pipe.tell(entries.OpEnded(op, error, source))
                self._act()

    def when_over(self, action: Callable[[bool], None]) -> None:
        with self._landing:
            self.actions.append(action)
            if self.has_landed:
                self._act()

    def _act(self) -> None:
        while self.actions:
            try:
                self.actions.pop(0)(self.error is None)
            except BaseException as error:
                self._rank.overdue_error = error


class _Observed(dist.Work):
    """For a Work that ends only in wait(), where C++ may be the one to call that."""

    def __init__(self, work: dist.Work) -> None:
        super().__init__()
        self._work: dist.Work | None = work

    def wait(self, timeout: timedelta | None = None) -> bool:
        if self._work is not None:
            self._work.wait(*[timeout] if timeout else ())
            self._work = None  # and with it the tensors
        return True

    def is_completed(self) -> bool:
        return self._work is None or self._work.is_completed()


class Flights:
    def __init__(self, rank: RealRank) -> None:
        self._rank = rank
        self._by_work: weakref.WeakKeyDictionary[dist.Work, list[Flight]]
        self._by_work = weakref.WeakKeyDictionary()
        self._observed: list[_Observed] = []  # C++ holds them without keeping them alive
        self._polled: dict[Flight, None] = {}
        self._failed: list[Flight] = []
        self._has_work = threading.Event()
        threading.Thread(target=self._keep_polling, name="dryrank", daemon=True).start()

    def follow(self, flights: list[Flight], work: dist.Work | None, gpu: int | None) -> Any:
        """Returns the Work for the program. `gpu` is given for operations on its streams."""
        if work is not None:
            self._by_work[work] = flights
        probe = _on_the_host(flights[0], work) if gpu is None else _on_a_stream(work, gpu)
        for flight in flights:
            flight.probe, flight.ends_in_wait = probe, probe is None
            if probe is not None:
                self._polled[flight] = None
                self._has_work.set()
        is_for_cpp = flights[0].kind not in POINT_TO_POINT and flights[0].site.api is None
        if work is not None and probe is None and is_for_cpp:
            self._observed.append(_Observed(work))
            return self._observed[-1]
        return work

    def sweep(self) -> None:
        for flight in list(self._polled):
            if flight.is_unattended() and flight.done and self._polled.pop(flight, 0) is None:
                self._failed += [flight] * bool(flight.error)

    def _keep_polling(self) -> None:
        while self._has_work.wait():
            self._has_work.clear()
            while self._polled:
                real_sleep(_POLL_EVERY)
                self.sweep()

    def wait(
        self, real: Callable[..., bool], work: dist.Work, /, *args: Any, **kwargs: Any
    ) -> bool:
        rank, flights = self._rank, self._by_work.get(work, [])
        rank.in_hand = None  # a Work keeps its group's connections open
        args = tuple(map(rank.scaled, args))
        kwargs = {name: rank.scaled(value) for name, value in kwargs.items()}
        with contextlib.ExitStack() as stack:
            for flight in flights[:1]:
                site = site if (site := capture_site()).frames else flight.site
                if not flight.has_landed:
                    stack.enter_context(rank.blocked(entries.WaitForOp(flight.ops[0], site)))
                elif flight.ends_in_wait and flight.kind in POINT_TO_POINT and not flight.error:
                    rank.tell(waited_twice(flight.kind, flight.site, site))
            try:
                answer = real(work, *args, **kwargs)
            except RuntimeError as error:
                self._settle(flights, work, str(error))
                raise
            self._settle(flights, work, None)
        if driving():
            rank.raise_what_is_overdue()
        return answer

    def _settle(self, flights: list[Flight], work: dist.Work, error: str | None) -> None:
        for flight in flights:
            if flight.ends_in_wait:
                has_source = flight.kind is Kind.RECV and error is None
                flight.land(error, _source(work) if has_source else None)
            elif flight.actions and error is None:
                self.see_through(flight)  # on a GPU, wait() has only ordered the stream
            self.heed(flight)
            if flight.kind is Kind.BARRIER:
                self._rank.part(Races).release_group(flight.group)

    def heed(self, flight: Flight, is_handed_over: bool = False) -> None:
        if flight.done or is_handed_over:
            flight.is_heeded = True
            if flight.watch is not None:
                self._rank.part(Races).release(flight.watch)
                flight.watch = None

    def look(self, real: Callable[[dist.Work], Any], work: dist.Work) -> Any:
        """Around is_completed(), and get_future(), whose callbacks may use the tensors."""
        answer = real(work)
        for flight in self._by_work.get(work, []) if answer is not False else ():
            self.heed(flight, is_handed_over=answer is not True)
        return answer

    def see_through(self, flight: Flight) -> None:
        if flight.probe is not None and not flight.done:
            with self._rank.blocked(entries.WaitForOp(flight.ops[0], flight.site)):
                while not flight.done:
                    real_sleep(_POLL_EVERY)

    def finish(self) -> None:
        """As a backend does before its process exits."""
        for flight in list(self._polled):
            self.see_through(flight)
        self.sweep()
        for flight in self._failed:
            if not flight.is_heeded and flight.site.via is None:
                self._rank.tell(UnobservedError(flight.group.id, flight.seq))
        self._rank.raise_what_is_overdue()


def _source(work: dist.Work) -> int | None:
    with contextlib.suppress(RuntimeError):
        return int(work._source_rank())
    return None


def _on_the_host(flight: Flight, work: dist.Work | None) -> Probe | None:
    if work is None:
        return lambda: True
    if flight.kind not in POINT_TO_POINT:
        with contextlib.suppress(RuntimeError):
            return functools.partial(_has_its_value, _get_future(work))
    return None


def _has_its_value(future: Any) -> bool:
    if is_done := bool(future.done()):
        future.value()
    return is_done


def _on_a_stream(work: dist.Work | None, gpu: int) -> Probe:
    """There a future is complete once the operation is queued, and a blocking call has no Work."""
    if torch.cuda.is_current_stream_capturing():
        return lambda: True
    if work is not None:
        return functools.partial(_is_completed, work)
    event = torch.cuda.Event()
    event.record(torch.cuda.current_stream(gpu))
    return event.query

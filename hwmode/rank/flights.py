"""Learning when a real operation ends, without changing when it does."""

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

from emulator.intercept.flights import GroupState
from emulator.intercept.races import Races, Watch
from emulator.intercept.rank import driving
from emulator.intercept.sites import capture_site
from emulator.trace.operations import POINT_TO_POINT, Kind
from emulator.trace.records import Unheeded
from emulator.trace.source import Site
from hwmode.rank.real_rank import RealRank, real_sleep
from hwmode.record import entries

_POLL_EVERY = 0.001
# Not through the seam, which takes a call of these for the program's.
_get_future, _is_completed = dist.Work.get_future, dist.Work.is_completed


class Flight:
    """One call of the program's. Gloo may make several operations of it."""

    def __init__(self, rank: RealRank, group: GroupState, kind: Kind, site: Site) -> None:
        self.group, self.kind, self.site = group, kind, site
        self.ops: list[int] = []
        self.seq = 0
        self.done = self.is_heeded = False
        self.error: str | None = None
        self.ends_in_wait = False  # nothing but wait() tells
        self.watch: Watch | None = None
        self.before_landing: list[Callable[[], None]] = []  # the backend lands it unannounced
        self._rank = rank
        self._actions: list[Callable[[bool], None]] = []
        self.landing = threading.RLock()

    def land(self, error: str | None = None, source: int | None = None) -> None:
        """On whichever thread finds out."""
        with self.landing:
            if self.done:
                return
            self.error, self.done = error, True
            for op in self.ops:
                self._rank.pipe.tell(entries.Ends(op, error, source))
            while self._actions:
                self._act(self._actions.pop(0))

    def when_over(self, action: Callable[[bool], None]) -> None:
        with self.landing:
            self._act(action) if self.done else self._actions.append(action)

    def _act(self, action: Callable[[bool], None]) -> None:
        try:
            action(self.error is None)
        except BaseException as error:
            self._rank.overdue_error = error


class _Observed(dist.Work):
    """For a Work that ends only in wait(), where C++ may be the one to call that."""

    def __init__(self, work: dist.Work, wait: Callable[..., bool]) -> None:
        super().__init__()
        self._work: dist.Work | None = work
        self._wait = wait

    def wait(self, timeout: timedelta | None = None) -> bool:
        if self._work is not None:
            self._wait(self._work, *[timeout] if timeout else ())
            self._work = None  # and with it the tensors
        return True

    def is_completed(self) -> bool:
        return self._work is None or self._work.is_completed()


class Flights:
    def __init__(self, rank: RealRank) -> None:
        self._rank = rank
        self._by_work: weakref.WeakKeyDictionary[dist.Work, list[Flight]]
        self._by_work = weakref.WeakKeyDictionary()
        self._unsettled: list[Flight] = []  # collectives that are in flight, or failed unheeded
        self._observed: list[_Observed] = []  # C++ holds them without keeping them alive
        self._polled: list[tuple[Callable[[], bool], Flight]] = []
        self._poller: threading.Thread | None = None

    def follow(self, flights: list[Flight], work: dist.Work | None, on_stream: bool) -> Any:
        """Returns the Work for the program."""
        if work is not None:
            self._by_work[work] = flights
        if on_stream:
            is_over = _stream_marker() if work is None else functools.partial(_is_completed, work)
            for flight in flights:
                self.poll(is_over, flight)
        else:
            (flight,) = flights
            if work is None:
                flight.land()
            elif not self._follow_the_future(flight, work):
                flight.ends_in_wait = True
                if flight.kind not in POINT_TO_POINT and flight.site.api is None:
                    self._observed.append(_Observed(work, dist.Work.wait))
                    return self._observed[-1]
        return work

    def _follow_the_future(self, flight: Flight, work: dist.Work) -> bool:
        def land(future: Any) -> None:
            try:
                future.value()
            except Exception as error:
                flight.land(str(error))
            else:
                flight.land()

        if flight.kind in POINT_TO_POINT:
            return False
        try:
            future = _get_future(work)
        except RuntimeError:
            return False
        self._unsettled = [it for it in self._unsettled if not it.done or it.error] + [flight]
        future.add_done_callback(land)
        return True

    def poll(self, is_over: Callable[[], bool], flight: Flight) -> None:
        """On a GPU a future is complete as soon as the operation is queued."""
        self._polled.append((is_over, flight))
        if self._poller is None:
            self._poller = threading.Thread(target=self._keep_polling, name="dryrank", daemon=True)
            self._poller.start()

    def _keep_polling(self) -> None:
        while True:
            real_sleep(_POLL_EVERY)
            for entry in self._polled.copy():
                is_over, flight = entry
                try:
                    if is_over():
                        flight.land()
                except RuntimeError as error:
                    flight.land(str(error))
                if flight.done:
                    self._polled.remove(entry)

    def wait(
        self, real: Callable[..., bool], work: dist.Work, /, *args: Any, **kwargs: Any
    ) -> bool:
        rank, flights = self._rank, self._by_work.get(work, [])
        rank.in_hand = None  # a Work keeps its group's connections open
        args = tuple(map(rank.scaled, args))
        kwargs = {name: rank.scaled(value) for name, value in kwargs.items()}
        pending = next((flight for flight in flights if not flight.done), None)
        with contextlib.ExitStack() as stack:
            if pending is not None:
                site = capture_site()
                block = entries.Awaits(pending.ops[0], site if site.frames else pending.site)
                stack.enter_context(rank.blocked(block))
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
        races = self._rank.part(Races)
        for flight in flights:
            if flight.ends_in_wait:
                has_source = flight.kind is Kind.RECV and error is None
                flight.land(error, _source(work) if has_source else None)
            self.heed(flight)
            if flight.kind is Kind.BARRIER:
                races.release_group(flight.group)

    def heed(self, flight: Flight) -> None:
        flight.is_heeded |= flight.done
        if flight.done and flight.watch is not None:
            self._rank.part(Races).release(flight.watch)
            flight.watch = None

    def look(self, real: Callable[[dist.Work], Any], work: dist.Work) -> Any:
        """Around the methods by which the program can learn of the end without waiting."""
        answer = real(work)
        for flight in self._by_work.get(work, []):
            if isinstance(answer, bool):
                self.heed(flight)
            else:  # it holds the future, whose callbacks may use the tensors
                flight.is_heeded = True
                if flight.watch is not None:
                    self._rank.part(Races).release(flight.watch)
        return answer

    def see_through(self, flight: Flight, work: dist.Work | None = None) -> None:
        if flight.ends_in_wait and work is not None:
            work.wait()
        if not flight.done:
            with self._rank.blocked(entries.Awaits(flight.ops[0], flight.site)):
                while not flight.done:
                    real_sleep(_POLL_EVERY)
        with flight.landing:  # until its actions have run
            pass

    def finish(self) -> None:
        """As a backend does before its process exits."""
        for flight in [*self._unsettled, *(flight for _, flight in self._polled)]:
            self.see_through(flight)
            if flight.error and not flight.is_heeded and flight.site.via is None:
                self._rank.tell(Unheeded(flight.group.id, flight.seq))
        self._rank.raise_what_is_overdue()


def _source(work: dist.Work) -> int | None:
    with contextlib.suppress(RuntimeError):
        return int(work._source_rank())
    return None


def _stream_marker() -> Callable[[], bool]:
    """A blocking NCCL call has no Work: it is over when the caller's stream has got past it."""
    if torch.cuda.is_current_stream_capturing():
        return lambda: True
    event = torch.cuda.Event()
    event.record()
    return event.query

"""Finding waits that would have timed out, if computation took the time that it took here.

Each rank has a lag: the processor time by which a real rank would be behind its virtual clock. A
rank that waits for another takes over the other's lag, if that is larger. None of this moves
virtual time or enters the digest.
"""

from __future__ import annotations

from collections import OrderedDict, defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from emulator.model.operations import POINT_TO_POINT
from emulator.model.source import Site
from emulator.model.trace.records import Call, Trace, UnevenWork
from emulator.model.units import MILLISECOND

# Less than this is within what a collection of garbage, or a kernel's first use, can take.
_NOISE = 500 * MILLISECOND
_MOST_ARRIVALS = 100_000


class _Arrival(NamedTuple):
    lag: int
    rank: int
    site: Site


@dataclass
class _Load:
    lag: int = 0
    met_at: int = 0  # the lag at the end of its last wait
    pending: list[tuple[Call, int, int]] = field(default_factory=list)  # with lag and timeout


class Workloads:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._loads: defaultdict[int, _Load] = defaultdict(_Load)
        self._latest: OrderedDict[Hashable, _Arrival] = OrderedDict()  # by what ranks meet in

    def add(self, rank: int, processor_time: int) -> None:
        self.review(rank).lag += processor_time

    def post(self, call: Call, timeout: int) -> None:
        load = self._loads[call.rank]
        if len(load.pending) & (len(load.pending) - 1) == 0:  # seldom, if many are in flight
            self.review(call.rank)
        load.pending.append((call, load.lag, timeout))
        if load.lag:
            is_message = call.signature.kind in POINT_TO_POINT
            self._note(call if is_message else (call.group, call.seq), call.rank, call.site)

    def arrive(self, rank: int, keys: Iterable[Hashable], site: Site) -> None:
        """At a rendezvous, or with a write to a store."""
        if self.review(rank).lag:
            for key in keys:
                self._note(key, rank, site)

    def leave(self, rank: int, keys: Iterable[Hashable], site: Site, timeout: int) -> None:
        for key in keys if self._latest else ():
            self._catch_up(rank, self._loads[rank].lag, key, site, timeout)

    def review(self, rank: int) -> _Load:
        """Takes account of the rank's calls that have ended."""
        load = self._loads[rank]
        for call, lag, timeout in load.pending if self._latest else ():
            if call.ended is not None and not (call.error or call.was_buffered):
                key = call.partner or (call.group, call.seq)
                # Gloo times a message from the wait for it, and all else from its start.
                is_timed_from_the_wait = call.partner and call.group.backend == "gloo"
                self._catch_up(
                    rank, load.lag if is_timed_from_the_wait else lag, key, call.site, timeout
                )
        load.pending = [it for it in load.pending if it[0].ended is None]
        return load

    def _note(self, key: Hashable, rank: int, site: Site) -> None:
        lag = self._loads[rank].lag
        if key not in self._latest or self._latest[key].lag < lag:
            self._latest[key] = _Arrival(lag, rank, site)
        if len(self._latest) > _MOST_ARRIVALS:
            self._latest.popitem(last=False)

    def _catch_up(self, rank: int, lag: int, key: Hashable, site: Site, timeout: int) -> None:
        if (latest := self._latest.get(key)) is None:
            return
        load = self._loads[rank]
        if timeout and latest.lag - lag > max(timeout, _NOISE) and not self._trace.uneven_work:
            since = min(load.met_at, lag)
            self._trace.uneven_work = UnevenWork(
                latest.rank, latest.lag - since, latest.site, rank, lag - since, site, timeout
            )
        load.lag = max(load.lag, latest.lag)
        load.met_at = max(lag, latest.lag)

"""Finding waits that would have timed out, if computation took the time that it took here.

Each rank has a lag: the processor time by which a real rank would be behind its virtual clock. A
rank that waits for another takes over the other's lag, if that is larger. None of this moves
virtual time or enters the digest.
"""

from __future__ import annotations

from collections import OrderedDict, defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from emulator.model.operations import POINT_TO_POINT
from emulator.model.source import CallSite
from emulator.model.trace.calls import Call
from emulator.model.trace.trace import Trace
from emulator.model.trace.waits import UnevenWork
from emulator.model.units import MILLISECOND

# Less than this is within what a collection of garbage, or a kernel's first use, can take.
_NOISE = 500 * MILLISECOND
_MOST_ARRIVALS = 100_000


class _LaggedArrival(NamedTuple):
    lag: int
    rank: int
    site: CallSite


@dataclass
class _RankLag:
    lag: int = 0
    met_at: int = 0  # the lag at the end of its last wait


def _key_of(call: Call) -> Hashable:
    """A collective's members share a key. It is not the call itself, which must not be kept."""
    owner = call.rank if call.signature.kind in POINT_TO_POINT else None
    return call.group, call.seq, owner


class Workloads:
    def __init__(self, trace: Trace) -> None:
        self.has_lag = False  # until a rank has some, calls need not be reported
        self._trace = trace
        self._lags: defaultdict[int, _RankLag] = defaultdict(_RankLag)
        self._latest: OrderedDict[Hashable, _LaggedArrival] = OrderedDict()  # by collective or key

    def add(self, rank: int, processor_time: int) -> None:
        self.has_lag = True
        self._lags[rank].lag += processor_time

    def post(self, call: Call) -> int:
        """Returns the rank's lag, which `end` needs."""
        if lag := self._lags[call.rank].lag:
            self._record_arrival(_key_of(call), call.rank, call.site)
        return lag

    def end(self, call: Call, lag_at_post: int, timeout: int) -> None:
        if not (call.error or call.was_buffered):
            is_from_wait = call.partner and call.group.traits.times_messages_from_wait
            lag = self._lags[call.rank].lag if is_from_wait else lag_at_post
            self._catch_up(call.rank, lag, _key_of(call.partner or call), call.site, timeout)

    def arrive(self, rank: int, keys: Iterable[Hashable], site: CallSite) -> None:
        """The rank joins a group, or writes to a store, under these keys."""
        if self.has_lag and self._lags[rank].lag:
            for key in keys:
                self._record_arrival(key, rank, site)

    def leave(self, rank: int, keys: Iterable[Hashable], site: CallSite, timeout: int) -> None:
        """The rank has waited for whoever arrived under these keys."""
        for key in keys if self.has_lag else ():
            self._catch_up(rank, self._lags[rank].lag, key, site, timeout)

    def _record_arrival(self, key: Hashable, rank: int, site: CallSite) -> None:
        lag = self._lags[rank].lag
        if key not in self._latest or self._latest[key].lag < lag:
            self._latest[key] = _LaggedArrival(lag, rank, site)
        if len(self._latest) > _MOST_ARRIVALS:
            self._latest.popitem(last=False)

    def _catch_up(self, rank: int, lag: int, key: Hashable, site: CallSite, timeout: int) -> None:
        if (latest := self._latest.get(key)) is None:
            return
        own = self._lags[rank]
        if timeout and latest.lag - lag > max(timeout, _NOISE) and not self._trace.uneven_work:
            since = min(own.met_at, lag)
            self._trace.uneven_work = UnevenWork(
                latest.rank, latest.lag - since, latest.site, rank, lag - since, site, timeout
            )
        own.lag = max(own.lag, latest.lag)
        own.met_at = max(lag, latest.lag)

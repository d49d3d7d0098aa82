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
    # Ended, and not yet counted. By the operation's id: its partner's key, its site and timeout.
    messages: dict[int, tuple[Hashable, CallSite, int]] = field(default_factory=dict)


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
        self.count_messages(rank).lag += processor_time

    def post(self, call: Call) -> int:
        """Returns the rank's lag, which `end` needs."""
        if lag := self.count_messages(call.rank).lag:
            self._record_arrival(_key_of(call), call.rank, call.site)
        return lag

    def end(self, op: int, call: Call, lag_at_post: int, timeout: int) -> None:
        if call.error or call.was_buffered:
            return
        key = _key_of(call.partner or call)
        if call.partner and call.group.traits.times_messages_from_wait:
            self._lags[call.rank].messages[op] = key, call.site, timeout
        else:
            self._catch_up(call.rank, lag_at_post, key, call.site, timeout)

    def arrive(self, rank: int, keys: Iterable[Hashable], site: CallSite) -> None:
        """The rank joins a group, or writes to a store, under these keys."""
        if self.has_lag and self.count_messages(rank).lag:
            for key in keys:
                self._record_arrival(key, rank, site)

    def leave(self, rank: int, keys: Iterable[Hashable], site: CallSite, timeout: int) -> None:
        """The rank has waited for whoever arrived under these keys."""
        for key in keys if self.has_lag else ():
            self._catch_up(rank, self.count_messages(rank).lag, key, site, timeout)

    def count_messages(self, rank: int) -> _RankLag:
        """Counts the messages whose timeouts start at their waits, once the rank has gone on.

        The engine does not see every wait, so it takes them to be in the order of the calls.
        """
        own = self._lags[rank]
        if own.messages:
            for op in sorted(own.messages):
                self._catch_up(rank, own.lag, *own.messages[op])
            own.messages.clear()
        return own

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

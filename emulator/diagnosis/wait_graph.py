"""The wait-for graph at the moment when a wait failed."""

from __future__ import annotations

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from typing import NamedTuple

from emulator.backends.gloo import rules as gloo
from emulator.diagnosis.history import History
from emulator.model.faults.fault import ON_THE_NETWORK
from emulator.model.operations import POINT_TO_POINT, Kind
from emulator.model.trace.cycles import cycles, reached
from emulator.model.trace.records import (
    Call,
    Group,
    GroupJoin,
    KeyWait,
    Stall,
    Status,
    StoreConnect,
    Wait,
    WaitSnapshot,
)
from emulator.model.units import SECOND

# How soon after its operation fails a rank that was polling it has ended.
_PROMPTLY = 60 * SECOND
_ASLEEP = frozenset({Stall.SLEEPING, Stall.POLLING})
_AT_WORK = frozenset({Stall.SLEEPING, Stall.SPINNING, Stall.OUTSIDE, Stall.FROZEN})


class Need(NamedTuple):
    """What a wait lacks. Ranks that wait for the same thing share one."""

    key: Hashable
    absent: dict[int, int | None]  # when each came in the end, if it did
    any_will_do: bool = False


class WaitGraph:
    """Ranks point to their needs, and needs to the ranks that they lack.

    Going through the need keeps a collective at 2N edges instead of N².
    """

    def __init__(self, history: History, impasse: WaitSnapshot, failed: Iterable[Wait]) -> None:
        self._history = history
        self.time = impasse.time
        self.failed = {wait.rank: wait for wait in failed}
        self.waits = {
            rank: self._behind(wait) if wait.subject in _ASLEEP else wait
            for rank, wait in impasse.waits.items()
        } | self.failed
        self.frozen = history.frozen(self.time)
        for rank, stall in self.frozen.items():
            site = (
                stall.site if stall.site.frames or rank not in self.waits else self.waits[rank].site
            )
            self.waits[rank] = Wait(rank, Stall.FROZEN, site, stall.time)
        ends = history.trace.ends
        self._dead = {rank for rank in history.struck_down if ends[rank].time <= self.time}
        self._shared: dict[Hashable, Need] = {}
        needs = ((rank, self._need(wait)) for rank, wait in self.waits.items())
        self.needs = {rank: need for rank, need in needs if need is not None and need.absent}
        edges: dict[Hashable, Collection[Hashable]] = {r: (n.key,) for r, n in self.needs.items()}
        distinct = {need.key: need for need in self.needs.values()}
        edges.update((key, need.absent) for key, need in distinct.items())
        nodes = reached(edges, self.failed)
        # The ranks whose waits failed, and all that they wait for, however indirectly.
        self.involved = sorted(node for node in nodes if isinstance(node, int))
        self._involved_needs = [need for key, need in distinct.items() if key in nodes]

    @functools.cached_property
    def involved_waits(self) -> list[Wait]:
        return [self.waits[rank] for rank in self.involved if rank in self.waits]

    def sinks(self) -> list[int]:
        return [rank for rank in self.involved if rank not in self.needs]

    def waiting_for(self, ranks: Iterable[int]) -> list[int]:
        wanted = set(ranks)
        return self._waiting_in(
            n.key for n in self._involved_needs if not wanted.isdisjoint(n.absent)
        )

    def _waiting_in(self, keys: Iterable[Hashable]) -> list[int]:
        wanted = set(keys)
        return sorted(rank for rank, need in self.needs.items() if need.key in wanted)

    def subjects_behind(self) -> Iterator[Call | GroupJoin]:
        """What is awaited by the ranks involved, and by all that wait for those in their turn."""
        edges: defaultdict[Hashable, list[Hashable]] = defaultdict(list)
        for rank, need in self.needs.items():
            for other in () if need.key in edges else need.absent:
                edges[other].append(need.key)
            edges[need.key].append(rank)
        for rank in self.waits.keys() & reached(edges, self.involved):
            if isinstance(subject := self.waits[rank].subject, Call | GroupJoin):
                yield subject

    def arrivals(self) -> dict[int, int]:
        """The ranks that came after all, and when."""
        needs = self._involved_needs
        return {r: time for need in needs for r, time in need.absent.items() if time is not None}

    def deadlocked(self) -> list[int]:
        """The ranks on a cycle, with those that wait in the same operations."""
        needs = self.needs
        edges = {
            need.key: [needs[rank].key for rank in need.absent if rank in needs]
            for need in self._involved_needs
            if not need.any_will_do or all(rank in needs for rank in need.absent)
        }
        return self._waiting_in(key for cycle in cycles(edges) for key in cycle)

    def _behind(self, wait: Wait) -> Wait:
        """A rank that sleeps until its own operation fails is polling that operation."""
        later = [f for f in self._history.failures[wait.rank] if f.impasse.time >= self.time]
        call = later[0].wait.subject if later else None
        if isinstance(call, Call) and call.posted <= self.time:
            until, calls = later[0].impasse.time, self._history.calls[wait.rank]
            end = self._history.trace.ends[wait.rank].time
            if end <= until + _PROMPTLY and not any(self.time < c.posted < until for c in calls):
                return wait._replace(subject=call)
        return wait

    def _need(self, wait: Wait) -> Need | None:
        subject = wait.subject
        if isinstance(subject, Call):
            is_message = subject.signature.kind in POINT_TO_POINT
            return self._of_message(subject) if is_message else self._of_collective(subject)
        holdup = self._history.holdup(subject, self.time)
        if holdup and holdup.fault.kind not in ON_THE_NETWORK:
            victims = holdup.victims
            return self._share((holdup,), lambda: self._lacking(victims, dict.fromkeys(victims, 0)))
        match subject:
            case GroupJoin():
                return self._of_joining(subject)
            case StoreConnect():
                return self._of_connecting(subject)
            case KeyWait(met_by=int(writer), met_at=time) if writer != wait.rank:
                return Need((subject,), {writer: time})
            case KeyWait(met_by=None):
                return self._of_the_busy(wait.rank)
        return None

    def _of_the_busy(self, waiter: int) -> Need | None:
        """Nobody did what it waits for, but a rank that was ended at work might have."""
        need = self._share(("busy",), lambda: dict.fromkeys(self._ended_at_work()))
        return None if waiter in need.absent else need

    def _ended_at_work(self) -> Iterator[int]:
        for rank, end in self._history.unfinished.items():
            if end.wait is not None and end.wait.subject is Stall.OVERDUE:
                yield rank
            elif end.status is Status.KILLED and rank not in self._history.removed:
                is_busy = end.wait is None or end.wait.subject in _AT_WORK or self._goes_on(rank)
                if is_busy and rank not in self.failed:
                    yield rank

    def _goes_on(self, rank: int) -> bool:
        """Whether an operation of the rank's has gone through since."""
        calls = self._history.calls[rank]
        return any(call.error is None and (call.ended or 0) > self.time for call in calls)

    def _share(self, key: Hashable, absent: Callable[[], dict[int, int | None]]) -> Need:
        if key not in self._shared:
            self._shared[key] = Need(key, absent())
        return self._shared[key]

    def _lacking(self, ranks: Iterable[int], came: dict[int, int]) -> dict[int, int | None]:
        """A rank that has come is no help while it is frozen, or once it is dead."""
        lacking: dict[int, int | None] = {}
        for rank in ranks:
            awake = self.frozen[rank].until if rank in self.frozen else 0
            time = math.inf if rank in self._dead else max(came.get(rank, math.inf), awake)
            if time > self.time:
                lacking[rank] = None if time == math.inf else int(time)
        return lacking

    def _of_collective(self, call: Call) -> Need:
        members, positions = call.group.members, None
        if call.signature.root is not None and call.group.backend == "gloo":
            positions = gloo.needs(call.signature, call.position, len(members))
        key = call.group, call.seq, None if positions is None else call.rank
        if (need := self._shared.get(key)) is None:
            calls = self._history.round_of(call)
            needed = members if positions is None else [members[p] for p in positions]
            offers = (calls[r] for r in needed if r in calls and not self._has_given_up(calls[r]))
            came = {it.rank: time for it in offers if (time := it.arrival) is not None}
            need = self._shared[key] = Need(key, self._lacking(needed, came))
        return need

    def _has_given_up(self, call: Call) -> bool:
        """Where nobody is told of a peer's failure, one that has failed is as good as absent."""
        if call.group.backend == "gloo":
            return False
        if call.ended is None:
            end = self._history.trace.ends[call.rank]
            return end.status is Status.FAILED and end.time < self.time
        return call.error is not None and call.ended < self.time

    def _of_message(self, call: Call) -> Need:
        if call.partner is not None:
            rank, time = call.partner.rank, call.partner.arrival
            return Need((call,), self._lacking([rank], {} if time is None else {rank: time}))
        group, peer = call.group, call.signature.peer
        other = Kind.RECV if call.signature.kind is Kind.SEND else Kind.SEND
        offers = [
            offer
            for theirs in (call.position, None)
            for offer in self._later_offers.get((group, other, peer, theirs), ())
            if offer.could_meet(call) and (peer is not None or offer.rank != call.rank)
        ]
        offers.sort(key=lambda offer: offer.posted, reverse=True)
        came = {offer.rank: offer.arrival or 0 for offer in offers}
        if peer is not None or came:
            peers = came if peer is None else [group.members[peer]]
            return Need((call,), self._lacking(peers, came), any_will_do=peer is None)
        # Several that would take anybody's message wait for each other, and so for the whole group.
        is_alone = self._wildcards[group] == 1
        key = call if is_alone else group, None
        if key not in self._shared:
            others = (rank for rank in group.members if rank != call.rank or not is_alone)
            self._shared[key] = Need(key, self._lacking(others, {}), any_will_do=True)
        return self._shared[key]

    @functools.cached_property
    def _later_offers(self) -> dict[Hashable, list[Call]]:
        """Unmatched messages, by their group, kind, own position (or None for any) and peer's."""
        found: defaultdict[Hashable, list[Call]] = defaultdict(list)
        for call in self._history.messages:
            if call.partner is None and (call.arrival or 0) > self.time:
                for position in (call.position, None):
                    found[call.group, call.signature.kind, position, call.signature.peer] += [call]
        return found

    @functools.cached_property
    def _wildcards(self) -> Counter[Group]:
        calls = (wait.subject for wait in self.waits.values() if isinstance(wait.subject, Call))
        receives = (it for it in calls if it.signature.kind is Kind.RECV and it.partner is None)
        return Counter(call.group for call in receives if call.signature.peer is None)

    def _of_joining(self, joining: GroupJoin) -> Need:
        def absent() -> dict[int, int | None]:
            own = joining.enrolment
            # Earlier groups of this name, since destroyed, do not count.
            alike = (
                it for it in reversed(self._history.joinings[key]) if it.group is joining.group
            )
            came = self._dialled_late() if own.is_default else {}
            came |= {other.rank: other.posted for other in alike}
            expected = own.declared or range(min(own.size, self._history.trace.world))
            return self._lacking(expected, came)

        return self._share(key := joining.enrolment.meeting, absent)

    def _dialled_late(self) -> dict[int, int]:
        """A late rank may find the store's server gone, and get no further than dialling."""
        connectings = reversed(self._history.trace.connectings)
        return {each.rank: each.posted for each in connectings if each.posted > self.time}

    def _of_connecting(self, connecting: StoreConnect) -> Need | None:
        trace, port = self._history.trace, connecting.port
        same_port = (each for each in reversed(trace.connectings) if each.port == port)
        if connecting.is_server:
            came = {each.rank: each.posted for each in same_port}
            expected = range(min(connecting.expected or 0, trace.world))
            return Need((connecting,), self._lacking(expected, came))

        def servers() -> dict[int, int | None]:
            came = {e.rank: e.posted for e in same_port if e.is_server and e.posted > self.time}
            return self._lacking(came, came)

        late = self._share(("port", port), servers).absent
        if not late:
            return self._of_the_busy(connecting.rank)
        return Need((connecting,), {r: time for r, time in late.items() if r != connecting.rank})

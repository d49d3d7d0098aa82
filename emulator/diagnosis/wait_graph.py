"""The wait-for graph at the moment when a wait failed."""

from __future__ import annotations

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from typing import NamedTuple

from emulator.backends.registry import backend_named
from emulator.diagnosis.history import History
from emulator.model.faults.fault import ON_THE_NETWORK
from emulator.model.operations import POINT_TO_POINT, OpKind
from emulator.model.trace.calls import Call, Group
from emulator.model.trace.cycles import cycles, reached
from emulator.model.trace.rendezvous import GroupJoin, KeyWait, StoreConnect
from emulator.model.trace.waits import NoProgress, RankWait, Status, WaitSnapshot
from emulator.model.units import SECOND

# A rank that was polling an operation ends within this time after the operation fails.
_POLLING_GRACE = 60 * SECOND
_ASLEEP = frozenset({NoProgress.SLEEPING, NoProgress.POLLING})
_BUSY = {NoProgress.SLEEPING, NoProgress.COMPUTING, NoProgress.SPINNING}
_BUSY |= {NoProgress.OUTSIDE, NoProgress.FROZEN}

Absent = dict[int, int | None]  # ranks, each with the time at which it arrived later, if it did


class Need(NamedTuple):
    """The ranks that a wait is missing. Ranks that wait for the same thing share one Need."""

    key: Hashable  # never an int, because ranks are nodes of the same graph
    absent: Absent
    any_will_do: bool = False


class WaitGraph:
    """Each waiting rank points to its need, and each need to the ranks that are absent.

    Going through the need gives a collective 2N edges instead of N².
    """

    def __init__(
        self, history: History, snapshot: WaitSnapshot, failed: Iterable[RankWait]
    ) -> None:
        self.history = history
        self.time = snapshot.time
        self.failed = {wait.rank: wait for wait in failed}
        self.waits = {
            rank: self._see_through_polling(wait) if wait.subject in _ASLEEP else wait
            for rank, wait in snapshot.waits.items()
        } | self.failed
        self.frozen = history.frozen(self.time)
        for rank, stall in self.frozen.items():
            wait = self.waits.get(rank)
            site = stall.site if stall.site.frames or wait is None else wait.site
            self.waits[rank] = RankWait(rank, NoProgress.FROZEN, site, stall.time)
        ends = history.trace.ends
        self._dead = {rank for rank in history.killed_by_faults if ends[rank].time <= self.time}
        self._shared: dict[Hashable, Need] = {}
        needs = ((rank, self._need_of(wait)) for rank, wait in self.waits.items())
        self.needs = {rank: need for rank, need in needs if need is not None and need.absent}
        distinct = {need.key: need for need in self.needs.values()}
        edges: dict[Hashable, Collection[Hashable]] = {}
        edges.update((rank, (need.key,)) for rank, need in self.needs.items())
        edges.update((key, need.absent) for key, need in distinct.items())
        nodes = reached(edges, self.failed)
        # The ranks whose waits failed, and all that they wait for, directly or not.
        self._involved = sorted(node for node in nodes if isinstance(node, int))
        self._involved_needs = [need for key, need in distinct.items() if key in nodes]

    @functools.cached_property
    def involved_waits(self) -> list[RankWait]:
        return [self.waits[rank] for rank in self._involved if rank in self.waits]

    def sinks(self) -> list[int]:
        """Returns the involved ranks that wait for no other rank."""
        return [rank for rank in self._involved if rank not in self.needs]

    def waiting_for(self, ranks: Iterable[int]) -> list[int]:
        wanted = set(ranks)
        return self._ranks_with_needs(
            need.key for need in self._involved_needs if not wanted.isdisjoint(need.absent)
        )

    def _ranks_with_needs(self, keys: Iterable[Hashable]) -> list[int]:
        wanted = set(keys)
        return sorted(rank for rank, need in self.needs.items() if need.key in wanted)

    def blocked_subjects(self) -> Iterator[Call | GroupJoin]:
        """Yields the calls and joins of the involved ranks, and of all that wait for those."""
        reverse_edges: defaultdict[Hashable, list[Hashable]] = defaultdict(list)
        for rank, need in self.needs.items():
            if need.key not in reverse_edges:
                for absent in need.absent:
                    reverse_edges[absent].append(need.key)
            reverse_edges[need.key].append(rank)
        for rank in self.waits.keys() & reached(reverse_edges, self._involved):
            if isinstance(subject := self.waits[rank].subject, Call | GroupJoin):
                yield subject

    def late_arrivals(self) -> dict[int, int]:
        """Returns the absent ranks that arrived after all, and when."""
        return {
            rank: time
            for need in self._involved_needs
            for rank, time in need.absent.items()
            if time is not None
        }

    def deadlocked(self) -> list[int]:
        """Returns the ranks on a cycle, with those that wait in the same operations."""
        needs = self.needs
        edges = {
            need.key: [needs[rank].key for rank in need.absent if rank in needs]
            for need in self._involved_needs
            if not need.any_will_do or all(rank in needs for rank in need.absent)
        }
        return self._ranks_with_needs(key for cycle in cycles(edges) for key in cycle)

    def _see_through_polling(self, wait: RankWait) -> RankWait:
        """A rank that sleeps until its own operation fails is really waiting for that operation."""
        failures = self.history.failures[wait.rank]
        failure = next((later for later in failures if later.snapshot.time >= self.time), None)
        if failure and isinstance(call := failure.wait.subject, Call) and call.posted <= self.time:
            until, calls = failure.snapshot.time, self.history.calls[wait.rank]
            ended_soon = self.history.trace.ends[wait.rank].time <= until + _POLLING_GRACE
            if ended_soon and not any(self.time < other.posted < until for other in calls):
                return wait._replace(subject=call)
        return wait

    def _need_of(self, wait: RankWait) -> Need | None:
        subject = wait.subject
        if isinstance(subject, Call) and subject.computes_until > self.time:
            return None  # it waits for the rank's own kernels
        if isinstance(subject, Call):
            is_message = subject.signature.kind in POINT_TO_POINT
            return self._of_message(subject) if is_message else self._of_collective(subject)
        blocker = self.history.blocking_fault(subject, self.time)
        if blocker and blocker.fault.kind not in ON_THE_NETWORK:
            victims = blocker.victims
            return self._share((blocker,), lambda: self._absent(victims, dict.fromkeys(victims, 0)))
        match subject:
            case GroupJoin():
                return self._of_group_join(subject)
            case StoreConnect():
                return self._of_store_connect(subject)
            case KeyWait(set_by=int(writer), set_at=time) if writer != wait.rank:
                return Need((subject,), {writer: time})
            case KeyWait(set_by=None):
                return self._of_busy_ranks(wait.rank)
        return None

    def _of_busy_ranks(self, waiter: int) -> Need | None:
        """No rank did what the waiter needs, but one that was stopped while busy might have."""
        need = self._share(("busy",), lambda: dict.fromkeys(self._stopped_while_busy()))
        return None if waiter in need.absent else need

    def _stopped_while_busy(self) -> Iterator[int]:
        for rank, end in self.history.unfinished.items():
            if end.wait is not None and end.wait.subject is NoProgress.OVERDUE:
                yield rank
            elif end.status is Status.KILLED and rank not in self.history.removed:
                is_busy = end.wait is None or end.wait.subject in _BUSY or self._progresses(rank)
                if is_busy and rank not in self.failed:
                    yield rank

    def _progresses(self, rank: int) -> bool:
        """Whether one of the rank's operations succeeded after the graph's time."""
        calls = self.history.calls[rank]
        return any(call.error is None and (call.ended or 0) > self.time for call in calls)

    def _share(self, key: Hashable, find: Callable[[], Absent], any_will_do: bool = False) -> Need:
        if key not in self._shared:
            self._shared[key] = Need(key, find(), any_will_do)
        return self._shared[key]

    def _absent(self, ranks: Iterable[int], arrivals: dict[int, int]) -> Absent:
        """A rank that has arrived still counts as absent while it is frozen, or once it is dead."""
        absent: Absent = {}
        for rank in ranks:
            thawed = self.frozen[rank].until if rank in self.frozen else 0
            time = math.inf if rank in self._dead else max(arrivals.get(rank, math.inf), thawed)
            if time > self.time:
                absent[rank] = None if time == math.inf else int(time)
        return absent

    def _of_collective(self, call: Call) -> Need:
        members, positions = call.group.members, None
        if call.signature.root is not None:
            policy = backend_named(call.group.traits.name).policy
            positions = policy.needs(call.signature, call.position, len(members))
        key = call.group, call.seq, None if positions is None else call.rank
        if (need := self._shared.get(key)) is None:
            calls = self.history.round_of(call)
            needed = members if positions is None else [members[p] for p in positions]
            made = (calls[rank] for rank in needed if rank in calls)
            arrivals = {
                other.rank: time
                for other in made
                if not self._has_given_up(other)
                if (time := other.arrival) is not None
            }
            need = self._shared[key] = Need(key, self._absent(needed, arrivals))
        return need

    def _has_given_up(self, call: Call) -> bool:
        """If the backend does not report a peer's failure, a failed peer is as good as absent."""
        if call.ended is None:
            end = self.history.trace.ends[call.rank]
            has_failed = end.status is Status.FAILED and end.time < self.time
        else:
            has_failed = call.error is not None and call.ended < self.time
        return has_failed and not call.group.traits.notices_lost_peers

    def _of_message(self, call: Call) -> Need:
        if call.partner is not None:
            rank, time = call.partner.rank, call.partner.arrival
            return Need((call,), self._absent([rank], {} if time is None else {rank: time}))
        group, peer = call.group, call.signature.peer
        opposite = OpKind.RECV if call.signature.kind is OpKind.SEND else OpKind.SEND
        matches = [
            other
            for its_peer in (call.position, None)
            for other in self._later_messages.get((group, opposite, peer, its_peer), ())
            if other.could_match(call) and (peer is not None or other.rank != call.rank)
        ]
        matches.sort(key=lambda other: other.posted, reverse=True)  # so that the earliest wins
        arrivals = {other.rank: other.arrival or 0 for other in matches}
        if peer is not None or arrivals:
            peers = arrivals if peer is None else [group.members[peer]]
            return Need((call,), self._absent(peers, arrivals), any_will_do=peer is None)
        # Several receives from any source wait for each other too, and so for the whole group.
        is_alone = self._wildcard_receives[group] == 1
        key = call if is_alone else group, None
        others = (rank for rank in group.members if rank != call.rank or not is_alone)
        return self._share(key, lambda: self._absent(others, {}), any_will_do=True)

    @functools.cached_property
    def _later_messages(self) -> dict[Hashable, list[Call]]:
        """Unmatched messages after the graph's time, by group, kind, position and peer.

        Each is also listed under the position None, for receives from any source.
        """
        found: defaultdict[Hashable, list[Call]] = defaultdict(list)
        for call in self.history.messages:
            if call.partner is None and (call.arrival or 0) > self.time:
                for position in (call.position, None):
                    found[call.group, call.signature.kind, position, call.signature.peer] += [call]
        return found

    @functools.cached_property
    def _wildcard_receives(self) -> Counter[Group]:
        calls = (wait.subject for wait in self.waits.values() if isinstance(wait.subject, Call))
        return Counter(
            call.group for call in calls if call.signature.kind is OpKind.RECV and call.peer is None
        )

    def _of_group_join(self, join: GroupJoin) -> Need:
        spec = join.group_spec

        def find_absent() -> Absent:
            arrivals = self._late_store_connects() if spec.is_default else {}
            for other in reversed(self.history.joins[spec.rendezvous_key]):
                if other.group is join.group:  # not an earlier, destroyed group of this name
                    arrivals[other.rank] = other.posted
            expected = spec.declared or range(min(spec.size, self.history.trace.world))
            return self._absent(expected, arrivals)

        return self._share(spec.rendezvous_key, find_absent)

    def _late_store_connects(self) -> dict[int, int]:
        """A late rank may find the store's server gone, and never get as far as joining."""
        connects = reversed(self.history.trace.store_connects)
        return {connect.rank: connect.posted for connect in connects if connect.posted > self.time}

    def _of_store_connect(self, connect: StoreConnect) -> Need | None:
        trace = self.history.trace
        same_port = (c for c in reversed(trace.store_connects) if c.port == connect.port)
        if connect.is_server:
            arrivals = {other.rank: other.posted for other in same_port if other.is_counted}
            expected = range(min(connect.expected or 0, trace.world))
            return Need((connect,), self._absent(expected, arrivals))

        def find_late_servers() -> Absent:
            servers = (other for other in same_port if other.is_server)
            late = {server.rank: server.posted for server in servers if server.posted > self.time}
            return self._absent(late, late)

        late = self._share(("port", connect.port), find_late_servers).absent
        if not late:
            return self._of_busy_ranks(connect.rank)
        return Need((connect,), {rank: time for rank, time in late.items() if rank != connect.rank})

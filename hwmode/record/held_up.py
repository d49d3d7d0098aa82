"""Which real waits a network fault held up. A wait for a peer that never came is not one."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence

from emulator.backends.gloo import rules as gloo
from emulator.backends.gloo.collective import match_key
from emulator.backends.registry import traits_of_real_group
from emulator.comm.links.cluster_routes import Routes
from emulator.comm.links.cluster_traffic import PartFault
from emulator.comm.links.faults import LinkFault, Network, Obstacle
from emulator.comm.links.routes import Mesh
from emulator.model.faults.fault import DEADLY, ON_THE_NETWORK, FaultKind
from emulator.model.operations import POINT_TO_POINT, OpKind, Signature
from emulator.model.trace.calls import Call, Group
from emulator.model.trace.rendezvous import GroupJoin
from emulator.model.trace.trace import Trace
from emulator.model.trace.waits import WaitSubject
from hwmode.record import entries
from hwmode.record.rank_log import BlockedSpan, RankLog


class HeldUpWaits:
    """`slack` is how much later than a real event its entry may be written."""

    def __init__(
        self, trace: Trace, logs: Sequence[RankLog], store_hosts: Mapping[str, int], slack: int
    ) -> None:
        self._trace, self._logs, self._store_hosts, self._slack = trace, logs, store_hosts, slack
        self._network = Network()
        for injection in trace.injections:
            if injection.fault.part is not None and trace.cluster is not None:
                self._network.faults.append(PartFault(injection, Routes(trace.cluster), []))
            elif injection.fault.kind in ON_THE_NETWORK:
                self._network.faults.append(LinkFault(injection))

    def record(self) -> None:
        """Fills in the trace's `blocked_by` and `unblocked_at`."""
        if not self._network.faults:
            return
        collectives: defaultdict[Hashable, dict[int, Call]] = defaultdict(dict)
        for call in self._trace.calls:
            if call.signature.kind not in POINT_TO_POINT:
                collectives[call.group, match_key(call)][call.position] = call
            elif call.partner is not None:
                self._note_call(call, [call.partner])
        for present in collectives.values():
            for call in present.values():
                if call.group.traits.uses_streams and (call.error or call.ended is None):
                    call.hops = _any_hop(call.group)
                if (needed := _needed(call)) <= present.keys():
                    self._note_call(call, [present[position] for position in needed])
        for log in self._logs:
            for span in log.spans:
                if not span.succeeded:
                    self._note_span(log, span)

    def _note_call(self, call: Call, needed: Sequence[Call]) -> None:
        ready = max(each.posted for each in (call, *needed))
        end = self._logs[call.rank].end.time if call.ended is None else call.ended
        if self._was_any_stopped({each.rank for each in needed}, call, end):
            return
        self._note(call, ready, end, lambda time: self._network.obstacle_to(call, time, {}, True))
        if call in self._trace.blocked_by and call.ended is not None and call.error is None:
            self._trace.unblocked_at[call] = end

    def _was_any_stopped(self, ranks: set[int], call: Call, end: int) -> bool:
        """A call that a stalled or killed peer kept from finishing is not the network's fault."""
        return (call.ended is None or call.error is not None) and any(
            each.time <= end and (each.fault.kind in DEADLY or end <= each.until)
            for each in self._trace.injections
            if each.fault.kind in (*DEADLY, FaultKind.STALL) and not ranks.isdisjoint(each.victims)
        )

    def _note_span(self, log: RankLog, span: BlockedSpan) -> None:
        subject, network = span.subject, self._network
        end = int(min(span.until, log.end.time))
        if isinstance(span.block, entries.WaitToConnect) and isinstance(subject, GroupJoin):
            self._note_first_call(subject, log.groups[span.block.group], end)
        if subject is None or not isinstance(span.block, _ON_A_STORE):
            return
        if isinstance(subject, GroupJoin) and (joins := self._all_joins(subject, end)):
            mesh = Mesh(log.rank, _group_of(joins, span))
            ready = max(join.posted for join in joins)
            self._note(subject, ready, end, lambda time: network.obstacle(mesh, time))
        if (host := self._store_hosts.get(span.block.store, log.rank)) != log.rank:
            hops = (log.rank, host), (host, log.rank)
            self._note(subject, span.since, end, lambda time: network.obstacle(hops, time))

    def _note_first_call(self, join: GroupJoin, group: Group, end: int) -> None:
        """A lazy group connects over the links that an all-reduce would take."""
        if joins := self._all_joins(join, end):
            ready, signature = max(each.posted for each in joins), Signature(OpKind.ALL_REDUCE)
            call = Call(join.rank, group, join.group_spec.position, 0, signature, join.site, ready)
            call.hops = _any_hop(group)
            self._note(
                join, ready, end, lambda time: self._network.obstacle_to(call, time, {}, True)
            )

    def _all_joins(self, own: GroupJoin, until: int) -> list[GroupJoin] | None:
        """Returns each member's join, in order, unless one had not come."""
        name = own.group_spec._replace(position=0)
        latest = {
            join.group_spec.position: join
            for join in self._trace.group_joins
            if join.posted <= until and join.group_spec._replace(position=0) == name
            if join.group in (None, own.group)
        }
        return [latest[at] for at in range(name.size)] if len(latest) == name.size else None

    def _note(
        self, subject: WaitSubject, ready: int, end: int, find: Callable[[int], Obstacle | None]
    ) -> None:
        """Takes the latest obstacle. A flap may be up again by the time that an error is logged."""
        starts = (fault.injection.time for fault in self._network.faults)
        times = {time for time in (ready, *starts, end - self._slack, end) if ready <= time <= end}
        if obstacle := next(filter(None, map(find, sorted(times, reverse=True))), None):
            self._trace.blocked_by[subject] = obstacle.injection
            if obstacle.until < end:
                self._trace.unblocked_at[subject] = int(obstacle.until)


_ON_A_STORE = entries.WaitForGroup, entries.WaitForStore, entries.WaitForKeys


def _any_hop(group: Group) -> list[tuple[int, int]]:
    """Which of the members' links a real algorithm takes is not known."""
    return list(itertools.permutations(range(len(group.members)), 2))


def _needed(call: Call) -> set[int]:
    size = len(call.group.members)
    is_together = call.group.traits.uses_streams
    needed = None if is_together else gloo.needs(call.signature, call.position, size)
    return set(range(size) if needed is None else needed)


def _group_of(joins: Sequence[GroupJoin], span: BlockedSpan) -> Group:
    """Returns the group that the joins would have made."""
    assert isinstance(span.block, entries.WaitForGroup)
    spec, backend = joins[0].group_spec, span.block.backend.rpartition(":")[2]
    members = tuple(join.rank for join in joins)
    return Group(-1, spec.name, members, spec.is_default, backend, traits_of_real_group(backend))

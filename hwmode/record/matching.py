"""Matching the ranks' logs: members of a group, sends with receives, and keys with writers."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

from emulator.backends.registry import traits_of_real_group
from emulator.model.faults.fault import ON_THE_NETWORK, FaultKind
from emulator.model.operations import POINT_TO_POINT, OpKind
from emulator.model.trace.calls import Call, Group
from emulator.model.trace.rendezvous import KEYS_SHOWN, GroupJoin, KeyWait, StoreConnect
from emulator.model.trace.trace import Trace
from emulator.model.trace.waits import NoProgress
from hwmode.record import entries
from hwmode.record.errors import ErrorCause, cause_of
from hwmode.record.rank_log import BlockedSpan, RankLog

B = TypeVar("B")


class _JoinAttempt(NamedTuple):
    """One rank's attempt to join a group."""

    log: RankLog
    span: BlockedSpan
    entry: entries.WaitForGroup
    join: GroupJoin


class LogMatcher:
    """Fills in the trace's groups, calls and store connections, and what each span waited for."""

    def __init__(self, trace: Trace, logs: Sequence[RankLog]) -> None:
        self._trace, self._logs = trace, logs
        self._store_ids: defaultdict[str, int] = defaultdict(itertools.count().__next__)
        self.store_hosts: dict[str, int] = {}  # the rank that serves a store, if one does

    def match(self) -> None:
        self._match_groups()
        for log in self._logs:
            log.read_calls()
        self._match_connections()
        calls = (call for log in self._logs for call in log.calls.values())
        self._trace.calls = sorted(calls, key=lambda call: call.posted)
        self._match_messages()
        self._match_keys()
        for log, span, (store, port, is_server, expected, _) in self._spans(entries.WaitForStore):
            span.subject = StoreConnect(log.rank, port, is_server, expected, span.since)
            self._trace.store_connects.append(span.subject)
            if is_server and port != self._trace.launcher_port:
                self.store_hosts.setdefault(store, log.rank)
        for _, span, _ in self._spans(entries.WaitForTime):
            span.subject = NoProgress.SLEEPING
        self._note_frozen_store_hosts()

    def _spans(self, kind: type[B]) -> Iterator[tuple[RankLog, BlockedSpan, B]]:
        """Yields all ranks' blocking calls of one kind, in the order in which they began."""
        spans = [(log, span) for log in self._logs for span in log.spans]
        for log, span in sorted(spans, key=lambda pair: pair[1].since):
            if isinstance(span.block, kind):
                yield log, span, span.block

    def _note_frozen_store_hosts(self) -> None:
        stalls = [hit for hit in self._trace.injections if hit.fault.kind is FaultKind.STALL]
        for _, span, entry in self._spans(entries.WaitForKeys):
            wait, host = span.subject, self.store_hosts.get(entry.store)
            assert isinstance(wait, KeyWait)
            for stall in stalls:
                overlaps = stall.time < span.until and span.since < stall.until
                if overlaps and host in stall.victims and not span.succeeded:
                    self._trace.blocked_by[wait] = stall

    def _match_groups(self) -> None:
        """A rank's nth group under one name is every other member's nth."""
        joined: Counter[object] = Counter()
        rounds: defaultdict[object, list[_JoinAttempt]] = defaultdict(list)
        for log, span, entry in self._spans(entries.WaitForGroup):
            spec = entry.group_spec._replace(store=self._store_ids[entry.store])
            span.subject = join = GroupJoin(log.rank, spec, entry.site, span.since)
            self._trace.group_joins.append(join)
            name = spec._replace(position=0)
            rounds[name, joined[log.rank, name]].append(_JoinAttempt(log, span, entry, join))
            joined[log.rank, name] += span.succeeded
        for arrivals in rounds.values():
            while any(arrival.span.succeeded and not arrival.join.group for arrival in arrivals):
                self._create_group([arrival for arrival in arrivals if arrival.join.group is None])

    def _create_group(self, arrivals: list[_JoinAttempt]) -> None:
        # A rank that failed or died while it was connecting is a member all the same.
        arrivals.sort(key=lambda arrival: arrival.span.succeeded)
        by_position = {arrival.join.group_spec.position: arrival for arrival in arrivals}
        entry, spec = arrivals[-1].entry, arrivals[-1].join.group_spec
        # NCCL connects lazily, so a group may exist before all its members have come.
        members = tuple(
            by_position[position].log.rank if position in by_position else rank
            for position, rank in enumerate(spec.declared or range(spec.size))
        )
        backend = entry.backend.rpartition(":")[2]  # of several, the one for GPUs
        traits = traits_of_real_group(backend)
        group = Group(len(self._trace.groups), spec.name, members, spec.is_default, backend, traits)
        self._trace.groups.append(group)
        group.timeout = entry.timeout
        self._trace.had_gpus |= entry.has_gpus
        for arrival in by_position.values():
            arrival.log.groups[arrival.entry.group] = arrival.join.group = group

    def _match_connections(self) -> None:
        """A call that never got past connecting was never posted."""
        made = {
            (log.rank, entry.group): span.subject
            for log, span, entry in self._spans(entries.WaitForGroup)
        }
        for log, span, (number, ops, site) in self._spans(entries.WaitToConnect):
            has_failed = cause_of(span.error) in (ErrorCause.TIMEOUT, ErrorCause.LOST_PEER)
            if span.error and not has_failed:
                continue  # the backend refused the call
            creation = made[log.rank, number]
            assert isinstance(creation, GroupJoin)
            spec = creation.group_spec._replace(
                prefix=f"{creation.group_spec.prefix}0", is_lazy=True
            )
            span.subject = join = GroupJoin(log.rank, spec, site, span.since, made_at=creation.site)
            self._trace.group_joins.append(join)
            for op in ops:
                if span.succeeded:
                    join.group, log.calls[op].posted = creation.group, int(span.until)
                else:
                    del log.calls[op]

    def _match_messages(self) -> None:
        unmatched: defaultdict[object, list[Call]] = defaultdict(list)
        for call in self._trace.calls:
            signature = call.signature
            if signature.kind not in POINT_TO_POINT:
                continue
            peer = self._logs[call.rank].sources.get(call, signature.peer)
            is_send = signature.kind is OpKind.SEND
            tag = signature.tag if call.group.traits.matches_tags else 0
            ends = (call.position, peer) if is_send else (peer, call.position)
            waiting = unmatched[call.group, tag, ends, not is_send]
            while waiting and not self._was_still_pending(waiting[0], call):
                del waiting[0]
            if waiting:
                call.partner = waiting.pop(0)
                call.partner.partner = call
            else:
                unmatched[call.group, tag, ends, is_send].append(call)

    def _was_still_pending(self, earlier: Call, later: Call) -> bool:
        if any(call.ended is not None and call.error is None for call in (earlier, later)):
            return earlier.error is None or (earlier.ended or 0) > later.posted
        ended = self._logs[earlier.rank].end.time if earlier.ended is None else earlier.ended
        # Where both failed, only a link between them can have kept them from meeting.
        faults = (each for each in self._trace.injections if each.fault.kind in ON_THE_NETWORK)
        may_be_cut = any(each.time < ended and earlier.posted < each.until for each in faults)
        return ended > later.posted and (later.error is None or earlier.ended is None or may_be_cut)

    def _match_keys(self) -> None:
        writes = [
            (time, log.rank, entry)
            for log in self._logs
            for time, entry in log.entries
            if isinstance(entry, entries.KeysWritten)
        ]
        first_writes: defaultdict[str, dict[str, tuple[int, int]]] = defaultdict(dict)
        for time, rank, (store, keys) in sorted(writes):
            for key in keys:
                first_writes[store].setdefault(key, (time, rank))
        for _, span, call in self._spans(entries.WaitForKeys):
            written = first_writes[call.store]
            span.subject = wait = KeyWait(self._store_ids[call.store], call.keys)
            late = [key for key in call.keys if key not in written or written[key][0] > span.since]
            if never := tuple(key for key in late if key not in written):
                wait.keys = never
            elif late and call.blocks:
                wait.keys = (max(late, key=written.__getitem__),)
                wait.set_at, wait.set_by = written[wait.keys[0]]
            if not span.succeeded:
                present = (key for key, (time, _) in written.items() if time < span.until)
                wait.present = tuple(itertools.islice(present, KEYS_SHOWN))

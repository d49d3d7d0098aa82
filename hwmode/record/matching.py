"""Finding which ranks' entries belong together: groups, messages, and keys with their writers."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import TypeVar

from emulator.model.faults.fault import FaultKind
from emulator.model.operations import POINT_TO_POINT, Kind
from emulator.model.trace.records import (
    KEYS_SHOWN,
    Call,
    Group,
    GroupJoin,
    KeyWait,
    Stall,
    StoreConnect,
    Trace,
)
from hwmode.record import entries
from hwmode.record.rank_log import RankLog, Stay

B = TypeVar("B")


def _stays(stories: Sequence[RankLog], kind: type[B]) -> Iterator[tuple[RankLog, Stay, B]]:
    found = [(story, stay) for story in stories for stay in story.stays]
    for story, stay in sorted(found, key=lambda pair: pair[1].since):
        if isinstance(stay.block, kind):
            yield story, stay, stay.block


class Meetings:
    def __init__(self, trace: Trace, stories: Sequence[RankLog]) -> None:
        self._trace, self._stories = trace, stories
        self._stores: defaultdict[str, int] = defaultdict(itertools.count().__next__)
        self.hosts: dict[str, int] = {}  # of the stores that ranks serve
        self._connect_groups()
        for story in stories:
            story.read_calls()
        calls = (call for story in stories for call in story.calls.values())
        trace.calls = sorted(calls, key=lambda call: call.posted)
        self._pair_messages()
        self._find_writers()
        for story, stay, (store, port, is_server, expected, _) in _stays(
            stories, entries.WaitForStore
        ):
            stay.subject = StoreConnect(story.rank, port, is_server, expected, stay.since)
            trace.connectings.append(stay.subject)
            if is_server and port != trace.launcher_port:
                self.hosts.setdefault(store, story.rank)
        for _, stay, _ in _stays(stories, entries.WaitForTime):
            stay.subject = Stall.SLEEPING

    def note_frozen_store_hosts(self) -> None:
        stalls = [it for it in self._trace.injections if it.fault.kind is FaultKind.STALL]
        for _, stay, asks in _stays(self._stories, entries.WaitForKeys):
            wait, host = stay.subject, self.hosts.get(asks.store)
            assert isinstance(wait, KeyWait)
            for stall in stalls if not stay.succeeded else ():
                if host in stall.victims and stall.time < stay.until and stay.since < stall.until:
                    self._trace.holdups[wait] = stall

    def _connect_groups(self) -> None:
        """A rank's nth group under one name is every other member's nth."""
        rounds: Counter[object] = Counter()
        alike: defaultdict[object, list[tuple[RankLog, Stay, entries.WaitForGroup, GroupJoin]]]
        alike = defaultdict(list)
        for story, stay, joins in _stays(self._stories, entries.WaitForGroup):
            enrolment = joins.enrolment._replace(store=self._stores[joins.store])
            stay.subject = joining = GroupJoin(story.rank, enrolment, joins.site, stay.since)
            self._trace.joinings.append(joining)
            name = enrolment._replace(position=0)
            alike[name, rounds[story.rank, name]].append((story, stay, joins, joining))
            rounds[story.rank, name] += stay.succeeded
        for meeting in alike.values():
            while any(stay.succeeded and not joining.group for _, stay, _, joining in meeting):
                self._connect([each for each in meeting if each[3].group is None])

    def _connect(
        self, meeting: list[tuple[RankLog, Stay, entries.WaitForGroup, GroupJoin]]
    ) -> None:
        # One that failed or died in the middle of connecting is a member all the same.
        meeting.sort(key=lambda each: each[1].succeeded)
        came = {each[3].enrolment.position: each for each in meeting}
        _, _, joins, last = meeting[-1]
        # NCCL connects later, so a group may exist before all its members have come.
        meant = last.enrolment.declared or range(last.enrolment.size)
        members = tuple(came[at][0].rank if at in came else rank for at, rank in enumerate(meant))
        groups = self._trace.groups
        group = Group(len(groups), last.enrolment.name, members, last.enrolment.is_default)
        groups.append(group)
        group.backend = joins.backend.rpartition(":")[2]  # of several, the one for GPUs
        group.timeout = joins.timeout
        for story, _, joins, joining in came.values():
            story.groups[joins.group] = joining.group = group

    def _pair_messages(self) -> None:
        offers: defaultdict[object, list[Call]] = defaultdict(list)
        for call in self._trace.calls:
            signature = call.signature
            if signature.kind not in POINT_TO_POINT:
                continue
            peer = self._stories[call.rank].sources.get(call, signature.peer)
            is_send = signature.kind is Kind.SEND
            tag = 0 if call.group.backend == "nccl" else signature.tag
            lane = call.group, tag, *((call.position, peer) if is_send else (peer, call.position))
            waiting = offers[(*lane, not is_send)]
            while waiting and not self._was_still_open(waiting[0], call):
                del waiting[0]
            if waiting:
                call.partner = waiting.pop(0)
                call.partner.partner = call
            else:
                offers[(*lane, is_send)].append(call)

    def _was_still_open(self, offer: Call, answer: Call) -> bool:
        if any(call.ended is not None and call.error is None for call in (offer, answer)):
            return offer.error is None or (offer.ended or 0) > answer.posted
        gone = self._stories[offer.rank].end.time if offer.ended is None else offer.ended
        return gone > answer.posted and (answer.error is None or offer.ended is None)

    def _find_writers(self) -> None:
        writes: defaultdict[str, dict[str, tuple[int, int]]] = defaultdict(
            dict
        )  # the first of each
        found = [
            (time, story.rank, entry)
            for story in self._stories
            for time, entry in story.log.entries
            if isinstance(entry, entries.KeysWritten)
        ]
        for time, rank, (store, keys) in sorted(found):
            for key in keys:
                writes[store].setdefault(key, (time, rank))
        for _, stay, asks in _stays(self._stories, entries.WaitForKeys):
            written = writes[asks.store]
            stay.subject = wait = KeyWait(self._stores[asks.store], asks.keys)
            late = [key for key in asks.keys if key not in written or written[key][0] > stay.since]
            if never := tuple(key for key in late if key not in written):
                wait.keys = never
            elif late and asks.blocks:
                wait.keys = (max(late, key=written.__getitem__),)
                wait.met_at, wait.met_by = written[wait.keys[0]]
            if not stay.succeeded:
                present = (key for key, (time, _) in written.items() if time < stay.until)
                wait.present = tuple(itertools.islice(present, KEYS_SHOWN))

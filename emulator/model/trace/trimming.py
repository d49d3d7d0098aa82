"""Keeping a long run's trace small, without changing what can be told from it.

Old operations that went through leave only their totals. What a diagnosis could point to stays.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from emulator.model.operations import Kind
from emulator.model.trace import matching, records
from emulator.model.trace.buffering import Knot, StreamOrder
from emulator.model.trace.matching import Round, Rounds, Slips, meeting_of
from emulator.model.trace.records import (
    Call,
    Group,
    ReplicaShapes,
    ReplicaState,
    TimedEvent,
    Trace,
    WaitSnapshot,
)

MOST_KEPT = 2000
FEWEST_KEPT = 2
KEPT_IN_ALL = 256_000

# Only the first that a rank makes of each counts.
_REPEATED = (records.MarkOpened, records.Hazard, records.FaultNotApplied, records.DataCorrupted)


def calls_kept(world: int) -> int:
    """How many of each rank's latest calls a trace is sure to hold."""
    return max(FEWEST_KEPT, min(MOST_KEPT, KEPT_IN_ALL // max(world, 1)))


@dataclass
class _Past:
    """What a group's rounds have shown so far."""

    judged: int = 0  # the last one's number
    slips: Slips = field(default_factory=Slips)
    discords: set[Hashable] = field(default_factory=set)


class Trimmer:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._pinned: set[Hashable] = set()  # meetings that stay for good
        self._pasts: defaultdict[Group, _Past] = defaultdict(_Past)
        self._firsts: dict[Hashable, tuple[int, ...]] = {}  # of each kind of odd message or knot
        self._failures_seen = 0

    def trim(self) -> bool:
        """Makes room for as many calls again as there are. False if it was too soon to try."""
        trace = self._trace
        share = calls_kept(trace.world) * trace.world
        if is_due := len(trace.calls) > 2 * share:
            self._trim_calls()
            trace.remarks[:] = _telling_remarks(trace)
            _thin_the_holdups(trace)
            trace.choices.fold()
        trace.room = 2 * max(share, len(trace.calls))
        return is_due

    def _trim_calls(self) -> None:
        trace = self._trace
        old = self._beyond_the_latest()
        self._pin_what_failures_saw()
        spared = self._tied_by_buffers(old)
        rounds, messages = matching.sort_out(old)
        plain: list[Round] = []
        other = list(self._idle_messages(messages, spared))
        for group, own in rounds.items():
            # The last stays, as the place where each member was last seen on this group.
            for calls, is_plain in list(self._idle_rounds(group, own, spared))[:-1]:
                if is_plain:
                    plain.append(calls)
                else:
                    other += calls
        trace.trimmed.add((calls[0] for calls in plain), for_every_member=True).add(other)
        for calls in (*plain, other):
            for call in calls:
                call.is_trimmed, call.after = True, ()
        for send in (call for call in other if call.signature.kind is Kind.SEND):
            send.partner = None  # or only the garbage collector could free the pair
        trace.calls[:] = [call for call in trace.calls if not call.is_trimmed]

    def _beyond_the_latest(self) -> list[Call]:
        trace, old = self._trace, []
        left = [calls_kept(trace.world)] * trace.world
        for call in reversed(trace.calls):
            if left[call.rank]:
                left[call.rank] -= 1
            else:
                old.append(call)
        old.reverse()
        return old

    def _pin_what_failures_saw(self) -> None:
        """What was awaited, and the last call that a failing rank had made."""
        trace = self._trace
        failures, self._failures_seen = trace.failures[self._failures_seen :], len(trace.failures)
        impasses: set[WaitSnapshot] = {failure.impasse for failure in failures}
        waits = [it.wait for it in failures] + [w for it in impasses for w in it.waits.values()]
        self._pinned.update(meeting_of(it.subject) for it in waits if isinstance(it.subject, Call))
        times = defaultdict(list)
        for failure in failures:
            times[failure.wait.rank].append(failure.impasse.time)
        for call in reversed(trace.calls) if failures else ():
            while (own := times.get(call.rank)) and call.posted < own[-1]:
                self._pinned.add(meeting_of(call))
                own.pop()

    def _tied_by_buffers(self, old: list[Call]) -> set[Hashable]:
        """A knot stays or goes as a whole, and the first from each set of lines stays."""
        order = StreamOrder(self._trace.calls)
        spared, knots = order.undecided(), sorted(order.knots(), key=Knot.order)
        if not knots:
            return spared
        recent = set(map(meeting_of, set(self._trace.calls).difference(old)))
        for knot in knots:
            if not spared.isdisjoint(knot.meetings):
                continue  # it may yet grow
            if self._is_first(knot.lines(), knot.order()):
                self._pinned |= knot.meetings
            elif not recent.isdisjoint(knot.meetings):
                spared |= knot.meetings
            else:  # so that those of its calls which stay for other reasons make no smaller knot
                for call in (it for send in knot.sends for it in (send, send.partner) if it):
                    call.after = ()
        return spared

    def _is_first(self, kind: Hashable, place: tuple[int, ...]) -> bool:
        if is_first := place <= self._firsts.get(kind, place):
            self._firsts[kind] = place
        return is_first

    def _idle_rounds(
        self, group: Group, rounds: Rounds, spared: set[Hashable]
    ) -> Iterator[tuple[Round, bool]]:
        """Those that nothing will ask about, each with whether it is plain."""
        past, size = self._pasts[group], len(group.members)
        for seq, calls in rounds.items():
            is_plain = matching.is_plain(calls)
            if len(calls) < size or not (is_plain or all(it.ended is not None for it in calls)):
                return
            if seq > past.judged:
                past.judged = seq
                if past.slips.note(calls, is_plain) | (not is_plain and _is_odd(calls, past)):
                    self._pinned.add((group, seq))
            if (group, seq) not in self._pinned and (group, seq) not in spared:
                yield calls, is_plain

    def _idle_messages(self, messages: list[Call], spared: set[Hashable]) -> Iterator[Call]:
        old, idle = set(messages), []
        for send in messages:
            recv = send.partner
            if recv is None or send.signature.kind is not Kind.SEND or recv not in old:
                continue
            if send.ended is None or recv.ended is None or send.dropped or recv.dropped:
                continue
            if send.error is None and recv.error is None:
                discord = matching.message_discord(send, recv)
                if discord and self._is_first(discord, (send.seq,)):
                    self._pinned.add(send)
                if self._pinned.isdisjoint((send, recv)) and send not in spared:
                    idle.append((send, recv))
        # Here too, each rank's last on each group stays.
        lasts = {(it.rank, it.group): it for it in messages if it.error is None}
        staying = set(lasts.values())
        for pair in idle:
            if staying.isdisjoint(pair):
                yield from pair


def _is_odd(calls: Round, past: _Past) -> bool:
    discord = matching.discord(calls)
    is_new = discord is not None and discord not in past.discords
    past.discords.add(discord)
    return is_new or any(call.error is not None for call in calls)


def _thin_the_holdups(trace: Trace) -> None:
    """A slow link holds up every call. Of those that took the same way, one says as much as all."""
    seen = set()
    for call, cause in list(trace.holdups.items()):
        if isinstance(call, Call) and call.is_trimmed:
            if (way := (cause, call.group, call.rank, call.peer, call.signature.kind)) in seen:
                del trace.holdups[call]
                trace.releases.pop(call, None)
            seen.add(way)


def _telling_remarks(trace: Trace) -> list[TimedEvent]:
    moments: defaultdict[Hashable, list[TimedEvent]] = defaultdict(list)
    seen, idle = set(), set()
    for noted in trace.remarks:
        remark = noted.remark
        if isinstance(remark, ReplicaState | ReplicaShapes):
            moments[remark.moment].append(noted)
        elif isinstance(remark, _REPEATED):
            if (key := (noted.rank, type(remark), remark)) in seen:
                idle.add(id(noted))
            seen.add(key)
    has_drifted = False
    for together in moments.values():
        first = together[0].remark
        assert isinstance(first, ReplicaState | ReplicaShapes)
        if len(together) == len(trace.groups[first.moment[0]].members):
            is_state = isinstance(first, ReplicaState)
            are_alike = all(noted.remark[1] == first[1] for noted in together)  # type: ignore[misc]
            if are_alike or (is_state and has_drifted):
                idle.update(map(id, together))
            has_drifted |= is_state and not are_alike
    return [noted for noted in trace.remarks if id(noted) not in idle]

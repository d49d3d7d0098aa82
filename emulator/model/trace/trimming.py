"""Keeps a long run's trace small without changing its diagnosis.

Old operations that succeeded leave only their totals. Any that a diagnosis could point to stay.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from emulator.model.operations import OpKind
from emulator.model.trace import matching
from emulator.model.trace.buffering import LatentDeadlock, StreamOrder
from emulator.model.trace.calls import Call, Group
from emulator.model.trace.matching import Misalignments, Round, Rounds, operation_key
from emulator.model.trace.rank_events import (
    DataCorrupted,
    FaultNotApplied,
    GpuWork,
    Hazard,
    MarkOpened,
    ReplicaShapes,
    ReplicaState,
    TimedEvent,
)
from emulator.model.trace.trace import Trace
from emulator.model.training import MissingGradients

# How many of its latest calls a rank keeps, and how many all ranks keep together.
MOST_KEPT = 2000
FEWEST_KEPT = 2
KEPT_IN_ALL = 256_000

# Repeats of these events by one rank add nothing to the first.
_REPEATABLE = (MarkOpened, Hazard, FaultNotApplied, DataCorrupted)


def calls_kept(world: int) -> int:
    """Returns how many of each rank's latest calls a trace is sure to hold."""
    return max(FEWEST_KEPT, min(MOST_KEPT, KEPT_IN_ALL // max(world, 1)))


def keep_gpu_work(trace: Trace, rank: int, work: GpuWork) -> None:
    """No diagnosis reads these, so the oldest simply go. Each call may have one on either side."""
    kept = trace.gpu_work.setdefault(rank, deque())
    kept.append(work)
    if len(kept) > 2 * calls_kept(trace.world):
        kept.popleft()
        trace.gpu_work_trimmed += 1


@dataclass
class _GroupSummary:
    """What a group's rounds have shown so far."""

    last_seq: int = 0
    misalignments: Misalignments = field(default_factory=Misalignments)
    mismatches: set[Hashable] = field(default_factory=set)

    def add(self, calls: Round, is_routine: bool) -> bool:
        """Returns whether the round shows something new or failed, and so must be kept."""
        self.last_seq = calls[0].seq
        affects_alignment = self.misalignments.add(calls, is_routine)
        if is_routine:
            return affects_alignment
        mismatch = matching.mismatch_key(calls)
        is_new = mismatch is not None and mismatch not in self.mismatches
        self.mismatches.add(mismatch)
        return affects_alignment or is_new or any(call.error is not None for call in calls)


class Trimmer:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._pinned: set[Hashable] = set()  # the keys of operations that are never trimmed
        self._summaries: defaultdict[Group, _GroupSummary] = defaultdict(_GroupSummary)
        # Where each distinct mismatched message or latent deadlock first occurred.
        self._firsts: dict[Hashable, tuple[int, ...]] = {}
        self._failures_seen = 0

    def trim(self) -> bool:
        """Trims if the trace is large enough, and returns whether it was.

        The next trim is due when the trace has doubled, so the cost per call stays constant.
        """
        trace = self._trace
        kept = calls_kept(trace.world) * trace.world
        if is_due := len(trace.calls) > 2 * kept:
            self._trim_calls()
            trace.events[:] = _informative_events(trace)
            _trim_blocked_calls(trace)
            trace.choices.fold()
        trace.trim_threshold = 2 * max(kept, len(trace.calls))
        return is_due

    def _trim_calls(self) -> None:
        trace = self._trace
        old = self._old_calls()
        self._pin_context_of_failures()
        spared = self._needed_for_latent_deadlocks(old)
        rounds, messages = matching.split_calls(old)
        routine: list[Round] = []
        other = list(self._removable_messages(messages, spared))
        for group, of_group in rounds.items():
            # The last round stays, to show where each member was last seen on this group.
            for calls, is_routine in list(self._removable_rounds(group, of_group, spared))[:-1]:
                if is_routine:
                    routine.append(calls)
                else:
                    other += calls
        trace.trimmed.add((calls[0] for calls in routine), for_every_member=True).add(other)
        for calls in (*routine, other):
            for call in calls:
                call.is_trimmed, call.after = True, ()
        for call in other:
            if call.signature.kind is OpKind.SEND:
                call.partner = None  # breaks a reference cycle, so the pair is freed at once
        trace.calls[:] = [call for call in trace.calls if not call.is_trimmed]

    def _old_calls(self) -> list[Call]:
        trace, old = self._trace, []
        left_to_keep = [calls_kept(trace.world)] * trace.world
        for call in reversed(trace.calls):
            if left_to_keep[call.rank]:
                left_to_keep[call.rank] -= 1
            else:
                old.append(call)
        old.reverse()
        return old

    def _pin_context_of_failures(self) -> None:
        """Pins what any rank was waiting for at a failure, and the failing rank's last call."""
        trace = self._trace
        failures, self._failures_seen = trace.failures[self._failures_seen :], len(trace.failures)
        if not failures:
            return
        waits = [failure.wait for failure in failures]
        for snapshot in {failure.snapshot for failure in failures}:
            waits += snapshot.waits.values()
        subjects = (wait.subject for wait in waits)
        self._pinned.update(operation_key(call) for call in subjects if isinstance(call, Call))
        failure_times = defaultdict(list)
        for failure in failures:
            failure_times[failure.wait.rank].append(failure.snapshot.time)
        for call in reversed(trace.calls):
            while (times := failure_times.get(call.rank)) and call.posted < times[-1]:
                self._pinned.add(operation_key(call))
                times.pop()

    def _needed_for_latent_deadlocks(self, old: list[Call]) -> set[Hashable]:
        """A latent deadlock stays or goes as a whole. The first from each set of lines stays."""
        order = StreamOrder(self._trace.calls)
        spared = order.undecided()
        deadlocks = sorted(order.latent_deadlocks(), key=LatentDeadlock.sort_key)
        if not deadlocks:
            return spared
        recent = set(map(operation_key, set(self._trace.calls).difference(old)))
        for deadlock in deadlocks:
            if not spared.isdisjoint(deadlock.operations):
                continue  # it may still grow
            if self._is_first(deadlock.lines(), deadlock.sort_key()):
                self._pinned |= deadlock.operations
            elif not recent.isdisjoint(deadlock.operations):
                spared |= deadlock.operations
            else:
                # Some of its calls may stay for other reasons, and must not form a smaller cycle.
                for send in deadlock.sends:
                    for call in filter(None, (send, send.partner)):
                        call.after = ()
        return spared

    def _is_first(self, mistake: Hashable, position: tuple[int, ...]) -> bool:
        if is_first := position <= self._firsts.get(mistake, position):
            self._firsts[mistake] = position
        return is_first

    def _removable_rounds(
        self, group: Group, rounds: Rounds, spared: set[Hashable]
    ) -> Iterator[tuple[Round, bool]]:
        """Yields the rounds that no diagnosis will need, each with whether it is routine."""
        summary, size = self._summaries[group], len(group.members)
        for seq, calls in rounds.items():
            is_routine = matching.is_routine(calls)
            has_ended = is_routine or all(call.ended is not None for call in calls)
            if len(calls) < size or not has_ended:
                return
            if seq > summary.last_seq and summary.add(calls, is_routine):
                self._pinned.add((group, seq))
            if (group, seq) not in self._pinned and (group, seq) not in spared:
                yield calls, is_routine

    def _removable_messages(self, messages: list[Call], spared: set[Hashable]) -> Iterator[Call]:
        old, pairs = set(messages), []
        for send in messages:
            recv = send.partner
            if recv is None or send.signature.kind is not OpKind.SEND or recv not in old:
                continue
            if send.ended is None or recv.ended is None or send.dropped or recv.dropped:
                continue
            if send.error is None and recv.error is None:
                mismatch = matching.message_mismatch_key(send, recv)
                if mismatch and self._is_first(mismatch, (send.seq,)):
                    self._pinned.add(send)
                if self._pinned.isdisjoint((send, recv)) and send not in spared:
                    pairs.append((send, recv))
        # As with collectives, each rank's last message on each group stays.
        last = {(call.rank, call.group): call for call in messages if call.error is None}
        staying = set(last.values())
        for pair in pairs:
            if staying.isdisjoint(pair):
                yield from pair


def _trim_blocked_calls(trace: Trace) -> None:
    """A slow link holds up every call, and one trimmed call for each route is enough to show it."""
    seen = set()
    for call, cause in list(trace.blocked_by.items()):
        if isinstance(call, Call) and call.is_trimmed:
            route = cause, call.group, call.rank, call.peer, call.signature.kind
            if route in seen:
                del trace.blocked_by[call]
                trace.unblocked_at.pop(call, None)
            seen.add(route)


def _informative_events(trace: Trace) -> list[TimedEvent]:
    """Leaves out repeated events, outdated ones, replicas that agree, and any later drift."""
    moments: defaultdict[tuple[int, ...], list[TimedEvent]] = defaultdict(list)
    seen, redundant = set(), set()
    gradients: dict[int, TimedEvent] = {}  # each rank's latest
    for timed in trace.events:
        event = timed.event
        if isinstance(event, ReplicaState | ReplicaShapes):
            moments[event.moment].append(timed)
        elif isinstance(event, MissingGradients):
            redundant.add(id(gradients.get(timed.rank)))
            gradients[timed.rank] = timed
        elif isinstance(event, _REPEATABLE):
            if (key := (timed.rank, type(event), event)) in seen:
                redundant.add(id(timed))
            seen.add(key)
    has_drifted = False
    for moment, replicas in moments.items():
        if len(replicas) == len(trace.groups[moment[0]].members):
            is_state = isinstance(replicas[0].event, ReplicaState)
            do_agree = len(set(map(_replica_value, replicas))) == 1
            if do_agree or (is_state and has_drifted):
                redundant.update(map(id, replicas))
            has_drifted |= is_state and not do_agree
    return [timed for timed in trace.events if id(timed) not in redundant]


def _replica_value(timed: TimedEvent) -> Hashable:
    event = timed.event
    assert isinstance(event, ReplicaState | ReplicaShapes)
    return event.fingerprint if isinstance(event, ReplicaState) else event.shapes

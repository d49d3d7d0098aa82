"""A trace, indexed for the questions that the diagnosis asks."""

from __future__ import annotations

import functools
import math
import operator
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping
from typing import Any, TypeVar

from emulator.diagnosis import wording
from emulator.diagnosis.findings import Row, group_by
from emulator.model.faults.fault import RAISING, FaultKind
from emulator.model.operations import POINT_TO_POINT, OpKind
from emulator.model.source import CallSite, ErrorInfo
from emulator.model.trace import matching
from emulator.model.trace.calls import Call, Group
from emulator.model.trace.injections import Injection
from emulator.model.trace.rank_events import ThreadFailed, UnobservedError
from emulator.model.trace.rendezvous import GroupJoin, KeyWait
from emulator.model.trace.totals import Total
from emulator.model.trace.trace import Trace
from emulator.model.trace.waits import Failure, RankEnd, Status, WaitSubject

Event = TypeVar("Event")


def reports(error: ErrorInfo, failure: Failure) -> bool:
    """Whether the exception is, or was caused by, the error of that failed wait."""
    texts = error.message, *error.causes
    return any(failure.message and failure.message in text for text in texts)


class History:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.rounds, self.messages = matching.split_calls(trace.calls)
        self.failures = group_by(trace.failures, lambda failure: failure.wait.rank)
        self._roots: dict[Failure, Failure | None] = {}
        self._misalignments: dict[Group, matching.Misalignments] = {}
        self._rounds_by_rank: dict[tuple[Group, int], dict[int, Call]] = {}

    # Calls and events

    @functools.cached_property
    def calls(self) -> defaultdict[int, list[Call]]:
        """The calls that the trace still holds, by rank."""
        return group_by(self.trace.calls, operator.attrgetter("rank"))

    @functools.cached_property
    def trimmed(self) -> defaultdict[int, list[Total]]:
        """The totals of the calls that were trimmed from the trace, by rank."""
        found = defaultdict(list)
        for total in self.trace.trimmed:
            for rank in total.ranks:
                found[rank].append(total)
        return found

    @functools.cached_property
    def joins(self) -> Mapping[Any, list[GroupJoin]]:
        """The joins of groups, by the key on which their members agree."""
        return group_by(self.trace.group_joins, lambda join: join.group_spec.rendezvous_key)

    @functools.cached_property
    def mismatched_messages(self) -> list[tuple[tuple[Call, Call], tuple[str, ...]]]:
        """Sends and receives that differ, and in what. Of repeats that succeeded, the first."""
        found: dict[Hashable, tuple[Call, Call]] = {}
        for send in self.messages:
            recv = send.partner
            if recv is None or send.signature.kind is not OpKind.SEND:
                continue
            if key := matching.message_mismatch_key(send, recv):
                found.setdefault(send if send.error or recv.error else key, (send, recv))
        return [(pair, matching.message_differences(*pair)) for pair in found.values()]

    def round_of(self, call: Call) -> dict[int, Call]:
        """Returns the members' calls of this collective, by rank."""
        if (key := (call.group, call.seq)) not in self._rounds_by_rank:
            self._rounds_by_rank[key] = {c.rank: c for c in self.rounds[call.group][call.seq]}
        return self._rounds_by_rank[key]

    def events(self, kind: type[Event]) -> list[tuple[int, int, Event]]:
        """Returns the ranks' events of one type, each as (rank, time, event)."""
        return self._events_by_type.get(kind, [])

    @functools.cached_property
    def _events_by_type(self) -> dict[type, list[Any]]:
        return group_by(self.trace.events, lambda timed: type(timed.event))

    def left_waiting_by(self, ranks: Collection[int]) -> set[int]:
        """Returns the other ranks that made a call which one of these never matched."""
        gone = set(ranks)
        found = {call.rank for call in self.messages if call.partner is None and call.peer in gone}
        for group, rounds in self.rounds.items():
            incomplete = [calls for calls in rounds.values() if len(calls) < len(group.members)]
            if incomplete and (members := gone.intersection(group.members)):
                for calls in incomplete:
                    callers = {call.rank for call in calls}
                    if not members <= callers:
                        found |= callers
        return found - gone

    def last_seen(self, rank: int, group: Group | None = None) -> tuple[int, str, CallSite]:
        """Returns an entry for `fold` that describes a rank which finished."""
        calls = [call for call in self.calls[rank] if group is None or call.group is group]
        if not calls:
            return rank, f"finished without a call{' on this group' if group else ''}", CallSite()
        count, kinds = len(calls), {call.signature.kind for call in calls}
        for total in self.trimmed[rank]:
            if group is None or total.group is group:
                count += total.calls
                kinds.add(total.kind)
        done = wording.count(count, "operation" if kinds & POINT_TO_POINT else "collective")
        when = wording.step_of(calls[-1])
        return rank, f"finished after {done}; the last was {when and f'{when}, '}at", calls[-1].site

    def first_misalignment(self, group: Group, seq: int) -> list[Call]:
        """Returns the first round in which a skipped or extra call paired different lines."""
        if group not in self._misalignments:
            self._misalignments[group] = matching.Misalignments()
            for calls in self.rounds[group].values():
                self._misalignments[group].add(calls, matching.is_routine(calls))
        calls = self._misalignments[group].first_confirmed_by(seq)
        return sorted(calls, key=lambda call: call.rank)

    def misalignment_rows(self, group: Group, seq: int) -> tuple[Row, ...]:
        calls = self.first_misalignment(group, seq)
        return wording.calls(calls, f"fell out of step at #{calls[0].seq}, with") if calls else ()

    # Injected faults

    def injections(self, *kinds: FaultKind, until: int | None = None) -> list[Injection]:
        last = self.trace.duration if until is None else until
        fired = self.trace.injections
        return [firing for firing in fired if firing.fault.kind in kinds and firing.time <= last]

    def blocking_fault(self, subject: WaitSubject, time: int) -> Injection | None:
        """Returns the fault that kept this call or wait from getting through at that time."""
        cause = self.trace.blocked_by.get(subject)
        if cause and cause.time <= time < self.trace.unblocked_at.get(subject, math.inf):
            return cause
        return None

    def frozen(self, time: int) -> dict[int, Injection]:
        """Returns the stalled ranks at that time, each with its longest-lasting stall."""
        stalls = self.injections(FaultKind.STALL, until=time)
        stalls.sort(key=lambda stall: stall.until)
        return {rank: stall for stall in stalls if time < stall.until for rank in stall.victims}

    @functools.cached_property
    def killed_by_faults(self) -> set[int]:
        """The ranks that a fault killed, or made raise, or told to leave."""
        found = {rank for rank, end in self.unfinished.items() if end.fault is not None}
        for raised in self.injections(*RAISING):
            error = self.trace.ends[raised.victims[0]].error
            if error and any(raised.fault.message in text for text in error.causes):
                found.update(raised.victims)
        preempted = {rank for each in self.injections(FaultKind.PREEMPT) for rank in each.victims}
        for rank in preempted:
            error = self.trace.ends[rank].error
            if error and error.type in ("SystemExit", "Exit") and not self.failures.get(rank):
                found.add(rank)
        return found

    @functools.cached_property
    def removed(self) -> set[int]:
        """The ranks that a fault, their parent or the launcher took out of the run."""
        stalls = self.frozen(self.trace.duration).items()
        frozen = {rank for rank, stall in stalls if stall.until == math.inf}
        return self.killed_by_faults | self.trace.ended_on_purpose | frozen

    # How ranks ended

    def finished(self, ranks: Iterable[int]) -> list[int]:
        """Returns those of these ranks that are known to have finished."""
        if self.trace.is_imported:
            return []
        return sorted(rank for rank in ranks if self.trace.ends[rank].status is Status.FINISHED)

    @functools.cached_property
    def unfinished(self) -> dict[int, RankEnd]:
        finished = Status.FINISHED
        return {rank: end for rank, end in self.trace.ends.items() if end.status is not finished}

    @functools.cached_property
    def crashed(self) -> dict[int, RankEnd]:
        """The ranks that failed for a reason of their own, and not because a wait failed."""
        return {
            rank: end
            for rank, end in self.unfinished.items()
            if end.status is Status.FAILED and not self.fatal_failure(rank)
        }

    # Failed waits

    @functools.cached_property
    def failed_subjects(self) -> set[WaitSubject]:
        return {failure.wait.subject for failure in self.trace.failures}

    def fatal_failure(self, rank: int) -> Failure | None:
        """Returns the failed wait that this rank did not get past."""
        return self.fatal_failures.get(rank)

    @functools.cached_property
    def fatal_failures(self) -> dict[int, Failure]:
        if not self.trace.failures:
            return {}
        return {
            rank: fatal
            for rank in self.trace.ends
            if self.failures.get(rank) and rank not in self.killed_by_faults
            if (fatal := self._find_fatal_failure(rank))
        }

    def _find_fatal_failure(self, rank: int) -> Failure | None:
        end, failures = self.trace.ends[rank], self.failures[rank]
        if end.status is Status.STUCK:
            return failures[-1]
        if end.error is None:
            unhandled = (
                it for it in failures if self._went_unobserved(it) or self._ended_a_thread(it)
            )
            return next(unhandled, None)
        for failure in reversed(failures):
            if reports(end.error, failure):
                return failure
        return failures[-1] if self._gave_up(failures[-1], end.error) else None

    def _gave_up(self, failure: Failure, error: ErrorInfo) -> bool:
        """Whether the rank caught this failure's error, only to end with an error of its own."""
        if self._communicated_since(failure.wait.rank, failure.snapshot.time):
            return False
        if error.type in ("SystemExit", "Exit"):
            return True
        # A store stays usable after a timeout, so a later error there is the rank's own. So is an
        # assertion, which is a test of the error that was caught.
        subject = failure.wait.subject
        is_broken = subject.error if isinstance(subject, Call) else not isinstance(subject, KeyWait)
        return bool(is_broken and error.traceback) and error.type != "AssertionError"

    def _ended_a_thread(self, failure: Failure) -> bool:
        """A daemon thread often dies as the job ends, and the program does not depend on it."""
        return any(
            rank == failure.wait.rank and not failed.is_daemon and reports(failed.error, failure)
            for rank, _, failed in self.events(ThreadFailed)
        )

    def _went_unobserved(self, failure: Failure) -> bool:
        call = failure.wait.subject
        if not isinstance(call, Call):
            return False
        error = UnobservedError.of(call.group.id, call.own_seq or call.seq, call.signature.kind)
        return (call.rank, error) in self._unobserved_errors

    @functools.cached_property
    def _unobserved_errors(self) -> set[tuple[int, UnobservedError]]:
        return {(rank, error) for rank, _, error in self.events(UnobservedError)}

    def raised_after(self, failure: Failure) -> ErrorInfo | None:
        """Returns the rank's own exception, if it gave up with one after this failure."""
        rank = failure.wait.rank
        error = self.trace.ends[rank].error
        if error is None or not error.traceback or self.fatal_failure(rank) is not failure:
            return None
        return None if any((failure.message or "") in text for text in error.causes) else error

    def got_past(self, failure: Failure) -> bool:
        rank = failure.wait.rank
        lived_on = self.trace.ends[rank].status is Status.FINISHED or rank in self.crashed
        return lived_on or self._communicated_since(rank, failure.snapshot.time)

    def _communicated_since(self, rank: int, time: int) -> bool:
        return self._last_successful_posts.get(rank, time) > time

    @functools.cached_property
    def _last_successful_posts(self) -> dict[int, int]:
        return {call.rank: call.posted for call in self.trace.calls if call.error is None}

    def root_of(self, failure: Failure) -> Failure | None:
        """Returns the first failure in the chain of closed connections that led to this one.

        Returns None if the chain began with a crash.
        """
        chain: dict[Failure, None] = {}
        link: Failure | None = failure
        while link is not None and link not in chain and link not in self._roots:
            chain[link] = None
            link = self._cause_of(link)
        if link in chain and link is not next(reversed(chain)):  # in a cycle, each is its own root
            cycle = list(chain)[list(chain).index(link) :]
            self._roots.update(zip(cycle, cycle, strict=True))
        root = link and self._roots.get(link, link)
        for consequence in chain:
            self._roots.setdefault(consequence, root)
        return root

    def _cause_of(self, failure: Failure) -> Failure | None:
        """Returns the failure that led to this one: itself if it is a root, None for a crash."""
        peer = failure.closed_by
        if failure.follows is not None or peer is None:
            return failure.follows or failure
        if peer in self.crashed:
            return None
        has_ended = self.trace.ends[peer].time <= failure.snapshot.time
        return (has_ended and self.fatal_failure(peer)) or failure

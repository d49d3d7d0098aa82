"""A trace, indexed for the questions that the diagnosis asks."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable
from typing import Any, TypeVar

from emulator.diagnosis import wording
from emulator.diagnosis.findings import Row, partition
from emulator.model.faults.fault import FaultKind
from emulator.model.operations import POINT_TO_POINT, Kind
from emulator.model.source import Error, Site
from emulator.model.trace.matching import (
    Slips,
    is_plain,
    message_differences,
    message_discord,
    sort_out,
)
from emulator.model.trace.records import (
    Call,
    End,
    Failure,
    Group,
    GroupJoin,
    Injection,
    KeyWait,
    Status,
    Subject,
    Trace,
    UnobservedError,
)
from emulator.model.trace.totals import Total

R = TypeVar("R")


class History:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.rounds, self.messages = sort_out(trace.calls)
        self.failures: defaultdict[int, list[Failure]] = defaultdict(list)
        for failure in trace.failures:
            self.failures[failure.wait.rank].append(failure)
        self._roots: dict[Failure, Failure | None] = {}
        self._slips: dict[Group, Slips] = {}
        self._by_rank: dict[tuple[Group, int], dict[int, Call]] = {}

    @functools.cached_property
    def calls(self) -> defaultdict[int, list[Call]]:
        """Those that the trace still holds, by rank."""
        found = defaultdict(list)
        for call in self.trace.calls:
            found[call.rank].append(call)
        return found

    @functools.cached_property
    def trimmed(self) -> defaultdict[int, list[Total]]:
        """The others."""
        found = defaultdict(list)
        for total in self.trace.trimmed:
            for rank in total.ranks:
                found[rank].append(total)
        return found

    @functools.cached_property
    def joinings(self) -> dict[Hashable, list[GroupJoin]]:
        alike = partition(self.trace.joinings, lambda joining: joining.enrolment.meeting)
        return {each[0].enrolment.meeting: each for each in alike}

    @functools.cached_property
    def odd_messages(self) -> list[tuple[tuple[Call, Call], tuple[str, ...]]]:
        """Sends and receives that differ, and in what. Of many that went through, the first."""
        found: dict[Hashable, tuple[Call, Call]] = {}
        for send in self.messages:
            recv = send.partner
            if recv and send.signature.kind is Kind.SEND and (key := message_discord(send, recv)):
                found.setdefault(send if send.error or recv.error else key, (send, recv))
        return [(pair, message_differences(*pair)) for pair in found.values()]

    @functools.cached_property
    def failed_subjects(self) -> set[Subject]:
        return {failure.wait.subject for failure in self.trace.failures}

    def round_of(self, call: Call) -> dict[int, Call]:
        """The members' calls of this collective, by rank."""
        if (key := (call.group, call.seq)) not in self._by_rank:
            self._by_rank[key] = {it.rank: it for it in self.rounds[call.group][call.seq]}
        return self._by_rank[key]

    def remarks(self, kind: type[R]) -> list[tuple[int, int, R]]:
        """Those of one kind, each after its rank and time."""
        return self._remarks.get(kind, [])

    @functools.cached_property
    def _remarks(self) -> dict[type, list[Any]]:
        found = defaultdict(list)
        for noted in self.trace.remarks:
            found[type(noted.remark)].append(noted)
        return dict(found)

    def injections(self, *kinds: FaultKind, until: int | None = None) -> list[Injection]:
        last = self.trace.duration if until is None else until
        return [it for it in self.trace.injections if it.fault.kind in kinds and it.time <= last]

    def holdup(self, subject: Subject, time: int) -> Injection | None:
        """The fault that was keeping this from getting through."""
        cause = self.trace.holdups.get(subject)
        return (
            cause
            if cause and cause.time <= time < self.trace.releases.get(subject, math.inf)
            else None
        )

    def frozen(self, time: int) -> dict[int, Injection]:
        stalls = self.injections(FaultKind.STALL, until=time)
        stalls.sort(key=lambda stall: stall.until)
        return {rank: stall for stall in stalls if time < stall.until for rank in stall.victims}

    @functools.cached_property
    def struck_down(self) -> set[int]:
        """Ranks that a fault killed, or that ended with the exception that one raised."""
        ends = self.trace.ends
        found = {rank for rank, end in self.unfinished.items() if end.fault is not None}
        for raised in self.injections(FaultKind.RAISE):
            error = ends[raised.victims[0]].error
            if error and any(raised.fault.message in text for text in error.causes):
                found.update(raised.victims)
        return found

    @functools.cached_property
    def removed(self) -> set[int]:
        """Ranks that a fault or their parent took out of the run."""
        stalls = self.frozen(self.trace.duration).items()
        frozen = {rank for rank, stall in stalls if stall.until == math.inf}
        return self.struck_down | self.trace.dismissed | frozen

    def finished(self, ranks: Iterable[int]) -> list[int]:
        if self.trace.is_imported:
            return []
        return sorted(rank for rank in ranks if self.trace.ends[rank].status is Status.FINISHED)

    def undoing(self, rank: int) -> Failure | None:
        """The failed wait that this rank did not get past."""
        return self.undoings.get(rank)

    @functools.cached_property
    def undoings(self) -> dict[int, Failure]:
        ends, failures = self.trace.ends, self.failures
        ranks = [r for r in ends if r in failures and r not in self.struck_down] if failures else ()
        return {r: it for r in ranks if failures[r] and (it := self._undoing(r, failures[r]))}

    def _undoing(self, rank: int, failures: list[Failure]) -> Failure | None:
        end = self.trace.ends[rank]
        if end.status is Status.STUCK:
            return failures[-1]
        if end.error is None:
            return next(filter(self._went_unheeded, failures), None)
        texts = (end.error.message, *end.error.causes)
        for failure in reversed(failures):
            for text in texts if failure.message else ():
                if str(failure.message) in text:
                    return failure
        return failures[-1] if self._gave_up(failures[-1], end.error) else None

    def _gave_up(self, failure: Failure, error: Error) -> bool:
        """Whether the rank caught this failure's error, only to end with one of its own."""
        if self._communicated_since(failure.wait.rank, failure.impasse.time):
            return False
        if error.type in ("SystemExit", "Exit"):
            return True
        # A store stays usable after a timeout, and an assertion is about what was caught.
        subject = failure.wait.subject
        is_ruin = subject.error if isinstance(subject, Call) else not isinstance(subject, KeyWait)
        return bool(is_ruin and error.traceback) and error.type != "AssertionError"

    def _went_unheeded(self, failure: Failure) -> bool:
        call = failure.wait.subject
        if not isinstance(call, Call):
            return False
        return (
            call.rank,
            *UnobservedError.of(call.group.id, call.seq, call.signature.kind),
        ) in self._unheeded

    @functools.cached_property
    def _unheeded(self) -> set[tuple[int, int, int]]:
        return {(rank, *it) for rank, _, it in self.remarks(UnobservedError)}

    def raised_after(self, failure: Failure) -> Error | None:
        """An exception of the rank's own, with which it gave up after this failure."""
        error = self.trace.ends[failure.wait.rank].error
        if error is None or not error.traceback or self.undoing(failure.wait.rank) is not failure:
            return None
        return None if any((failure.message or "") in text for text in error.causes) else error

    def got_past(self, failure: Failure) -> bool:
        rank = failure.wait.rank
        lived_on = self.trace.ends[rank].status is Status.FINISHED or rank in self.crashed
        return lived_on or self._communicated_since(rank, failure.impasse.time)

    def _communicated_since(self, rank: int, time: int) -> bool:
        return self._last_sound_calls.get(rank, time) > time

    @functools.cached_property
    def _last_sound_calls(self) -> dict[int, int]:
        return {call.rank: call.posted for call in self.trace.calls if call.error is None}

    @functools.cached_property
    def crashed(self) -> dict[int, End]:
        """Ranks that failed for a reason of their own."""
        ends = self.unfinished.items()
        return {r: end for r, end in ends if end.status is Status.FAILED and not self.undoing(r)}

    @functools.cached_property
    def unfinished(self) -> dict[int, End]:
        finished = Status.FINISHED
        return {rank: end for rank, end in self.trace.ends.items() if end.status is not finished}

    def root_of(self, failure: Failure) -> Failure | None:
        """The first in the chain of closed connections that led here. None if a crash did."""
        chain: dict[Failure, None] = {}
        link: Failure | None = failure
        while link is not None and link not in chain and link not in self._roots:
            chain[link] = None
            link = self._cause_of(link)
        if link in chain and link is not next(reversed(chain)):  # a ring, in which each is first
            ring = list(chain)[list(chain).index(link) :]
            self._roots.update(zip(ring, ring, strict=True))
        root = link and self._roots.get(link, link)
        for each in chain:
            self._roots.setdefault(each, root)
        return root

    def _cause_of(self, failure: Failure) -> Failure | None:
        """Itself, if it is the first."""
        peer = failure.closed_by
        if failure.follows is not None or peer is None:
            return failure.follows or failure
        if peer in self.crashed:
            return None
        has_ended = self.trace.ends[peer].time <= failure.impasse.time
        return (has_ended and self.undoing(peer)) or failure

    def let_down_by(self, ranks: Collection[int]) -> set[int]:
        """The ranks that made a call which one of these never answered."""
        gone = set(ranks)
        found = {call.rank for call in self.messages if call.partner is None and call.peer in gone}
        for group, rounds in self.rounds.items():
            unfilled = [calls for calls in rounds.values() if len(calls) < len(group.members)]
            members = gone.intersection(group.members) if unfilled else set()
            for came in ({call.rank for call in calls} for calls in unfilled if members):
                if not members <= came:
                    found |= came
        return found - gone

    def last_seen(self, rank: int, group: Group | None = None) -> tuple[int, str, Site]:
        """A row's entry for a rank that finished."""
        calls = [call for call in self.calls[rank] if group is None or call.group is group]
        if not calls:
            return rank, f"finished without a call{' on this group' * (group is not None)}", Site()
        count, kinds = len(calls), {call.signature.kind for call in calls}
        for total in self.trimmed[rank]:
            if group is None or total.group is group:
                count += total.calls
                kinds.add(total.kind)
        done = wording.count(count, "operation" if kinds & POINT_TO_POINT else "collective")
        return rank, f"finished after {done}; the last was at", calls[-1].site

    def slip(self, group: Group, seq: int) -> list[Call]:
        """Where a skipped or extra call first paired collectives from different lines."""
        if group not in self._slips:
            self._slips[group] = Slips()
            for calls in self.rounds[group].values():
                self._slips[group].note(calls, is_plain(calls))
        return sorted(self._slips[group].first_shown_by(seq), key=lambda call: call.rank)

    def earlier_slip(self, group: Group, seq: int) -> tuple[Row, ...]:
        calls = self.slip(group, seq)
        return wording.calls(calls, f"fell out of step at #{calls[0].seq}, with") if calls else ()

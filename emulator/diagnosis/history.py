"""A trace, indexed for the questions that the diagnosis asks."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import TypeVar

from emulator.diagnosis import words
from emulator.diagnosis.findings import Row, fold
from emulator.faults.model import FaultKind
from emulator.trace.operations import POINT_TO_POINT
from emulator.trace.records import (
    Call,
    End,
    Failure,
    Group,
    Injection,
    KeyWait,
    Status,
    Subject,
    Trace,
    Unheeded,
)
from emulator.trace.source import Error, Site

R = TypeVar("R")


class History:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.calls: defaultdict[int, list[Call]] = defaultdict(list)
        # For each group, its collectives in order, each as the members' calls by rank.
        self.rounds: defaultdict[Group, list[dict[int, Call]]] = defaultdict(list)
        for call in trace.calls:
            self.calls[call.rank].append(call)
            if call.signature.kind not in POINT_TO_POINT:
                rounds = self.rounds[call.group]
                if call.seq > len(rounds):
                    rounds.append({})
                rounds[call.seq - 1][call.rank] = call
        self.failures: defaultdict[int, list[Failure]] = defaultdict(list)
        for failure in trace.failures:
            self.failures[failure.wait.rank].append(failure)

    def fate(self, rank: int) -> End:
        """How the rank ended, or would have but for the launcher."""
        return self.trace.would_end.get(rank) or self.trace.ends[rank]

    def remarks(self, kind: type[R]) -> list[tuple[int, int, R]]:
        """Those of one kind, each after its rank and time."""
        return [(rank, time, it) for rank, time, it in self.trace.remarks if isinstance(it, kind)]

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
        found = {rank for rank, end in ends.items() if end.fault is not None}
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
        return sorted(rank for rank in ranks if self.fate(rank).status is Status.FINISHED)

    def undoing(self, rank: int) -> Failure | None:
        """The failed wait that this rank did not get past."""
        end, failures = self.fate(rank), self.failures[rank]
        if rank in self.struck_down:
            return None
        if end.status is Status.STUCK:
            return failures[-1] if failures else None
        if end.error is None:
            return next(filter(self._went_unheeded, failures), None)
        texts = (end.error.message, *end.error.causes)
        for failure in reversed(failures):
            if failure.message and any(failure.message in text for text in texts):
                return failure
        return failures[-1] if failures and self._gave_up(failures[-1], end.error) else None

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
            *Unheeded.of(call.group.id, call.seq, call.signature.kind),
        ) in self._unheeded

    @functools.cached_property
    def _unheeded(self) -> set[tuple[int, int, int]]:
        return {(rank, *it) for rank, _, it in self.remarks(Unheeded)}

    def raised_after(self, failure: Failure) -> Error | None:
        """An exception of the rank's own, with which it gave up after this failure."""
        error = self.fate(failure.wait.rank).error
        if error is None or not error.traceback or self.undoing(failure.wait.rank) is not failure:
            return None
        return None if any((failure.message or "") in text for text in error.causes) else error

    def got_past(self, failure: Failure) -> bool:
        rank = failure.wait.rank
        lived_on = self.fate(rank).status is Status.FINISHED or rank in self.crashed
        return lived_on or self._communicated_since(rank, failure.impasse.time)

    def _communicated_since(self, rank: int, time: int) -> bool:
        return any(call.posted > time and call.error is None for call in self.calls[rank])

    @functools.cached_property
    def crashed(self) -> dict[int, End]:
        """Ranks that failed for a reason of their own."""
        ends = self.trace.ends.items()
        return {r: end for r, end in ends if end.status is Status.FAILED and not self.undoing(r)}

    def root_of(self, failure: Failure) -> Failure | None:
        """The first in the chain of closed connections that led here. None if a crash did."""
        seen = set()
        while failure not in seen:
            seen.add(failure)
            peer = failure.closed_by
            if failure.follows is not None:
                failure = failure.follows
            elif peer in self.crashed:
                return None
            elif peer is not None and self.trace.ends[peer].time <= failure.impasse.time:
                failure = self.undoing(peer) or failure
        return failure

    def let_down_by(self, gone: Collection[int]) -> set[int]:
        """The ranks that made a call which one of these never answered."""
        calls = [c for c in self.trace.calls if c.partner is None and c.peer in gone]
        for group, rounds in self.rounds.items():
            members = set(gone).intersection(group.members)
            calls += [c for came in rounds if members - came.keys() for c in came.values()]
        return {call.rank for call in calls}.difference(gone)

    def last_seen(self, rank: int, group: Group | None = None) -> tuple[int, str, Site]:
        """A row's entry for a rank that finished."""
        calls = [call for call in self.calls[rank] if group in (None, call.group)]
        if not calls:
            return rank, f"finished without a call{' on this group' * (group is not None)}", Site()
        is_collective = [call.signature.kind not in POINT_TO_POINT for call in calls]
        done = words.count(len(calls), "collective" if all(is_collective) else "operation")
        return rank, f"finished after {done}; the last was at", calls[-1].site

    def earlier_slip(self, group: Group, seq: int) -> tuple[Row, ...]:
        """Where a skipped or extra call first paired collectives from different lines.

        Ranks may well call one collective from different lines. It is a slip if one rank comes
        to the other's line later on.
        """
        rounds = self.rounds[group][:seq]
        last_at = {(c.rank, c.site.frames): c.seq for calls in rounds for c in calls.values()}
        for calls in rounds[:-1]:
            # A root often has a line of its own, and the role may go round.
            by_place = {c.site.frames: c for c in calls.values() if c.position != c.signature.root}
            if any(
                last_at.get((call.rank, place), 0) > call.seq
                for call in by_place.values()
                for place in by_place
                if place != call.site.frames
            ):
                return fold(
                    (
                        rank,
                        f"fell out of step at #{call.seq}, with {words.operation(call)}",
                        call.site,
                    )
                    for rank, call in sorted(calls.items())
                )
        return ()

"""A trace, indexed for the questions that the diagnosis asks."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterable

from emulator.diagnosis import words
from emulator.diagnosis.findings import Row, fold
from emulator.trace.operations import POINT_TO_POINT
from emulator.trace.records import Call, End, Failure, Group, Status, Trace
from emulator.trace.source import Site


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

    def finished(self, ranks: Iterable[int]) -> list[int]:
        return sorted(rank for rank in ranks if self.fate(rank).status is Status.FINISHED)

    def undoing(self, rank: int) -> Failure | None:
        """The failed wait that this rank did not get past."""
        end, failures = self.fate(rank), self.failures[rank]
        if end.status is Status.STUCK:
            return failures[-1] if failures else None
        if end.error is None:
            return None
        texts = (end.error.message, *end.error.causes)
        for failure in reversed(failures):
            if failure.message and any(failure.message in text for text in texts):
                return failure
        # It caught the error and chose an exit status.
        gave_up = end.error.type in ("SystemExit", "Exit") and failures
        if gave_up and not self._communicated_since(rank, failures[-1].impasse.time):
            return failures[-1]
        return None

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
            by_place = {call.site.frames: call for call in calls.values()}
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

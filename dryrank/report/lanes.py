"""Which ranks of a saved attempt get a lane on a timeline, and which others each stands for."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator

from dryrank.report import folding
from dryrank.report.folding import Fold
from dryrank.report.saved_runs import SavedAttempt, start_of
from dryrank.report.schema import CallRecord


class TimelineLanes:
    def __init__(self, attempt: SavedAttempt, max_unfolded: int) -> None:
        self._attempt = attempt
        self.calls: defaultdict[int, list[CallRecord]] = defaultdict(list)  # by rank
        for call in attempt.trace.calls:
            self.calls[call["rank"]].append(call)
        self.has_every_rank = not attempt.trace.folds
        self.folds = sorted(self._folds(max_unfolded), key=lambda fold: fold.ranks[:1])

    def _folds(self, max_unfolded: int) -> list[Fold]:
        attempt, world = self._attempt, range(len(self._attempt.ranks))
        if attempt.trace.folds:
            return [
                Fold(fold.shown, list(folding.from_spans(fold.ranks)) or [fold.shown], fold.same)
                for fold in attempt.trace.folds
            ]
        if len(world) <= max_unfolded:
            return [Fold(rank, [rank], "times") for rank in world]
        victims = {rank for _, firing in attempt.fired_faults for rank in firing.ranks}
        nodes = [folding.from_spans(node.ranks) for node in attempt.wait_nodes]
        roles = folding.roles(attempt.culprits, victims, nodes)

        def fate(rank: int) -> Hashable:
            return roles.get(rank), attempt.ranks[rank].status

        def calls(rank: int) -> Hashable:
            return fate(rank), *map(self._call_key, self.calls[rank])

        def times(rank: int) -> Hashable:
            return calls(rank), *((c["posted"], start_of(c), c["ended"]) for c in self.calls[rank])

        return folding.fold(world, {"times": times, "calls": calls, "fate": fate}, self._partners)

    def _call_key(self, call: CallRecord) -> Hashable:
        """Is equal for calls that differ only in their times, peers and groups."""
        arguments = call["kind"], call.get("dtype"), str(call.get("shapes")), call.get("reduce_op")
        group_size = len(self._attempt.trace.groups[call["group"]].ranks)
        outcome = call["ended"] is None, "error" in call
        return call["seq"], arguments, call["bytes"], group_size, call["site"], outcome

    def _partners(self, rank: int) -> Iterator[int]:
        yield from (call["peer"] for call in self.calls[rank] if "peer" in call)
        groups = sorted({call["group"] for call in self.calls[rank]})
        for members in sorted((self._attempt.trace.groups[n].ranks for n in groups), key=len):
            yield from members

"""Which ranks of a saved attempt get a lane on a timeline, and which others each stands for."""

from __future__ import annotations

from collections import defaultdict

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
        return folding.fold_ranks(
            [rank.status for rank in attempt.ranks],
            folding.roles(attempt.culprits, victims, nodes),
            lambda rank: map(self._summarize, self.calls[rank]),
            [group.ranks for group in attempt.trace.groups],
        )

    def _summarize(self, call: CallRecord) -> folding.CallSummary:
        arguments = call["kind"], call.get("dtype"), str(call.get("shapes")), call.get("reduce_op")
        group_size = len(self._attempt.trace.groups[call["group"]].ranks)
        outcome = call["ended"] is None, "error" in call
        key = call["seq"], arguments, call["bytes"], group_size, call["site"], outcome
        times = call["posted"], start_of(call), call["ended"]
        return folding.CallSummary(key, times, call.get("peer"), call["group"])

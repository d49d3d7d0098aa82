"""Which ranks of an attempt get a lane, and which others each stands for."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator

from dryrank.report import folding
from dryrank.report.folding import Fold
from dryrank.report.runs import Attempt, Data, start_of


class Lanes:
    def __init__(self, attempt: Attempt, most_unfolded: int) -> None:
        self._attempt = attempt
        self.calls: defaultdict[int, list[Data]] = defaultdict(list)
        for call in attempt.trace["calls"]:
            self.calls[call["rank"]].append(call)
        self.is_whole = not attempt.trace.get("folds")  # the file has every rank's calls
        self.folds = sorted(self._folds(most_unfolded), key=lambda it: it.ranks[:1])

    def _folds(self, most_unfolded: int) -> list[Fold]:
        attempt, world = self._attempt, range(len(self._attempt.ranks))
        if not self.is_whole:
            return [
                Fold(
                    it["shown"], list(folding.from_spans(it["ranks"])) or [it["shown"]], it["same"]
                )
                for it in attempt.trace["folds"]
            ]
        if len(world) <= most_unfolded:
            return [Fold(rank, [rank], "times") for rank in world]
        victims = {rank for firing in attempt.firings for rank in firing["ranks"]}
        nodes = [folding.from_spans(node["ranks"]) for node in attempt.nodes]
        self._roles = folding.roles(attempt.culprits, victims, nodes)
        likenesses = {"times": self._times, "calls": self._calls, "fate": self._fate}
        return folding.fold(world, likenesses, self._partners)

    def _fate(self, rank: int) -> Hashable:
        return self._roles.get(rank), self._attempt.ranks[rank]["status"]

    def _calls(self, rank: int) -> Hashable:
        return self._fate(rank), *map(self._likeness, self.calls[rank])

    def _times(self, rank: int) -> Hashable:
        times = ((call["posted"], start_of(call), call["ended"]) for call in self.calls[rank])
        return self._calls(rank), *times

    def _likeness(self, call: Data) -> Hashable:
        what = call["kind"], call.get("dtype"), str(call.get("shapes")), call.get("reduce_op")
        size = len(self._attempt.trace["groups"][call["group"]]["ranks"])
        outcome = call["ended"] is None, "error" in call
        return call["seq"], what, call["bytes"], size, call["site"], outcome

    def _partners(self, rank: int) -> Iterator[int]:
        yield from (call["peer"] for call in self.calls[rank] if "peer" in call)
        groups = sorted({call["group"] for call in self.calls[rank]})
        for members in sorted((self._attempt.trace["groups"][n]["ranks"] for n in groups), key=len):
            yield from members

"""An attempt as the page's script takes it: few ranks, and nothing said twice."""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import Any

from dryrank.report.folding import to_spans
from dryrank.report.lanes import Lanes
from dryrank.report.runs import Attempt, Data, start_of
from dryrank.report.text import printable

MOST_UNFOLDED = 16
CALLS_ON_A_PAGE = 40_000
_MOST_RANKS_KEPT = 1024
_LONGEST_TEXT = 1000
_ARGUMENTS = ("kind", "dtype", "shapes", "bytes", "reduce_op", "root", "marks")


class _Table:
    """Distinct values, which others name by their place."""

    def __init__(self) -> None:
        self._places: dict[str, int] = {}
        self.values: list[Any] = []

    def place(self, value: Any) -> int:
        place = self._places.setdefault(json.dumps(value), len(self.values))
        if place == len(self.values):
            self.values.append(_as_text(value))
        return place


def timeline_of(attempt: Attempt, most_calls: int = CALLS_ON_A_PAGE) -> Data:
    trace, world, lanes = attempt.trace, len(attempt.ranks), Lanes(attempt, MOST_UNFOLDED)
    all_fit = lanes.is_whole and world <= _MOST_RANKS_KEPT and len(trace["calls"]) <= most_calls
    kept = range(world) if all_fit else [fold.shown for fold in lanes.folds]
    share = most_calls if all_fit else max(most_calls // max(len(kept), 1), 1)
    calls = {rank: lanes.calls[rank][-share:] for rank in kept}
    table = _Table()
    sites = {number: table.place(trace["sites"][number]) for number in _used(calls, "site")}
    return {
        "outcome": _as_text(attempt.outcome),
        "world": world,
        "started": attempt.started,
        "ended": attempt.ended,
        "culprits": to_spans(attempt.culprits),
        "folds": [_as_text(it._asdict() | {"ranks": []}) | _set(it.ranks) for it in lanes.folds],
        "ranks": {
            rank: {
                "calls": [_call(call, sites[call["site"]], table) for call in own],
                "end": attempt.end_of(rank),
                "fate": table.place(_fate(attempt, rank)),
            }
            for rank, own in calls.items()
        },
        "leftOut": trace["calls_left_out"] + len(trace["calls"]) - sum(map(len, calls.values())),
        "groups": {number: _group(trace["groups"][number]) for number in _used(calls, "group")},
        "faults": list(map(_fault, attempt.firings)),
        "waitedUntil": trace["waits"]["time"] if attempt.nodes else None,
        "nodes": [
            it | {"text": _as_text(it["text"]), "site": table.place(trace["sites"][it["site"]])}
            for it in attempt.nodes
        ],
        "divergence": attempt.divergence,
        "table": table.values,
    }


def _used(calls: dict[int, list[Data]], key: str) -> list[int]:
    return sorted({call[key] for own in calls.values() for call in own})


def _set(ranks: Iterable[int]) -> Data:
    return {"ranks": to_spans(ranks)}


def _group(group: Data) -> Data:
    return dict(_as_text(group | {"ranks": []})) | _set(group["ranks"])


def _fault(firing: Data) -> Data:
    told = {key: firing[key] for key in ("kind", "fault", "time", "occasion")}
    place = firing["location"] and {key: firing["location"][key] for key in ("file", "line")}
    return dict(_as_text(told | {"location": place})) | _set(firing["ranks"])


def _fate(attempt: Attempt, rank: int) -> Data:
    error = attempt.ranks[rank]["error"]
    said = error and f"{error['type']}: {error['message']}"
    return {"status": attempt.status_of(rank), "error": said}


def _call(call: Data, site: int, table: _Table) -> list[Any]:
    """static/model.js names the parts."""
    arguments = {key: call[key] for key in _ARGUMENTS if key in call}
    arguments |= {"site": site, "tag": str(call.get("tag", ""))}
    error = table.place(call["error"]) if "error" in call else None
    times = call["posted"], start_of(call), call["ended"]
    other_end = call.get("peer"), call.get("partner")
    return [table.place(arguments), call["group"], call["seq"], *times, error, *other_end]


def _as_text(value: Any) -> Any:
    """With every string cut to a readable length, and unable to reorder what is around it."""
    if isinstance(value, str):
        return printable(value[:_LONGEST_TEXT]) + "…" * (len(value) > _LONGEST_TEXT)
    if isinstance(value, dict):
        return {key: _as_text(item) for key, item in value.items()}
    return list(map(_as_text, value)) if isinstance(value, list) else value

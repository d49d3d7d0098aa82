"""An attempt as the data that the page's script draws: few ranks, and no value given twice."""

from __future__ import annotations

import json
from typing import Any

from dryrank.report.json_output import as_dict
from dryrank.report.records import to_spans
from dryrank.report.saved_runs import FiredFault, SavedAttempt, start_of
from dryrank.report.schema import TRAINING_KEYS, CallRecord, ComputeRecord, GroupRecord
from dryrank.report.text import printable

MAX_UNFOLDED = 16
MAX_CALLS_ON_A_PAGE = 40_000
_MAX_RANKS = 1024
_MAX_TEXT_LENGTH = 1000
_ARGUMENTS = ("kind", "dtype", "shapes", "bytes", "reduce_op", "root", "marks", *TRAINING_KEYS)


class _ValueTable:
    """Distinct values, which the rest of the data refers to by index."""

    def __init__(self) -> None:
        self._indexes: dict[str, int] = {}
        self.values: list[Any] = []

    def index(self, value: Any) -> int:
        index = self._indexes.setdefault(json.dumps(value), len(self.values))
        if index == len(self.values):
            self.values.append(_sanitized(value))
        return index


def timeline_of(attempt: SavedAttempt, max_calls: int = MAX_CALLS_ON_A_PAGE) -> dict[str, Any]:
    trace, world, lanes = attempt.trace, len(attempt.ranks), attempt.lanes(MAX_UNFOLDED)
    all_fit = not trace.folds and world <= _MAX_RANKS and len(trace.calls) <= max_calls
    ranks = range(world) if all_fit else [fold.shown for fold in lanes]
    share = max(max_calls // max(len(ranks), 1), 1)
    limit = max_calls if all_fit else share
    by_rank = {rank: attempt.calls_by_rank[rank][-limit:] for rank in ranks}
    calls, table = [call for own in by_rank.values() for call in own], _ValueTable()
    compute = {rank: attempt.compute_by_rank[rank][-share:] for rank in ranks}
    works = [work for own in compute.values() for work in own]
    used = {call["site"] for call in calls} | {work.site for work in works}
    sites = {n: table.index(as_dict(trace.sites[n])) for n in sorted(used)}
    divergence = attempt.divergence
    return {
        "outcome": _sanitized(attempt.outcome),
        "world": world,
        "started": attempt.started,
        "ended": attempt.ended,
        "culprits": to_spans(attempt.culprits),
        "folds": [_sanitized(as_dict(fold)) for fold in lanes],
        "ranks": {
            rank: {
                "calls": [_call(call, sites[call["site"]], table) for call in own],
                "compute": [_work(work, sites[work.site], table) for work in compute[rank]],
                "end": attempt.end_of(rank),
                "fate": table.index(_fate(attempt, rank)),
            }
            for rank, own in by_rank.items()
        },
        "leftOut": trace.calls_left_out + len(trace.calls) - len(calls),
        "computeLeftOut": trace.compute_left_out + len(trace.compute) - len(works),
        "groups": {n: _group(trace.groups[n]) for n in sorted({call["group"] for call in calls})},
        "faults": list(map(_fault, attempt.fired_faults)),
        "waitedUntil": trace.waits.time if trace.waits else None,
        "nodes": [
            _sanitized(as_dict(node)) | {"site": table.index(as_dict(trace.sites[node.site]))}
            for node in attempt.wait_nodes
        ],
        "divergence": divergence
        and as_dict(divergence) | {"is_a_guess": attempt.is_divergence_a_guess},
        "table": table.values,
    }


def _group(group: GroupRecord) -> Any:
    return _sanitized(vars(group) | {"ranks": to_spans(group.ranks)})


def _fault(fired: FiredFault) -> Any:
    fault, firing = fired
    names = {"kind": fault.kind, "fault": fault.fault}
    return _sanitized(as_dict(firing) | names | {"ranks": to_spans(firing.ranks)})


def _fate(attempt: SavedAttempt, rank: int) -> dict[str, Any]:
    error = attempt.ranks[rank].error
    return {"status": attempt.status_of(rank), "error": error and f"{error.type}: {error.message}"}


def _call(call: CallRecord, site: int, table: _ValueTable) -> list[Any]:
    """`callBars` in static/model.js unpacks this list."""
    arguments = {key: value for key, value in call.items() if key in _ARGUMENTS}
    arguments |= {"site": site, "tag": str(call.get("tag", ""))}
    error = table.index(call["error"]) if "error" in call else None
    times = call["posted"], start_of(call), call["ended"]
    other_end = call.get("peer"), call.get("partner")
    return [table.index(arguments), call["group"], call["seq"], *times, error, *other_end]


def _work(work: ComputeRecord, site: int, table: _ValueTable) -> list[Any]:
    """`computeBars` in static/model.js unpacks this list."""
    stream = table.index(f"GPU {work.gpu}, {work.stream}")
    return [stream, work.started, work.ended, work.operators, site]


def _sanitized(value: Any) -> Any:
    """Cuts every string to a readable length, and escapes what could reorder the text round it."""
    if isinstance(value, str):
        ellipsis = "…" if len(value) > _MAX_TEXT_LENGTH else ""
        return printable(value[:_MAX_TEXT_LENGTH]) + ellipsis
    if isinstance(value, dict):
        return {key: _sanitized(item) for key, item in value.items()}
    return list(map(_sanitized, value)) if isinstance(value, list) else value

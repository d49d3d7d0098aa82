"""A result as plain data. docs/results.md describes the keys."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from dryrank.report.trace_format import RANKS_KEPT
from emulator.model.units import to_seconds

if TYPE_CHECKING:
    from dryrank.result import Finding, RankResult, Result

_ITEMS_AT_ONCE = 256


def export_result(result: Result) -> dict[str, Any]:
    findings, ranks = list(map(_finding, result.findings)), list(map(_rank, result.ranks))
    again = ranks if len(ranks) <= RANKS_KEPT else None
    attempts = [
        {
            "outcome": each.outcome,
            "culprits": each.culprits,
            "started": to_seconds(each._trace.start),
            "virtual_seconds": each.virtual_seconds,
            "findings": findings if each is result else list(map(_finding, each.findings)),
            "ranks": again if each is result else list(map(_rank, each.ranks)),
            "trace": None if each._trace is result._trace else each.trace,
        }
        for each in result.attempts
    ]
    return {
        "format": result.format,
        "name": result.name,
        "mode": result.mode,
        "confidence": result.confidence,
        "passed": result.passed,
        "unmet": result.unmet,
        "outcome": result.outcome,
        "culprits": result.culprits,
        "seed": result.seed,
        "start_time": result.start_time,
        "virtual_seconds": result.virtual_seconds,
        "digest": result.digest,
        "deterministic": result.deterministic,
        "notices": result.notices,
        "text": str(result),
        "findings": findings,
        "faults": [dataclasses.asdict(fault) for fault in result.faults],
        "ranks": ranks,
        "parent": result.parent and _rank(result.parent),
        "trace": result.trace,
        "restarts": result.restarts,
        "attempts": attempts,
    }


def as_json(data: dict[str, Any]) -> Iterator[bytes]:
    """In pieces, so that the text of a large world is never in memory as a whole."""
    yield from (piece.encode() for piece in _pieces(data))
    yield b"\n"


def _pieces(value: Any) -> Iterator[str]:
    if isinstance(value, dict) and value:
        for index, (key, item) in enumerate(value.items()):
            yield f"{', ' if index else '{'}{json.dumps(key)}: "
            yield from _pieces(item)
        yield "}"
    elif isinstance(value, list) and len(value) > _ITEMS_AT_ONCE:
        for start in range(0, len(value), _ITEMS_AT_ONCE):
            yield (", " if start else "[") + json.dumps(value[start : start + _ITEMS_AT_ONCE])[1:-1]
        yield "]"
    elif isinstance(value, list) and value and isinstance(value[0], dict):
        for index, item in enumerate(value):
            yield ", " if index else "["
            yield from _pieces(item)
        yield "]"
    else:
        yield json.dumps(value)


# These two grow with the world, and dataclasses.asdict takes ten times as long.


def _finding(finding: Finding) -> dict[str, Any]:
    return {
        "kind": finding.kind,
        "code": finding.code,
        "message": finding.message,
        "culprits": list(finding.culprits),
        "locations": [
            {"rank": at.rank, "file": at.file, "line": at.line} for at in finding.locations
        ],
        "text": finding.text,
    }


def _rank(rank: RankResult) -> dict[str, Any]:
    error = rank.error
    return {
        "rank": rank.rank,
        "status": rank.status,
        "error": error
        and {"type": error.type, "message": error.message, "traceback": error.traceback},
        "stdout": rank.stdout,
        "stderr": rank.stderr,
    }

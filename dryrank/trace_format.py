"""The trace as a result file holds it. docs/results.md describes the keys."""

from __future__ import annotations

from collections import Counter
from typing import Any

from dryrank.report import shorten
from emulator.trace.records import Call, Trace
from emulator.trace.source import Site
from emulator.trace.units import to_seconds

CALLS_KEPT_PER_RANK = 2000


def export_trace(trace: Trace) -> dict[str, Any]:
    """Each rank's latest calls, as the Flight Recorder keeps them."""
    seen: Counter[int] = Counter()
    kept = []
    for call in reversed(trace.calls):
        if call.posted <= trace.duration:
            seen[call.rank] += 1
            if seen[call.rank] <= CALLS_KEPT_PER_RANK:
                kept.append(call)
    sites: dict[Site, int] = {}
    calls = [
        _call(call, sites.setdefault(call.site._replace(handling=None), len(sites)), trace.duration)
        for call in reversed(kept)
    ]
    return {
        "groups": [
            {
                "name": group.name,
                "ranks": list(group.members),
                "default": group.is_default,
                "backend": group.backend,
            }
            for group in trace.groups
        ],
        "sites": [_site(site) for site in sites],
        "calls": calls,
        "calls_left_out": seen.total() - len(kept),
        "choices": [[place, pick] for place, pick in enumerate(trace.choices) if pick],
    }


def _site(site: Site) -> dict[str, Any]:
    frames = [
        {"file": shorten(frame.file), "line": frame.line, "function": frame.function}
        for frame in site.frames
    ]
    return {"frames": frames, "api": site.api, "via": site.via}


def _call(call: Call, site: int, end_of_run: int) -> dict[str, Any]:
    signature, members = call.signature, call.group.members
    ended = call.ended if call.ended is not None and call.ended <= end_of_run else None
    optional = {
        "dtype": signature.dtype or None,
        "shapes": [list(shape) for shape in signature.shapes] or None,
        "reduce_op": signature.reduce_op,
        "root": None if signature.root is None else members[signature.root],
        "peer": call.peer,
        "tag": signature.tag or None,
        "marks": list(filter(None, call.marks)) or None,
        "error": None if ended is None else call.error,
    }
    return {
        "rank": call.rank,
        "group": call.group.id,
        "seq": call.seq,
        "kind": signature.kind.value,
        "bytes": signature.nbytes,
        "site": site,
        "posted": to_seconds(call.posted),
        "ended": None if ended is None else to_seconds(ended),
        **{key: value for key, value in optional.items() if value is not None},
    }

"""The times of operations in the result of a hardware run."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from dryrank.fitting.measurements import Measurement
from dryrank.fitting.nccl_tests import COLLECTIVES
from dryrank.report.reading import read_result
from emulator.errors import InputError
from emulator.model.operations import OPERATIONS, Kind
from emulator.model.units import SECOND

_TIMED = {*COLLECTIVES.values(), "recv"}


def read_hardware_result(file: str) -> list[Measurement]:
    data = read_result(file)
    entries = [it["result"] for it in data["scenarios"]] if "scenarios" in data else [data]
    results = [entry.get("hardware", entry) for entry in entries if entry is not None]
    real = [it for it in results if it.get("mode") == "hardware" and it.get("trace")]
    if not real:
        raise InputError(f"{file}: this run was emulated; fit to one made with --hardware")
    if any("machines" not in result["trace"] for result in real):
        raise InputError(f"{file}: it does not say where the ranks ran; make the run anew")
    found = [it for result in real for it in _measure(result["trace"], len(result["ranks"]))]
    if not found:
        raise InputError(f"{file}: no operation in it ended well on all its ranks")
    return found


def _measure(trace: dict[str, Any], world: int) -> Iterator[Measurement]:
    """From when the last member came to when the last was done."""
    operations: defaultdict[object, list[dict[str, Any]]] = defaultdict(list)
    for call in trace["calls"]:
        if call["kind"] in _TIMED and call["ended"] is not None and "error" not in call:
            operations[_identity(call)].append(call)
    for calls in operations.values():
        first, group = calls[0], trace["groups"][calls[0]["group"]]
        is_message = first["kind"] in ("send", "recv")
        ranks = tuple(sorted(call["rank"] for call in calls))
        began = max(call.get("started") or call["posted"] for call in calls)
        time = (max(call["ended"] for call in calls) - began) * trace.get("time_scale", 1) * SECOND
        is_alike = len({call["bytes"] for call in calls}) == 1
        if len(ranks) == (2 if is_message else len(group["ranks"])) and is_alike and time > 0:
            backend = "gloo" if group.get("backend", "gloo") == "gloo" else "nccl"
            shares = len(ranks) if trace["sites"][first["site"]]["api"] == "all_to_all" else 1
            load = OPERATIONS[Kind(first["kind"])].load(first["bytes"] * shares, len(ranks))
            yield Measurement(backend, trace["machines"], world, ranks, load, time)


def _identity(call: dict[str, Any]) -> object:
    if call["kind"] == "send":
        return call["group"], call["rank"], call["seq"]
    if call["kind"] == "recv":
        return call["group"], call.get("peer"), call.get("partner")
    return call["group"], call["kind"], call["seq"]

"""The times of operations in the result of a hardware run."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from dryrank.fitting.machine import MeasuredTime
from dryrank.fitting.nccl_tests import COLLECTIVES
from dryrank.report.reading import read_result
from dryrank.report.saved_runs import sections_of
from dryrank.report.schema import CallRecord, TraceRecord
from emulator.backends.registry import DEFAULT_BACKEND, traits_of_real_group
from emulator.errors import InputError
from emulator.model.operations import OPERATIONS, OpKind
from emulator.model.units import SECOND

_TIMED = {*COLLECTIVES.values(), "recv"}


def read_hardware_result(file: str) -> list[MeasuredTime]:
    runs = [section.runs[-1] for section in sections_of(read_result(file)) if section.runs]
    real = [(run.trace, len(run.ranks)) for run in runs if run.mode == "hardware" and run.trace]
    if not real:
        raise InputError(f"{file}: this run was emulated; fit to one made with --hardware")
    if any(trace.machines is None for trace, _ in real):
        raise InputError(f"{file}: it does not say where the ranks ran; make the run anew")
    found = [measured for trace, world in real for measured in _measure(trace, world)]
    if not found:
        raise InputError(f"{file}: no operation in it ended well on all its ranks")
    return found


def _measure(trace: TraceRecord, world: int) -> Iterator[MeasuredTime]:
    """An operation lasts from when its last member starts until its last member ends."""
    operations: defaultdict[object, list[CallRecord]] = defaultdict(list)
    for call in trace.calls:
        if call["kind"] in _TIMED and call["ended"] is not None and "error" not in call:
            operations[_operation_key(call)].append(call)
    for calls in operations.values():
        first, group = calls[0], trace.groups[calls[0]["group"]]
        is_message = first["kind"] in ("send", "recv")
        ranks = tuple(sorted(call["rank"] for call in calls))
        began = max(call.get("started") or call["posted"] for call in calls)
        ended = max(call["ended"] or 0 for call in calls)
        time = (ended - began) * (trace.time_scale or 1) * SECOND
        has_equal_sizes = len({call["bytes"] for call in calls}) == 1
        if len(ranks) == (2 if is_message else len(group.ranks)) and has_equal_sizes and time > 0:
            backend = traits_of_real_group(group.backend or DEFAULT_BACKEND.traits.name).cost_model
            shares = len(ranks) if trace.sites[first["site"]].api == "all_to_all" else 1
            load = OPERATIONS[OpKind(first["kind"])].load(first["bytes"] * shares, len(ranks))
            yield MeasuredTime(backend, trace.machines or 1, world, ranks, load, time)


def _operation_key(call: CallRecord) -> object:
    if call["kind"] == "send":
        return call["group"], call["rank"], call["seq"]
    if call["kind"] == "recv":
        return call["group"], call.get("peer"), call.get("partner")
    return call["group"], call["kind"], call["seq"]

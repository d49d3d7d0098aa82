"""What a dump holds, given one rank's entries and the calls that they stand for."""

from __future__ import annotations

import functools
import json
import pickle
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from emulator.model.operations import POINT_TO_POINT
from emulator.model.recorder_entries import DumpOptions, Entry
from emulator.model.source import CallSite, Frame
from emulator.model.tensors import scalar_type_name
from emulator.model.trace.callers import API_FILE, CALLERS
from emulator.model.trace.calls import Call, Group
from emulator.model.units import MILLISECOND

VERSION = "2.10"
_STATUS = "last_enqueued_collective", "last_started_collective", "last_completed_collective"

Contents = dict[str, Any]
Recorded = tuple[Entry, Call]


class Moment(NamedTuple):
    """When a dump is made."""

    now: int
    epoch: int  # what the wall clock read at time 0


class _State(NamedTuple):
    started: int | None = None
    completed: int | None = None
    is_retired: bool = False


def contents_of(
    recorded: Sequence[Recorded],
    groups: Mapping[tuple[str, str], Group],
    moment: Moment,
    options: DumpOptions,
) -> Contents:
    """`groups` is by name and description."""
    states = _states(recorded, moment.now, options.is_fed_by_a_hook)
    contents: Contents = {
        "version": VERSION,
        "comm_lib_version": options.library_version,
        "pg_config": {
            name: {"name": name, "desc": description, "ranks": _ranks_text(group)}
            for (name, description), group in groups.items()
        },
        "pg_status": _status(recorded, states),
    }
    if options.has_entries:
        first = max(len(recorded) - options.size, 0)
        contents["entries"] = [
            _fields(entry, call, state, moment.epoch, options.has_stacks)
            for (entry, call), state in zip(recorded[first:], states[first:], strict=True)
            if not (options.is_only_active and state.completed is not None)
        ]
    return contents


def as_pickle(contents: Contents) -> bytes:
    return pickle.dumps(contents, protocol=2)


def as_json(contents: Contents) -> bytes:
    """This form has numbers as text in the status, 0 for no time, and never an empty list."""
    status = {
        group: {key: str(number) for key, number in numbers.items()}
        for group, numbers in contents["pg_status"].items()
    }
    entries = [
        {key: 0 if value is None else value for key, value in entry.items()}
        for entry in contents.get("entries", ())
    ]
    result = {**contents, "pg_status": status, "entries": entries}
    if not entries:
        del result["entries"]
    return json.dumps(result, sort_keys=True, separators=(",", ":")).encode()


def _states(recorded: Sequence[Recorded], now: int, is_hooked: bool) -> list[_State]:
    """The calls of a batch have the same numbers, and its closing entry stands for them all."""

    def numbers(entry: Entry) -> tuple[int, int, int]:
        return entry.pg_id, entry.collective_seq_id, entry.p2p_seq_id

    batches = defaultdict[tuple[int, int, int], list[Call]](list)
    for entry, call in recorded:
        if not entry.has_state:
            batches[numbers(entry)].append(call)
    return [
        _state([*batches.get(numbers(entry), ()), call], entry.is_timed, now, is_hooked)
        if entry.has_state
        else _State()
        for entry, call in recorded
    ]


def _state(calls: Sequence[Call], is_timed: bool, now: int, is_hooked: bool) -> _State:
    started = calls[0].arrival if is_timed else None
    ends = [call.ended for call in calls if call.ended is not None and call.ended <= now]
    is_over = len(ends) == len(calls)
    has_succeeded = is_over and all(call.error is None for call in calls)
    # By itself, Gloo retires entries without completing them.
    if not (calls[0].group.traits.records_completion or (is_hooked and has_succeeded)):
        return _State(is_retired=is_over)
    if has_succeeded:
        return _State(started, max(ends), is_retired=True)
    return _State(started)


def _status(recorded: Sequence[Recorded], states: Sequence[_State]) -> dict[str, dict[str, int]]:
    found: dict[str, dict[str, int]] = {}
    for (entry, call), state in zip(recorded, states, strict=True):
        is_message = call.signature.kind in POINT_TO_POINT  # unlike `is_p2p`, for a batch too
        status = found.setdefault(str(entry.pg_id), dict.fromkeys(_STATUS, -1))
        reached = True, state.started is not None, state.is_retired
        for key, has_reached in zip(_STATUS, reached, strict=True):
            if has_reached:
                status[key] = entry.p2p_seq_id if is_message else entry.collective_seq_id
    return found


def _fields(entry: Entry, call: Call, state: _State, epoch: int, has_stacks: bool) -> Contents:
    form, (started, completed, is_retired) = entry.form, state
    progress = "scheduled" if started is None else "started"
    fields = {
        "record_id": entry.record_id,
        "pg_id": entry.pg_id,
        "process_group": entry.process_group,
        "collective_seq_id": entry.collective_seq_id,
        "p2p_seq_id": entry.p2p_seq_id,
        "op_id": entry.op_id,
        "is_p2p": entry.is_p2p,
        "time_created_ns": epoch + call.posted,
        "timeout_ms": entry.timeout // MILLISECOND,
        "thread_id": "0",
        "thread_name": "python",
        "profiling_name": f"{call.group.traits.recorder}:{form.name}",
        "input_sizes": [list(shape) for shape in form.inputs],
        "output_sizes": [list(shape) for shape in form.outputs],
        "input_dtypes": list(map(scalar_type_name, form.input_dtypes)),
        "output_dtypes": list(map(scalar_type_name, form.output_dtypes)),
        "state": progress if completed is None else "completed",
        "retired": is_retired,
        "time_discovered_started_ns": None if started is None else epoch + started,
        "time_discovered_completed_ns": None if completed is None else epoch + completed,
    }
    if has_stacks:
        fields["frames"] = _stack_of(call.site._replace(handling=None))
    if started is not None and completed is not None:
        fields["duration_ms"] = (completed - started) / MILLISECOND
    return fields


@functools.lru_cache(maxsize=64)
def _ranks_text(group: Group) -> str:
    return str(list(group.members))


@functools.lru_cache(maxsize=1024)
def _stack_of(site: CallSite) -> list[dict[str, object]]:
    """A trace keeps only the user's frames, so up to two made-up frames stand for torch's."""
    frames = list(site.lines)
    if site.via is not None:
        path = next(path for path, name in CALLERS.items() if name == site.via)
        file = path if path.endswith(".py") else f"{path}__init__.py"
        frames.insert(0, Frame(f"torch/{file}", 0, "<module>"))
    if site.api is not None:
        frames.insert(0, Frame(f"torch/{API_FILE}", 0, site.api))
    return [
        {"name": frame.function, "filename": frame.file, "line": frame.line} for frame in frames
    ]

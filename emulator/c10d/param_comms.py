"""The `record_param_comms` events, in which a profile says what each NCCL call was about.

Only C++ can give an event such arguments. So these are recorded with a number after their name,
and get their arguments when the trace is exported.
"""

from __future__ import annotations

import contextlib
import gzip
import itertools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.autograd import profiler, profiler_util

from emulator.client.groups import GroupClient
from emulator.model.calls import CallSpec
from emulator.model.tensors import scalar_type_name
from emulator.runtime.current_rank import current
from emulator.runtime.patches import Patches
from emulator.runtime.rank import Rank

_EVENT = "record_param_comms"
_NUMBERED = f"{_EVENT}#"
_GZIP = b"\x1f\x8b"


class _EventArguments(list[dict[str, object]]):
    """A rank's, by the number in the event's name."""

    def __init__(self, rank: Rank) -> None:
        super().__init__()


def record_call(
    rank: Rank, group: GroupClient, process_group: dist.ProcessGroup, call: CallSpec, name: str
) -> None:
    members = list(group.spec.declared or range(group.size))
    strides = {after - before for before, after in itertools.pairwise(members)} or {0}
    tensors = call.inputs or call.outputs
    arguments = {
        "Collective name": name,
        "dtype": scalar_type_name(tensors[0].dtype) if tensors else "Byte",
        "In msg nelems": call.numels[0],
        "Out msg nelems": call.numels[1],
        "In split size": str(list(call.input_splits)),
        "Out split size": str(list(call.output_splits)),
        "Group size": group.size,
        "Global rank start": members[0],
        "Global rank stride": strides.pop() if len(strides) == 1 else -1,
        "Process Group Name": process_group.group_name,
        "Process Group Description": process_group.group_desc,
        "Process Group Ranks": str(members),
        "Rank": group.position,
    }
    _record(rank, arguments)


def record_wait(rank: Rank, group: GroupClient) -> None:
    _record(rank, {"Collective name": "wait", "dtype": "Byte", "Rank": group.position})


def _record(rank: Rank, arguments: dict[str, Any]) -> None:
    recorded = rank.part(_EventArguments)
    event = torch.autograd._record_function_with_args_enter(f"{_NUMBERED}{len(recorded)}")
    torch.autograd._record_function_with_args_exit(event)
    recorded.append(arguments)


def _new_event(init: Callable[..., None], event: Any, /, *args: Any, **kwargs: Any) -> None:
    init(event, *args, **kwargs)
    if event.name.startswith(_NUMBERED):
        event.name = _EVENT


def _export(export: Callable[..., Any], session: Any, path: str, *args: Any, **kwargs: Any) -> Any:
    result = export(session, path, *args, **kwargs)
    if (rank := current()) and (recorded := rank.part(_EventArguments)):
        # Kineto does not raise for a file that it cannot write, so neither does this.
        with contextlib.suppress(OSError, ValueError):
            _fill_in(Path(path), recorded)
    return result


def _fill_in(path: Path, recorded: _EventArguments) -> None:
    data = path.read_bytes()
    is_compressed = data.startswith(_GZIP)
    trace = json.loads(gzip.decompress(data) if is_compressed else data)
    for event in trace if isinstance(trace, list) else trace["traceEvents"]:
        if event.get("name", "").startswith(_NUMBERED):
            event["args"] |= recorded[int(event["name"].removeprefix(_NUMBERED))]
            event["name"] = _EVENT
    data = json.dumps(trace).encode()
    path.write_bytes(gzip.compress(data) if is_compressed else data)


def install(patches: Patches) -> None:
    patches.wrap(profiler_util.FunctionEvent, "__init__", _new_event)
    patches.wrap(profiler.profile, "export_chrome_trace", _export)

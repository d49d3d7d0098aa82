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
from typing import TYPE_CHECKING, Any

import torch
from torch.autograd import profiler, profiler_util

from emulator.c10d.invocations import Invocation
from emulator.runtime import memory
from emulator.runtime.patches import Patches
from emulator.runtime.rank import Rank, current

if TYPE_CHECKING:
    from emulator.c10d.backends import Backend

_EVENT = "record_param_comms"
_NUMBERED = f"{_EVENT}#"
_GZIP = b"\x1f\x8b"
# The others are named as their operators are.
_NAMES = {"allgather_": "all_gather", "alltoall_": "all_to_all", "alltoall_base_": "all_to_allv"}
_NAMES_ON_NCCL2 = _NAMES | {"allreduce_": "all_reduce"}


class _Arguments(list[dict[str, object]]):
    def __init__(self, rank: Rank) -> None:
        super().__init__()


def record_call(backend: Backend, call: Invocation) -> None:
    if not torch.autograd._profiler_enabled():
        return
    members = list(backend.enrolment.declared or range(backend.size()))
    strides = {after - before for before, after in itertools.pairwise(members)} or {0}
    inputs, outputs = call.inputs or call.outputs, call.outputs or call.inputs
    names = _NAMES if backend.name() == "nccl" else _NAMES_ON_NCCL2
    arguments = {
        "Collective name": names.get(call.name, call.name.rstrip("_")),
        "dtype": memory.type_name(inputs[0].dtype) if inputs else "Byte",
        "In msg nelems": sum(tensor.numel() for tensor in inputs),
        "Out msg nelems": sum(tensor.numel() for tensor in outputs),
        "In split size": str(list(call.get("input_split_sizes", ()))),
        "Out split size": str(list(call.get("output_split_sizes", ()))),
        "Group size": backend.size(),
        "Global rank start": members[0],
        "Global rank stride": strides.pop() if len(strides) == 1 else -1,
        "Process Group Name": call.group.group_name,
        "Process Group Description": call.group.group_desc,
        "Process Group Ranks": str(members),
        "Rank": backend.rank(),
    }
    _record(backend.owner, arguments)


def record_wait(backend: Backend) -> None:
    if torch.autograd._profiler_enabled():
        _record(backend.owner, {"Collective name": "wait", "dtype": "Byte", "Rank": backend.rank()})


def _record(rank: Rank, arguments: dict[str, Any]) -> None:
    recorded = rank.part(_Arguments)
    event = torch.autograd._record_function_with_args_enter(f"{_NUMBERED}{len(recorded)}")
    torch.autograd._record_function_with_args_exit(event)
    recorded.append(arguments)


def _new_event(init: Callable[..., None], event: Any, /, *args: Any, **kwargs: Any) -> None:
    init(event, *args, **kwargs)
    if event.name.startswith(_NUMBERED):
        event.name = _EVENT


def _export(export: Callable[..., Any], session: Any, path: str, *args: Any, **kwargs: Any) -> Any:
    result = export(session, path, *args, **kwargs)
    if (rank := current()) and (recorded := rank.part(_Arguments)):
        # Kineto itself only logs a file that it cannot write.
        with contextlib.suppress(OSError, ValueError):
            _fill_in(Path(path), recorded)
    return result


def _fill_in(path: Path, recorded: _Arguments) -> None:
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

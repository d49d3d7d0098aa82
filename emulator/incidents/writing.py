"""From a trace to the dumps that torch would have written at the end of the run."""

from __future__ import annotations

import functools
import itertools
import math
import pickle
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from emulator.backends.registry import DEFAULT_BACKEND
from emulator.diagnosis.findings import partition
from emulator.diagnosis.history import History
from emulator.incidents import stacks
from emulator.incidents.vocabulary import BATCH_ENDS, DEFAULT_DESCRIPTION, DTYPES, NO_DESCRIPTION
from emulator.model.operations import OPERATIONS, POINT_TO_POINT, OpKind, RecorderNames, Shape
from emulator.model.tensors import itemsize
from emulator.model.trace.calls import Call, Group
from emulator.model.trace.trace import Trace
from emulator.model.trace.trimming import calls_kept
from emulator.model.units import MILLISECOND, SECOND
from emulator.network.patterns import Pattern

VERSION = "2.10"
RING = 2000
MARK = "written_by_dryrank"
# torch's analyzer treats adjacent entries with one number as a batch, and crashes on many real
# batches. So each message is written alone, with a number that no collective reaches.
_MESSAGE_SEQ_BASE = 1_000_000_000
_EPOCH = 1_700_000_000 * SECOND
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
# A backend without streams runs these as an all-reduce, and records that.
_RUN_AS_ALL_REDUCE = {OpKind.REDUCE_SCATTER, OpKind.SPARSE_ALL_REDUCE}


class _EntryForm(NamedTuple):
    """How an entry describes its operation."""

    name: str
    inputs: tuple[Shape, ...] = ()
    outputs: tuple[Shape, ...] = ()
    dtype: str = ""


class DumpWriter:
    """Builds each rank's dumps: one for each recorder that the run used."""

    def __init__(self, trace: Trace) -> None:
        self._end = trace.duration
        self._calls: defaultdict[tuple[int, str], list[Call]] = defaultdict(list)
        self._overwritten: Counter[tuple[int, str]] = Counter()
        self._record(trace)
        self._groups: defaultdict[tuple[int, str], list[Group]] = defaultdict(list)
        self._names: dict[Group, str] = {}
        for group in trace.groups:
            self._register_group(group)
        used = {backend for _, backend in self._calls}
        first = trace.groups[0].traits if trace.groups else DEFAULT_BACKEND.traits
        self.backends = sorted(used or {first.recorder})
        crashed = {} if trace.is_imported else History(trace).crashed
        self.dead = sorted(crashed) if len(crashed) < trace.world else []
        self.living = sorted(set(range(trace.world)).difference(self.dead))

    def _record(self, trace: Trace) -> None:
        """If the trace has dropped old calls, the ring buffer starts after the last gap."""
        for total in trace.trimmed:
            for rank in total.ranks if _is_recorded(total.group, total.kind) else ():
                self._overwritten[rank, total.group.traits.recorder] += total.calls
        calls = (call for call in trace.calls if call.posted <= trace.duration)
        for of_rank in partition(calls, lambda call: call.rank):
            start = len(of_rank) - calls_kept(trace.world) if trace.trimmed.calls else 0
            for index, call in enumerate(of_rank):
                if not _is_recorded(call.group, call.signature.kind):
                    continue
                if index >= start or call.ended is None or call.error is not None:
                    self._calls[call.rank, call.group.traits.recorder].append(call)
                else:
                    self._overwritten[call.rank, call.group.traits.recorder] += 1

    def _register_group(self, group: Group) -> None:
        """Renames a re-created group, which torch's analyzer would merge with the old one."""
        lists = [self._groups[rank, group.traits.recorder] for rank in group.members]
        is_taken = any(other.name == group.name for groups in lists for other in groups)
        self._names[group] = f"{group.name}.{group.id}" if is_taken else group.name
        for groups in lists:
            groups.append(group)

    def dump(self, rank: int, backend: str) -> bytes:
        groups = self._groups[rank, backend]
        entries = list(self._entries(rank, backend))
        content = {
            MARK: True,
            "version": VERSION,
            "comm_lib_version": "",
            "pg_config": {
                self._names[group]: {
                    "name": self._names[group],
                    "desc": _description(group),
                    "ranks": _ranks_text(group),
                }
                for group in groups
            },
            "pg_status": _status(entries),
            "entries": entries[-RING:],
        }
        return pickle.dumps(content, protocol=2)

    def _entries(self, rank: int, backend: str) -> Iterator[dict[str, Any]]:
        calls, groups = self._calls[rank, backend], self._groups[rank, backend]
        records = itertools.count(self._overwritten[rank, backend])
        seqs = dict.fromkeys(groups, 0)
        for call in reversed(calls):  # a message carries the number of the collective before it
            if call.signature.kind not in POINT_TO_POINT:
                seqs[call.group] = call.seq - 1
        messages, operations = Counter[Group](), Counter[Group]()
        for call in calls:
            group = call.group
            if is_message := call.signature.kind in POINT_TO_POINT:
                messages[group] += 1
            else:
                seqs[group] = call.seq
            forms = _forms(call)
            for form in forms:
                operations[group] += form.name not in BATCH_ENDS
                yield {
                    "record_id": next(records),
                    "pg_id": groups.index(group),
                    "process_group": (self._names[group], _description(group)),
                    "collective_seq_id": seqs[group],
                    "p2p_seq_id": messages[group] and _MESSAGE_SEQ_BASE + messages[group],
                    "op_id": operations[group],
                    "is_p2p": is_message,
                    "time_created_ns": _EPOCH + call.posted,
                    "timeout_ms": group.timeout // MILLISECOND,
                    "thread_id": "0",
                    "thread_name": "python",
                    "frames": _stack(call.site._replace(handling=None)),
                    **_operation_fields(backend, form),
                    **self._state(call, is_last_part=form is forms[-1]),
                }

    def _state(self, call: Call, is_last_part: bool) -> dict[str, Any]:
        """Gloo retires entries without completing them. NCCL completes only a batch's last one."""
        is_over = call.ended is not None and call.ended <= self._end
        only_retires = not call.group.traits.records_completion
        is_completed = is_over and is_last_part and not only_retires and call.error is None
        time = _EPOCH + (call.ended or 0) if is_completed else None
        return {
            "state": "completed" if is_completed else "scheduled",
            "retired": is_completed or (only_retires and is_over),
            "time_discovered_started_ns": None,
            "time_discovered_completed_ns": time,
        }


_stack = functools.lru_cache(maxsize=1024)(stacks.stack_of)


def _is_recorded(group: Group, kind: OpKind) -> bool:
    spec = OPERATIONS[kind]
    return group.traits.records_messages or not (spec.is_message or spec.recorder is None)


def _description(group: Group) -> str:
    return DEFAULT_DESCRIPTION if group.is_default else group.dimension or NO_DESCRIPTION


@functools.lru_cache(maxsize=64)
def _ranks_text(group: Group) -> str:
    return str(list(group.members))


def _status(entries: list[dict[str, Any]]) -> dict[str, dict[str, int]]:
    found: dict[str, dict[str, int]] = {}
    keys = "last_enqueued_collective", "last_started_collective", "last_completed_collective"
    for entry in entries:
        status = found.setdefault(str(entry["pg_id"]), dict.fromkeys(keys, -1))
        number = entry["p2p_seq_id" if entry["is_p2p"] else "collective_seq_id"]
        status.update(dict.fromkeys(keys[::2] if entry["retired"] else keys[:1], number))
    return found


def _operation_fields(backend: str, form: _EntryForm) -> dict[str, Any]:
    dtype = _DTYPE_NAMES.get(form.dtype, form.dtype)
    return {
        "profiling_name": f"{backend}:{form.name}",
        "input_sizes": [list(shape) for shape in form.inputs],
        "output_sizes": [list(shape) for shape in form.outputs],
        "input_dtypes": [dtype] * len(form.inputs),
        "output_dtypes": [dtype] * len(form.outputs),
    }


def _forms(call: Call) -> list[_EntryForm]:
    """Returns the entries for one call. Uneven shares are recorded as a batch of several."""
    signature, names = call.signature, OPERATIONS[call.signature.kind].recorder
    is_uneven = len(signature.shapes) > 1 and call.site.api == signature.kind.value
    if is_uneven and call.group.traits.uses_streams and names and names.uneven_part:
        part, dtype = names.uneven_part, signature.dtype
        parts = [_EntryForm(part, (shape,), (shape,), dtype) for shape in signature.shapes]
        return [*parts, _EntryForm(names.uneven_end)]
    # A monitored barrier has no name of its own, and is written as a barrier.
    return [_form(call, names or OPERATIONS[OpKind.BARRIER].recorder or RecorderNames())]


def _form(call: Call, names: RecorderNames) -> _EntryForm:
    signature, kind = call.signature, call.signature.kind
    if not call.group.traits.uses_streams:
        name = (OpKind.ALL_REDUCE if kind in _RUN_AS_ALL_REDUCE else kind).value
    elif names.always:  # a barrier, which is an all-reduce of one float
        return _EntryForm(names.always, ((1,),), ((1,),), "float32")
    elif kind in POINT_TO_POINT:
        arrow = "->" if kind is OpKind.SEND else "<-"
        name = f"{kind.value} {call.position}{arrow}{signature.peer}"
    elif len(signature.shapes) > 1:
        name = names.coalesced or kind.value
    elif (call.site.api or "").endswith(("_tensor", "_single")):
        name = names.single or kind.value
    else:
        name = kind.value
    return _EntryForm(name, *_tensors(call, name), signature.dtype)


def _tensors(call: Call, name: str) -> tuple[tuple[Shape, ...], tuple[Shape, ...]]:
    signature, size, shapes = call.signature, len(call.group.members), call.signature.shapes
    stacked = tuple((size, *shape) for shape in shapes)
    pattern, is_root = OPERATIONS[signature.kind].pattern, call.position == signature.root
    if name == "_all_gather_base":
        return shapes, tuple((size * math.prod(shape[:1]), *shape[1:]) for shape in shapes)
    if pattern is Pattern.ALL_GATHER:
        return shapes, stacked
    if pattern is Pattern.REDUCE_SCATTER and name != "all_reduce":
        return shapes, tuple(_share(shape, size, name) for shape in shapes)
    if pattern is Pattern.GATHER:
        return shapes, stacked if is_root else ()
    if pattern is Pattern.SCATTER:
        return stacked if is_root else (), shapes
    if pattern is Pattern.ALL_TO_ALL and len({*signature.sends, *signature.receives}) > 1:
        width = itemsize(signature.dtype) if signature.dtype in _DTYPE_NAMES else 1
        return ((signature.numel,),), ((sum(signature.receives) // width,),)
    return shapes, shapes


def _share(whole: Shape, size: int, name: str) -> Shape:
    if name == "reduce_scatter" and whole[:1] == (size,):
        return whole[1:]
    divides = whole and not whole[0] % size
    return (whole[0] // size, *whole[1:]) if divides else (math.prod(whole) // size,)

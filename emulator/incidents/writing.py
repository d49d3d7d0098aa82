"""From a trace to the dumps that torch would have written at the end of the run."""

from __future__ import annotations

import functools
import itertools
import math
import pickle
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from emulator.diagnosis.findings import partition
from emulator.diagnosis.history import History
from emulator.incidents import stacks
from emulator.incidents.vocabulary import (
    BATCH_ENDS,
    DEFAULT_DESCRIPTION,
    DTYPES,
    NO_DESCRIPTION,
)
from emulator.model.operations import POINT_TO_POINT, Kind, Shape, Signature
from emulator.model.trace.records import Call, Group, Trace
from emulator.model.trace.trimming import calls_kept
from emulator.model.units import MILLISECOND, SECOND

VERSION = "2.10"
RING = 2000
BACKENDS = ("gloo", "nccl")  # UCC has no recorder, so its calls are written as NCCL's
MARK = "written_by_dryrank"
# torch's analyzer takes neighbours of one number for a batch, even a message and a collective, and
# crashes on many real batches. So each message is written by itself, and numbered far away.
_BEFORE_MESSAGES = 1_000_000_000
_EPOCH = 1_700_000_000 * SECOND
_DTYPES = {dtype: (name, width) for name, (dtype, width) in DTYPES.items()}
_NOT_ON_GLOO = {*POINT_TO_POINT, Kind.MONITORED_BARRIER}
_GLOO_NAMES = dict.fromkeys([Kind.REDUCE_SCATTER, Kind.SPARSE_ALL_REDUCE], "all_reduce")
_COALESCED = {
    Kind.ALL_REDUCE: "allreduce_coalesced",
    Kind.ALL_GATHER: "all_gather_into_tensor_coalesced",
    Kind.REDUCE_SCATTER: "reduce_scatter_tensor_coalesced",
}
_IN_ONE_TENSOR = {Kind.ALL_GATHER: "_all_gather_base", Kind.REDUCE_SCATTER: "_reduce_scatter_base"}
_UNEVEN_PARTS = {Kind.ALL_GATHER: "_broadcast_oop", Kind.REDUCE_SCATTER: "_reduce_oop"}


class _Form(NamedTuple):
    """How an entry describes its operation."""

    name: str
    inputs: tuple[Shape, ...] = ()
    outputs: tuple[Shape, ...] = ()
    dtype: str = ""


class Recorders:
    """Every rank's two ring buffers."""

    def __init__(self, trace: Trace) -> None:
        self._end = trace.duration
        self._calls: defaultdict[tuple[int, str], list[Call]] = defaultdict(list)
        self._overwritten: Counter[tuple[int, str]] = Counter()
        self._record(trace)
        self._groups: defaultdict[tuple[int, str], list[Group]] = defaultdict(list)
        self._names: dict[Group, str] = {}
        for group in trace.groups:
            self._enrol(group)
        used = {backend for _, backend in self._calls} or set(map(_backend, trace.groups[:1]))
        self.backends = sorted(used or {"gloo"})
        crashed = {} if trace.is_imported else History(trace).crashed
        self.dead = sorted(crashed) if len(crashed) < trace.world else []
        self.living = sorted(set(range(trace.world)).difference(self.dead))

    def _record(self, trace: Trace) -> None:
        """Where the trace has let old calls go, the ring starts after the last gap."""
        for total in trace.trimmed:
            for rank in total.ranks if _is_recorded(total.group, total.kind) else ():
                self._overwritten[rank, _backend(total.group)] += total.calls
        calls = (call for call in trace.calls if call.posted <= trace.duration)
        for own in partition(calls, lambda call: call.rank):
            start = len(own) - calls_kept(trace.world) if trace.trimmed.calls else 0
            for index, call in enumerate(own):
                if not _is_recorded(call.group, call.signature.kind):
                    continue
                if index >= start or call.ended is None or call.error is not None:
                    self._calls[call.rank, _backend(call.group)].append(call)
                else:
                    self._overwritten[call.rank, _backend(call.group)] += 1

    def _enrol(self, group: Group) -> None:
        """torch's analyzer would take a new life of a group for the old one, under one name."""
        owns = [self._groups[rank, _backend(group)] for rank in group.members]
        is_taken = any(other.name == group.name for own in owns for other in own)
        self._names[group] = f"{group.name}.{group.id}" if is_taken else group.name
        for own in owns:
            own.append(group)

    def dump(self, rank: int, backend: str) -> bytes:
        groups = self._groups[rank, backend]
        entries = list(self._entries(rank, backend))
        content = {
            MARK: True,
            "version": VERSION,
            "comm_lib_version": "",
            "pg_config": {
                self._names[it]: {"name": self._names[it], "desc": _about(it), "ranks": _listed(it)}
                for it in groups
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
                    "process_group": (self._names[group], _about(group)),
                    "collective_seq_id": seqs[group],
                    "p2p_seq_id": messages[group] and _BEFORE_MESSAGES + messages[group],
                    "op_id": operations[group],
                    "is_p2p": is_message,
                    "time_created_ns": _EPOCH + call.posted,
                    "timeout_ms": group.timeout // MILLISECOND,
                    "thread_id": "0",
                    "thread_name": "python",
                    "frames": _stack(call.site._replace(handling=None)),
                    **_described(backend, form),
                    **self._state(call, is_its_own=form is forms[-1]),
                }

    def _state(self, call: Call, is_its_own: bool) -> dict[str, Any]:
        """Gloo only ever retires an entry, and NCCL never completes the parts of one."""
        is_over = call.ended is not None and call.ended <= self._end
        is_gloo = call.group.backend == "gloo"
        is_completed = is_over and is_its_own and not is_gloo and call.error is None
        time = _EPOCH + (call.ended or 0) if is_completed else None
        return {
            "state": "completed" if is_completed else "scheduled",
            "retired": is_completed or (is_gloo and is_over),
            "time_discovered_started_ns": None,
            "time_discovered_completed_ns": time,
        }


_stack = functools.lru_cache(maxsize=1024)(stacks.stack_of)


def _backend(group: Group) -> str:
    return "gloo" if group.backend == "gloo" else "nccl"


def _is_recorded(group: Group, kind: Kind) -> bool:
    return group.backend != "gloo" or kind not in _NOT_ON_GLOO


def _about(group: Group) -> str:
    return DEFAULT_DESCRIPTION if group.is_default else group.dimension or NO_DESCRIPTION


@functools.lru_cache(maxsize=64)
def _listed(group: Group) -> str:
    return str(list(group.members))


def _status(entries: list[dict[str, Any]]) -> dict[str, dict[str, int]]:
    found: dict[str, dict[str, int]] = {}
    keys = "last_enqueued_collective", "last_started_collective", "last_completed_collective"
    for entry in entries:
        status = found.setdefault(str(entry["pg_id"]), dict.fromkeys(keys, -1))
        number = entry["p2p_seq_id" if entry["is_p2p"] else "collective_seq_id"]
        status.update(dict.fromkeys(keys[::2] if entry["retired"] else keys[:1], number))
    return found


def _described(backend: str, form: _Form) -> dict[str, Any]:
    dtype = _DTYPES.get(form.dtype, (form.dtype,))[0]
    return {
        "profiling_name": f"{backend}:{form.name}",
        "input_sizes": [list(shape) for shape in form.inputs],
        "output_sizes": [list(shape) for shape in form.outputs],
        "input_dtypes": [dtype] * len(form.inputs),
        "output_dtypes": [dtype] * len(form.outputs),
    }


def _forms(call: Call) -> list[_Form]:
    signature = call.signature
    is_uneven = len(signature.shapes) > 1 and call.site.api == signature.kind.value
    if is_uneven and call.group.backend != "gloo" and signature.kind in _UNEVEN_PARTS:
        name = _UNEVEN_PARTS[signature.kind]
        end = next(it for it, kind in BATCH_ENDS.items() if kind is signature.kind)
        return [
            *(_Form(name, (it,), (it,), signature.dtype) for it in signature.shapes),
            _Form(end),
        ]
    return [_form(call)]


def _form(call: Call) -> _Form:
    signature, kind = call.signature, call.signature.kind
    if call.group.backend == "gloo":
        name = _GLOO_NAMES.get(kind, kind.value)
    elif kind in (Kind.BARRIER, Kind.MONITORED_BARRIER):
        return _Form("all_reduce_barrier", ((1,),), ((1,),), "float32")
    elif kind in POINT_TO_POINT:
        name = f"{kind.value} {call.position}{'->' if kind is Kind.SEND else '<-'}{signature.peer}"
    elif len(signature.shapes) > 1:
        name = _COALESCED.get(kind, kind.value)
    elif (call.site.api or "").endswith(("_tensor", "_single")):
        name = _IN_ONE_TENSOR.get(kind, kind.value)
    else:
        name = kind.value
    return _Form(name, *_tensors(call, name), signature.dtype)


def _tensors(call: Call, name: str) -> tuple[tuple[Shape, ...], tuple[Shape, ...]]:
    signature, size, own = call.signature, len(call.group.members), call.signature.shapes
    stacked = tuple((size, *shape) for shape in own)
    is_root = call.position == signature.root
    if name == "_all_gather_base":
        return own, tuple((size * math.prod(shape[:1]), *shape[1:]) for shape in own)
    if signature.kind is Kind.ALL_GATHER:
        return own, stacked
    if signature.kind is Kind.REDUCE_SCATTER and name != "all_reduce":
        return own, tuple(_share(shape, size, name) for shape in own)
    if signature.kind is Kind.GATHER:
        return own, stacked * is_root
    if signature.kind is Kind.SCATTER:
        return stacked * is_root, own
    if signature.kind is Kind.ALL_TO_ALL and len({*signature.sends, *signature.receives}) > 1:
        return ((signature.numel,),), ((_expected(signature),),)
    return own, own


def _share(whole: Shape, size: int, name: str) -> Shape:
    if name == "reduce_scatter" and whole[:1] == (size,):
        return whole[1:]
    divides = whole and not whole[0] % size
    return (whole[0] // size, *whole[1:]) if divides else (math.prod(whole) // size,)


def _expected(signature: Signature) -> int:
    return sum(signature.receives) // _DTYPES.get(signature.dtype, ("", 1))[1]

"""The entries that torch would have recorded for a trace's calls, from their signatures alone."""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator

from emulator.backends.nccl.entry_forms import barrier_form, message_name
from emulator.comm.recorder.contents import Recorded
from emulator.model.operations import OPERATIONS, POINT_TO_POINT, OpKind, RecorderNames, Shape
from emulator.model.recorder_entries import DEFAULT_DESCRIPTION, NO_DESCRIPTION, Entry, EntryForm
from emulator.model.tensors import itemsize
from emulator.model.trace.calls import Call, Group
from emulator.model.trace.trace import Trace
from emulator.model.trace.trimming import calls_kept
from emulator.network.patterns import Pattern

# torch's analyzer treats adjacent entries with one number as a batch, and crashes on many real
# batches. So each message is written alone, with a number that no collective reaches.
_MESSAGE_SEQ_BASE = 1_000_000_000
# A backend without streams runs these as an all-reduce, and records that.
_RUN_AS_ALL_REDUCE = {OpKind.REDUCE_SCATTER, OpKind.SPARSE_ALL_REDUCE}

_Recorder = tuple[int, str]  # a rank, and the name of one of its recorders


class RecordedCalls:
    """The calls and groups in each recorder of each rank, up to a time."""

    def __init__(self, trace: Trace, now: int) -> None:
        self._calls = defaultdict[_Recorder, list[Call]](list)
        self._overwritten = Counter[_Recorder]()
        self._record(trace, now)
        self._groups = defaultdict[_Recorder, list[Group]](list)
        self._names: dict[Group, tuple[str, str]] = {}
        for group in trace.groups:
            self._register_group(group)
        self.in_use = {recorder for _, recorder in self._calls}

    def _record(self, trace: Trace, now: int) -> None:
        """If the trace has dropped old calls, the ring buffer starts after the last gap."""
        for total in trace.trimmed:
            for rank in total.ranks if _is_recorded(total.group, total.kind) else ():
                self._overwritten[rank, total.group.traits.recorder] += total.calls
        by_rank = defaultdict[int, list[Call]](list)
        for call in trace.calls:
            if call.posted <= now:
                by_rank[call.rank].append(call)
        for of_rank in by_rank.values():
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
        name = f"{group.name}.{group.id}" if is_taken else group.name
        description = DEFAULT_DESCRIPTION if group.is_default else group.dimension
        self._names[group] = name, description or NO_DESCRIPTION
        for groups in lists:
            groups.append(group)

    def calls(self, rank: int, recorder: str) -> list[Call]:
        return self._calls[rank, recorder]

    def groups(self, rank: int, recorder: str) -> dict[tuple[str, str], Group]:
        return {self._names[group]: group for group in self._groups[rank, recorder]}

    def entries(self, rank: int, recorder: str) -> Iterator[Recorded]:
        calls, groups = self._calls[rank, recorder], self._groups[rank, recorder]
        records = itertools.count(self._overwritten[rank, recorder])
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
                is_last = form is forms[-1]
                operations[group] += len(forms) == 1 or not is_last
                entry = Entry(
                    record_id=next(records),
                    pg_id=groups.index(group),
                    process_group=self._names[group],
                    collective_seq_id=seqs[group],
                    p2p_seq_id=messages[group] and _MESSAGE_SEQ_BASE + messages[group],
                    op_id=operations[group],
                    is_p2p=is_message,
                    timeout=group.timeout,
                    form=form,
                    has_state=is_last,
                )
                yield entry, call


def _is_recorded(group: Group, kind: OpKind) -> bool:
    spec = OPERATIONS[kind]
    return group.traits.records_messages or not (spec.is_message or spec.recorder is None)


def _forms(call: Call) -> list[EntryForm]:
    """Returns the entries for one call. Uneven shares are recorded as a batch of several."""
    signature, names = call.signature, OPERATIONS[call.signature.kind].recorder
    is_uneven = len(signature.shapes) > 1 and call.site.api == signature.kind.value
    if is_uneven and call.group.traits.uses_streams and names and names.uneven_part:
        part, dtype = names.uneven_part, signature.dtype
        parts = [EntryForm.of_dtype(part, (shape,), (shape,), dtype) for shape in signature.shapes]
        return [*parts, EntryForm(names.uneven_end)]
    # A monitored barrier has no name of its own, and is written as a barrier.
    return [_form(call, names or OPERATIONS[OpKind.BARRIER].recorder or RecorderNames())]


def _form(call: Call, names: RecorderNames) -> EntryForm:
    signature, kind = call.signature, call.signature.kind
    if not call.group.traits.uses_streams:
        name = (OpKind.ALL_REDUCE if kind in _RUN_AS_ALL_REDUCE else kind).value
    elif names.always:
        return barrier_form(names.always)
    elif kind in POINT_TO_POINT:
        name = message_name(kind, call.position, signature.peer)
    elif len(signature.shapes) > 1:
        name = names.coalesced or kind.value
    elif (call.site.api or "").endswith(("_tensor", "_single")):
        name = names.single or kind.value
    else:
        name = kind.value
    return EntryForm.of_dtype(name, *_tensors(call, name), signature.dtype)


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
        width = itemsize(signature.dtype)
        return ((signature.numel,),), ((sum(signature.receives) // width,),)
    return shapes, shapes


def _share(whole: Shape, size: int, name: str) -> Shape:
    if name == "reduce_scatter" and whole[:1] == (size,):
        return whole[1:]
    divides = whole and not whole[0] % size
    return (whole[0] // size, *whole[1:]) if divides else (math.prod(whole) // size,)

"""How ranks, operations and times read in a diagnosis."""

from __future__ import annotations

import itertools
import re
from collections.abc import Collection, Iterable

from emulator.diagnosis.findings import Blame, Row, fold
from emulator.trace.operations import POINT_TO_POINT, Kind
from emulator.trace.records import PARENT, Call, Connecting, Group, Joining, KeyWait, Stall, Wait
from emulator.trace.source import Site
from emulator.trace.units import to_seconds

_MOST_RANGES = 8
_MOST_SHAPES = 3


def numbers(values: Iterable[int]) -> str:
    ordered = sorted(set(values))
    runs = [
        [value for _, value in run]
        for _, run in itertools.groupby(enumerate(ordered), lambda pair: pair[1] - pair[0])
    ]
    parts = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    if len(parts) > _MOST_RANGES:
        return f"{', '.join(parts[:_MOST_RANGES])} and {sum(map(len, runs[_MOST_RANGES:]))} more"
    return ", ".join(parts)


def ranks(values: Collection[int]) -> str:
    if PARENT in values:
        return "the parent"
    return f"{'rank' if len(values) == 1 else 'ranks'} {numbers(values)}"


def agree(text: str, count: int) -> str:
    """Resolve the marks of a row's leading verb: `wait[s]`, `[is|are]`."""
    verb, space, rest = text.partition(" ")
    verb = re.sub(r"\[(\w+)\|?(\w*)\]", lambda forms: forms[1 if count == 1 else 2], verb)
    return verb + space + rest


def they(values: Collection[int], text: str) -> str:
    return f"{ranks(values)} {agree(text, len(values))}"


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def duration(time: int) -> str:
    seconds = to_seconds(time)
    return f"{seconds * 1000:.3g} ms" if seconds < 1 else f"{round(seconds, 1):g} s"


def unsure(blame: Blame) -> str:
    return "" if blame.is_certain else "; with no minority, dryrank can't tell which is wrong"


def group(of: Group) -> str:
    if of.is_default:
        return "the default group"
    return f"the {f'{of.dimension} ' if of.dimension else ''}group of {ranks(of.members)}"


def name(call: Call) -> str:
    """The function that the program called, where that is one operation of this kind."""
    api, kind = call.site.api, call.signature.kind
    if kind is Kind.SPARSE_ALL_REDUCE:
        return "sparse all_reduce"
    if api is None or (call.site.via and not call.signature.pickled) or api == "batch_isend_irecv":
        return str(kind.value)
    return api


def place(call: Call) -> str:
    """Which operation of which group."""
    if call.signature.kind in POINT_TO_POINT:
        return f"{name(call)} on {group(call.group)}"
    return f"{name(call)} #{call.seq} on {group(call.group)}"


def operation(call: Call) -> str:
    """The call with its arguments, and who made it."""
    signature, members = call.signature, call.group.members
    arguments = []
    if signature.shapes and not signature.pickled:
        shapes = [f"{signature.dtype}{list(shape)}" for shape in signature.shapes]
        arguments += shapes[:_MOST_SHAPES] + ["..."] * (len(shapes) > _MOST_SHAPES)
    if signature.reduce_op not in (None, "SUM"):
        arguments.append(f"op={signature.reduce_op}")
    end = signature.peer if signature.root is None else signature.root
    is_source = signature.kind in (Kind.BROADCAST, Kind.SCATTER, Kind.RECV)
    if end is not None or signature.kind is Kind.RECV:
        arguments.append(
            f"{'src' if is_source else 'dst'}={'any' if end is None else members[end]}"
        )
    if signature.tag:
        arguments.append(f"tag={signature.tag}")
    return f"{name(call)}({', '.join(arguments)}){called_by(call.site)}"


def called_by(site: Site) -> str:
    return f", called by {site.via}" if site.via not in (None, "torch") else ""


def keys(wait: KeyWait) -> str:
    shown = ", ".join(map(repr, wait.keys[:3])) + ", ..." * (len(wait.keys) > 3)
    return f"the store {'key' if len(wait.keys) == 1 else 'keys'} {shown}"


def awaited(wait: Wait) -> str:
    """Completes "waits ..."."""
    match wait.subject:
        case Call() as call:
            return f"in {place(call)}"
        case Joining(enrolment=enrolment) if enrolment.is_lazy:
            whom = ranks(enrolment.declared) if enrolment.declared else "the default group"
            return f"in {wait.site.api or 'a first call'}, to connect {whom}"
        case Joining(enrolment=enrolment) if enrolment.declared:
            return f"in new_group({list(enrolment.declared)})"
        case Joining() | Connecting(is_server=True):
            return f"in {wait.site.api or 'the rendezvous'}"
        case Connecting(port=port):
            return f"for a store server on port {port}"
        case KeyWait() as subject:
            return f"for {keys(subject)}"
    return "outside torch.distributed"


_STALLS = {
    Stall.SLEEPING: "[is|are] asleep",
    Stall.POLLING: "sleep[s] in a loop that never ends",
    Stall.SPINNING: "[is|are] running without communicating",
    Stall.LOCKED: "[is|are] blocked on a lock, a queue or the like",
    Stall.OUTSIDE: "[is|are] blocked outside torch.distributed",
    Stall.FROZEN: "[is|are] stalled",
    Stall.OVERDUE: "[is|are] still running",
    Stall.SILENT: "made no further call",
}


def doing(wait: Wait) -> str:
    """A row's text for a rank that is in this wait."""
    subject = wait.subject
    if isinstance(subject, Stall):
        return _STALLS[subject]
    if isinstance(subject, Call):
        where = "" if subject.group.is_default else f" on {group(subject.group)}"
        call, _, caller = operation(subject).partition(", called by")
        return f"wait[s] in {call}{where}" + (f", called by{caller}" if caller else "")
    return f"wait[s] {awaited(wait)}{called_by(wait.site)}"


def rows(waits: Iterable[Wait]) -> tuple[Row, ...]:
    return fold((wait.rank, doing(wait), wait.site) for wait in waits)

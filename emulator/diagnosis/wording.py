"""How ranks, operations and times read in a diagnosis."""

from __future__ import annotations

import functools
import re
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence

from emulator.diagnosis.findings import MOST_ALIKE, Blame, Row, merge, partition
from emulator.diagnosis.ranges import in_ranges
from emulator.model.operations import KIND_SYNONYMS, POINT_TO_POINT, Kind
from emulator.model.source import Site
from emulator.model.trace.records import (
    PARENT,
    Call,
    Group,
    GroupJoin,
    KeyWait,
    Stall,
    StoreConnect,
    Wait,
)
from emulator.model.units import to_seconds

_MOST_SHAPES = 3
_MOST_LISTED = 8

# Thousands of ranks may wait in one group.
_GROUPS: weakref.WeakKeyDictionary[Group, str] = weakref.WeakKeyDictionary()


def numbers(values: Iterable[int]) -> str:
    return in_ranges(values)


def listed(values: Sequence[int]) -> str:
    """As Python shows a list, unless that is long."""
    shown = [*values[:3], "...", values[-1]] if len(values) > _MOST_LISTED else values
    return f"[{', '.join(map(str, shown))}]"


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
    if of not in _GROUPS:
        _GROUPS[of] = f"the {_kind_of_group(of.dimension)} of {ranks(of.members)}"
    return _GROUPS[of]


def _kind_of_group(dimension: str | None) -> str:
    return f"{dimension} group" if dimension else "group"


@functools.lru_cache(maxsize=16)
def _to_be_connected(declared: tuple[int, ...], dimension: str | None) -> str:
    if dimension:
        return f"{ranks(declared)} along {dimension}"
    return ranks(declared) if declared else "the default group"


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


def _direction(call: Call) -> str:
    """A peer or a root, in words that suit other ranks and groups as well."""
    signature, size = call.signature, len(call.group.members)
    if signature.peer is None:
        return {size - 1: "last", 0: "first", None: "any"}.get(signature.root, "...")
    names = {size - 1: "previous", 1: "next"}
    if size == 2:
        return "next" if signature.peer else "previous"
    return names.get((signature.peer - call.position) % size, "...")


def operation(call: Call, is_general: bool = False) -> str:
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
        whom = _direction(call) if is_general or end is None else members[end]
        arguments.append(f"{'src' if is_source else 'dst'}={whom}")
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
        case GroupJoin(enrolment=enrolment, dimension=dimension) as joining if enrolment.is_lazy:
            whom = _to_be_connected(enrolment.declared, dimension)
            is_the_parent = joining.is_split and joining.site != joining.made_at
            verb = "split" if is_the_parent else "connect"
            return f"in {wait.site.api or 'a first call'}, to {verb} {whom}"
        case GroupJoin(enrolment=enrolment, dimension=str(dimension)):
            return f"in new_group, to connect {_to_be_connected(enrolment.declared, dimension)}"
        case GroupJoin(enrolment=enrolment) if enrolment.declared:
            return f"in new_group({listed(enrolment.declared)})"
        case GroupJoin() | StoreConnect(is_server=True):
            return f"in {wait.site.api or 'the rendezvous'}"
        case StoreConnect(port=port):
            return f"for a store server on port {port}"
        case KeyWait() as subject:
            return f"for {keys(subject)}"
    return "outside torch.distributed"


_STALLS = {
    Stall.SLEEPING: "[is|are] asleep",
    Stall.POLLING: "sleep[s] again and again",
    Stall.SPINNING: "[is|are] running without communicating",
    Stall.LOCKED: "[is|are] blocked on a lock, a queue or the like",
    Stall.OUTSIDE: "[is|are] blocked outside torch.distributed",
    Stall.FROZEN: "[is|are] stalled",
    Stall.OVERDUE: "[is|are] still running",
    Stall.SILENT: "made no further call",
}


def doing(wait: Wait, groups: int = 0) -> str:
    """A row's text for a rank that is in this wait, or for many alike in so many groups."""
    subject = wait.subject
    if isinstance(subject, Stall):
        return _STALLS[subject]
    if isinstance(subject, Call):
        where = "" if subject.group.is_default else f" on {group(subject.group)}"
        if groups > 1:
            where = f" on their {_kind_of_group(subject.group.dimension)}s"
        call, _, caller = operation(subject, groups > 0).partition(", called by")
        return f"wait[s] in {call}{where}" + (f", called by{caller}" if caller else "")
    if isinstance(subject, GroupJoin) and groups > 1:
        return f"wait[s] {_in_many_groups(wait, subject)}{called_by(wait.site)}"
    return f"wait[s] {awaited(wait)}{called_by(wait.site)}"


def _in_many_groups(wait: Wait, subject: Call | GroupJoin) -> str:
    if isinstance(subject, Call):
        return f"in {name(subject)} on their {_kind_of_group(subject.group.dimension)}s"
    is_message = KIND_SYNONYMS.get(api := wait.site.api or "", api) in POINT_TO_POINT
    whom = "with their peers" if is_message else f"their {_kind_of_group(subject.dimension)}s"
    return f"in {api or 'a first call'}, to connect {whom}"


def awaited_by(waits: Sequence[Wait]) -> str:
    """As `awaited`, for ranks that do the same, though perhaps each in a group of its own."""
    subject = waits[0].subject
    if isinstance(subject, Call | GroupJoin) and len(set(map(_place, waits))) > MOST_ALIKE:
        return _in_many_groups(waits[0], subject)
    return awaited(waits[0])


def first_alike(waits: Iterable[Wait]) -> list[int]:
    """The ranks that wait for what the first does."""
    classes = partition(waits, _detail)
    text, own = awaited(classes[0][0]), _place(classes[0][0])
    alike = (it for it in classes if _place(it[0]) == own and awaited(it[0]) == text)
    return [wait.rank for each in alike for wait in each]


def rows(
    waits: Iterable[Wait],
    say: Callable[[Wait, int], str] = doing,
    tell_apart: Callable[[Wait], Hashable] | None = None,
) -> tuple[Row, ...]:
    """Waits that differ only in their groups and peers share a row, if they are many.

    `say` is like `doing`, and `tell_apart` gives what else it looks at.
    """
    key = _detail if tell_apart is None else lambda wait: (_detail(wait), tell_apart(wait))
    classes = partition(waits, key)
    gists = [_gist(alike[0]) for alike in classes]
    variants: defaultdict[Hashable, set[tuple[Hashable, ...]]] = defaultdict(set)
    for gist, (wait, *_) in zip(gists, classes, strict=True):
        peer = wait.subject.signature.peer if isinstance(wait.subject, Call) else None
        variants[gist].add((_place(wait), peer, tell_apart and tell_apart(wait)))
    parts: dict[Hashable, tuple[list[int], str, Site]] = {}
    for at, (gist, alike) in enumerate(zip(gists, classes, strict=True)):
        is_general = len(variants[gist]) > MOST_ALIKE
        if (part := gist if is_general else at) not in parts:
            groups = len({place for place, *_ in variants[gist]}) if is_general else 0
            parts[part] = [], say(alike[0], groups), alike[0].site
        parts[part][0].extend([wait.rank for wait in alike])
    return merge(list(parts.values()))


def calls(made: Iterable[Call], lead: str = "call[s]") -> tuple[Row, ...]:
    """Rows that give each call, with its arguments, after these words."""

    def say(wait: Wait, groups: int) -> str:
        call = wait.subject
        assert isinstance(call, Call)
        order = call.signature.dim_order
        layout = f", with dimensions in memory as {list(order)}" if order else ""
        return f"{lead} {operation(call, groups > 0)}{layout}"

    return rows((Wait(call.rank, call, call.site, 0) for call in made), say)


def _detail(wait: Wait) -> Hashable:
    """Quick to work out, and equal only for waits that read the same."""
    subject = wait.subject
    if isinstance(subject, Call):
        position = subject.signature.peer is not None and subject.position
        alike = id(subject.signature), id(subject.site), id(wait.site)
        return subject.group, subject.seq, position, alike
    if isinstance(subject, GroupJoin):
        return subject.enrolment.declared, subject.enrolment.is_lazy, subject.dimension, wait.site
    return doing(wait), wait.site


def _gist(wait: Wait) -> Hashable:
    """What is left when groups and peers are left out."""
    subject = wait.subject
    if isinstance(subject, Call):
        signature, of = subject.signature, subject.group
        arguments = signature[:3], signature.reduce_op, signature.root, _direction(subject)
        rest = signature.tag, signature.dim_order, signature.pickled, of.is_default, of.dimension
        return arguments, rest, subject.site, wait.site
    if isinstance(subject, GroupJoin) and subject.enrolment.declared:
        return subject.enrolment.is_lazy, subject.dimension, wait.site
    return _detail(wait)


def _place(wait: Wait) -> Hashable:
    if isinstance(subject := wait.subject, Call):
        return subject.group
    return subject.enrolment.declared if isinstance(subject, GroupJoin) else None

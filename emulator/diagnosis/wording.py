"""Puts ranks, operations, waits and times into the words of a diagnosis."""

from __future__ import annotations

import functools
import re
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence

from emulator.diagnosis.findings import MOST_ALIKE, Row, fold, merge, partition
from emulator.diagnosis.ranges import in_ranges
from emulator.model.operations import KIND_OF_FUNCTION, OPERATIONS, POINT_TO_POINT, Role
from emulator.model.source import CallSite
from emulator.model.trace.callers import DDP
from emulator.model.trace.calls import Call, Group
from emulator.model.trace.rendezvous import GroupJoin, KeyWait, StoreConnect
from emulator.model.trace.waits import PARENT, NoProgress, RankWait
from emulator.model.units import to_seconds

_MOST_ARGUMENTS = 3
_MOST_LISTED = 8

# A cache, because thousands of ranks may wait in one group.
_GROUP_TEXTS: weakref.WeakKeyDictionary[Group, str] = weakref.WeakKeyDictionary()


def listed(values: Sequence[int]) -> str:
    """Formats a list as Python does, leaving out the middle of a long one."""
    shown = [*values[:3], "...", values[-1]] if len(values) > _MOST_LISTED else values
    return f"[{', '.join(map(str, shown))}]"


def ranks(values: Collection[int]) -> str:
    if PARENT in values:
        return "the parent"
    return f"{'rank' if len(values) == 1 else 'ranks'} {in_ranges(values)}"


def conjugate(text: str, count: int) -> str:
    """Conjugates the verb that starts a text, written as `wait[s]` or `[is|are]`."""
    verb, space, rest = text.partition(" ")
    verb = re.sub(r"\[(\w+)\|?(\w*)\]", lambda forms: forms[1 if count == 1 else 2], verb)
    return verb + space + rest


def with_subject(values: Collection[int], text: str) -> str:
    return f"{ranks(values)} {conjugate(text, len(values))}"


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def duration(time: int) -> str:
    seconds = to_seconds(time)
    return f"{seconds * 1000:.3g} ms" if seconds < 1 else f"{round(seconds, 1):g} s"


def group(record: Group) -> str:
    if record.is_default:
        return "the default group"
    if record not in _GROUP_TEXTS:
        _GROUP_TEXTS[record] = f"the {_kind_of_group(record.dimension)} of {ranks(record.members)}"
    return _GROUP_TEXTS[record] + _in_brackets(record.label)


def _in_brackets(label: str) -> str:
    return f" ({label})" if label else ""


def _kind_of_group(dimension: str | None) -> str:
    if _names_a_group(dimension):
        return str(dimension)
    return f"{dimension} group" if dimension else "group"


def _own_groups(dimension: str | None) -> str:
    return f"their {_kind_of_group(dimension)}{'' if _names_a_group(dimension) else 's'}"


def _names_a_group(dimension: str | None) -> bool:
    """Whether the name needs no noun after it, like Megatron's TENSOR_MODEL_PARALLEL_GROUP."""
    return "group" in re.split("[^a-z]", (dimension or "").lower())


@functools.lru_cache(maxsize=16)
def _to_be_connected(declared: tuple[int, ...], dimension: str | None) -> str:
    if dimension:
        return f"{ranks(declared)} along {dimension}"
    return ranks(declared) if declared else "the default group"


def name(call: Call) -> str:
    """Names a call by the function that the program called, or else by its kind."""
    api, kind = call.site.api, call.signature.kind
    if label := OPERATIONS[kind].label:
        return label
    if api is None or (call.site.via and not call.signature.pickled) or api == "batch_isend_irecv":
        return str(kind.value)
    return api


def place(call: Call, has_context: bool = True) -> str:
    """Identifies an operation, as in "all_reduce #12 on the default group (step 4, layers.2)"."""
    number = "" if call.signature.kind in POINT_TO_POINT else f" #{call.seq}"
    return f"{name(call)}{number} on {group(call.group)}{in_training(call) if has_context else ''}"


def step_of(call: Call | GroupJoin) -> str:
    if call.training is None or not call.training.step:
        return ""
    return f"{'after' if call.training.is_after_step else 'in'} step {call.training.step}"


def in_training(call: Call | GroupJoin) -> str:
    """Returns the optimizer step and the module or parameter in brackets, where they are known."""
    if call.training is None:
        return ""
    part = call.training.parameter or call.training.module
    if call.training.parameter and call.site.via == DDP:
        part = f"bucket of {part}"
    return _in_brackets(", ".join(filter(None, (step_of(call).removeprefix("in "), part))))


def _relative_end(call: Call) -> str:
    """Describes a peer or a root in relative terms, which fit other ranks and groups too."""
    signature, size = call.signature, len(call.group.members)
    if signature.peer is None:
        return {size - 1: "last", 0: "first", None: "any"}.get(signature.root, "...")
    if size == 2:
        return "next" if signature.peer else "previous"
    return {size - 1: "previous", 1: "next"}.get((signature.peer - call.position) % size, "...")


def operation(
    call: Call, is_general: bool = False, where: str = "", has_context: bool = True
) -> str:
    """Shows a call with its arguments and its caller. `is_general` makes its peer relative."""
    signature, members = call.signature, call.group.members
    arguments = []
    if signature.shapes and not signature.pickled:
        shapes = [f"{signature.dtype}{list(shape)}" for shape in signature.shapes]
        arguments += shortened(shapes)
    if signature.reduce_op not in (None, "SUM"):
        arguments.append(f"op={signature.reduce_op}")
    end = signature.peer if signature.root is None else signature.root
    row = OPERATIONS[signature.kind]
    role = row.root or row.peer
    if role and (end is not None or row.peer is Role.SOURCE):  # a receive may be from any source
        whom = _relative_end(call) if is_general or end is None else members[end]
        arguments.append(f"{role.value}={whom}")
    if signature.tag:
        arguments.append(f"tag={signature.tag}")
    context = in_training(call) if has_context else ""
    return f"{name(call)}({', '.join(arguments)}){where}{called_by(call.site)}{context}"


def shortened(items: list[str]) -> list[str]:
    return items if len(items) <= _MOST_ARGUMENTS else [*items[:_MOST_ARGUMENTS], "..."]


def called_by(site: CallSite) -> str:
    callers = site.via != "torch" and site.via, site.library and site.library.name
    named = " in ".join(caller for caller in callers if caller)
    return named and f", called by {named}"


def awaited(wait: RankWait, has_context: bool = True) -> str:
    """Completes the sentence "rank 0 waits ..."."""
    match wait.subject:
        case Call() as call:
            return f"in {place(call, has_context)}"
        case GroupJoin(group_spec=spec, dimension=dimension) as join if spec.is_lazy:
            whom = _to_be_connected(spec.declared, dimension) + _in_brackets(join.label)
            if join.is_on_another_gpu:
                whom += " on a second GPU"
            is_parent_splitting = join.is_split and join.site != join.made_at
            verb = "split" if is_parent_splitting else "connect"
            return f"in {wait.site.api or 'a first call'}, to {verb} {whom}"
        case GroupJoin(group_spec=spec, dimension=str(dimension)):
            return f"in new_group, to connect {_to_be_connected(spec.declared, dimension)}"
        case GroupJoin(group_spec=spec) if spec.declared:
            return f"in new_group({listed(spec.declared)})"
        case GroupJoin() | StoreConnect(is_server=True):
            return f"in {wait.site.api or 'the rendezvous'}"
        case StoreConnect(port=port):
            return f"for a store server on port {port}"
        case KeyWait(keys=keys):
            shown = ", ".join(shortened([repr(key) for key in keys]))
            return f"for the store {'key' if len(keys) == 1 else 'keys'} {shown}"
    return "outside torch.distributed" if wait.on is None else wait.on.text


def waiting(waiters: Collection[int], wait: RankWait) -> str:
    """Returns a clause such as "ranks 0-2 wait in all_reduce #12 on the default group"."""
    return with_subject(waiters, f"wait[s] {awaited(wait)}")


_STALLS = {
    NoProgress.SLEEPING: "[is|are] asleep",
    NoProgress.COMPUTING: "[is|are] computing on the GPU",
    NoProgress.POLLING: "sleep[s] again and again",
    NoProgress.SPINNING: "[is|are] running without communicating",
    NoProgress.LOCKED: "[is|are] blocked on a lock, a queue or the like",
    NoProgress.OUTSIDE: "[is|are] blocked outside torch.distributed",
    NoProgress.FROZEN: "[is|are] stalled",
    NoProgress.OVERDUE: "[is|are] still running",
    NoProgress.SILENT: "made no further call",
}


def activity(wait: RankWait, groups: int = 0) -> str:
    """Returns a row's text for a wait. `groups` is how many groups the row stands for, if many."""
    subject = wait.subject
    if isinstance(subject, NoProgress):
        return _STALLS[subject] if wait.on is None else f"wait[s] {wait.on.text}"
    if isinstance(subject, Call):
        where = "" if subject.group.is_default else f" on {group(subject.group)}"
        if groups > 1:
            where = f" on {_own_groups(subject.group.dimension)}"
        return f"wait[s] in {operation(subject, groups > 0, where)}"
    if isinstance(subject, GroupJoin) and groups > 1:
        return f"wait[s] {_in_many_groups(wait, subject)}{called_by(wait.site)}"
    gpus = ""
    if isinstance(subject, GroupJoin) and subject.is_on_another_gpu:
        gpus = f" (cuda:{subject.gpus[-1]} after cuda:{subject.gpus[0]})"
    context = in_training(subject) if isinstance(subject, GroupJoin) else ""
    return f"wait[s] {awaited(wait)}{gpus}{called_by(wait.site)}{context}"


def _in_many_groups(wait: RankWait, subject: Call | GroupJoin) -> str:
    if isinstance(subject, Call):
        return f"in {name(subject)} on {_own_groups(subject.group.dimension)}"
    api = wait.site.api or ""
    is_message = KIND_OF_FUNCTION.get(api) in POINT_TO_POINT
    whom = "with their peers" if is_message else _own_groups(subject.dimension)
    return f"in {api or 'a first call'}, to connect {whom}"


def awaited_by(waits: Sequence[RankWait]) -> str:
    """Like `awaited`, for ranks that do the same thing, perhaps in different groups."""
    subject = waits[0].subject
    if isinstance(subject, Call | GroupJoin) and len(set(map(_group_key, waits))) > MOST_ALIKE:
        return _in_many_groups(waits[0], subject)
    return awaited(waits[0])


def first_alike(waits: Iterable[RankWait]) -> list[int]:
    """Returns the ranks that wait for the same thing as the first."""
    classes = partition(waits, _exact_key)
    keys = [(_group_key(same[0]), awaited(same[0], has_context=False)) for same in classes]
    matching = (same for same, key in zip(classes, keys, strict=True) if key == keys[0])
    return [wait.rank for same in matching for wait in same]


def rows(
    waits: Iterable[RankWait],
    describe: Callable[[RankWait, int], str] = activity,
    extra_key: Callable[[RankWait], Hashable] | None = None,
) -> tuple[Row, ...]:
    """Returns rows for waits. Many waits that differ only in group and peer share one row.

    `describe` gives a row's text. If that depends on more than the wait, `extra_key` returns it.
    """
    key = _exact_key if extra_key is None else lambda wait: (_exact_key(wait), extra_key(wait))
    classes = partition(waits, key)
    general_keys = [_general_key(same[0]) for same in classes]
    variants: defaultdict[Hashable, set[tuple[Hashable, ...]]] = defaultdict(set)
    for general, (wait, *_) in zip(general_keys, classes, strict=True):
        peer = wait.subject.signature.peer if isinstance(wait.subject, Call) else None
        variants[general].add((_group_key(wait), peer, extra_key and extra_key(wait)))
    parts: dict[Hashable, tuple[list[int], str, CallSite]] = {}
    for index, (general, same) in enumerate(zip(general_keys, classes, strict=True)):
        is_general = len(variants[general]) > MOST_ALIKE
        if (part := general if is_general else index) not in parts:
            groups = len({where for where, *_ in variants[general]}) if is_general else 0
            parts[part] = [], describe(same[0], groups), same[0].site
        parts[part][0].extend([wait.rank for wait in same])
    others = [other for same in classes for wait in same for other in wait.other_threads]
    hosts = fold(
        (wait.rank, "[is|are] blocked on the host until then", wait.host_site)
        for same in classes
        for wait in same
        if wait.host_site
    )
    return merge(list(parts.values())) + hosts + (rows(others) if others else ())


def calls(made: Iterable[Call], lead: str = "call[s]") -> tuple[Row, ...]:
    """Returns rows that show each call with its arguments, after the words `lead`."""

    def describe(wait: RankWait, groups: int) -> str:
        call = wait.subject
        assert isinstance(call, Call)
        order = call.signature.dim_order
        layout = f", with dimensions in memory as {list(order)}" if order else ""
        return f"{lead} {operation(call, groups > 0)}{layout}"

    return rows((RankWait(call.rank, call, call.site, 0) for call in made), describe)


def _exact_key(wait: RankWait) -> Hashable:
    """Returns a cheap key that is equal only for waits with the same text."""
    subject = wait.subject
    if isinstance(subject, Call):
        position = subject.signature.peer is not None and subject.position
        identities = id(subject.signature), id(subject.site), id(wait.site)
        return subject.group, subject.seq, position, identities, in_training(subject)
    if isinstance(subject, GroupJoin):
        spec, gpus = subject.group_spec, subject.is_on_another_gpu and subject.gpus
        names = subject.dimension, subject.label, in_training(subject)
        return spec.declared, spec.is_lazy, names, gpus, wait.site
    return activity(wait), wait.site


def _general_key(wait: RankWait) -> Hashable:
    """Returns a key that is equal for waits that differ only in group and peer."""
    subject = wait.subject
    if isinstance(subject, Call):
        signature = subject.signature
        arguments = signature[:3], signature.reduce_op, signature.root, _relative_end(subject)
        details = signature.tag, signature.dim_order, signature.pickled
        kind_of_group = subject.group.is_default, subject.group.dimension
        return arguments, details, kind_of_group, subject.site, wait.site, in_training(subject)
    if isinstance(subject, GroupJoin) and subject.group_spec.declared:
        return subject.group_spec.is_lazy, subject.dimension, wait.site
    return _exact_key(wait)


def _group_key(wait: RankWait) -> Hashable:
    if isinstance(subject := wait.subject, Call):
        return subject.group
    return subject.group_spec.declared if isinstance(subject, GroupJoin) else None

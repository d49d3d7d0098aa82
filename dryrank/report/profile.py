"""A run's profile: whether each kind of rank fits its GPU, and where the time of a step goes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from dryrank.report import layout
from dryrank.report.records import MemoryProfile, Profile, StepProfile, from_spans, to_spans
from emulator.diagnosis import wording
from emulator.diagnosis.findings import partition
from emulator.diagnosis.step_times import StepTime, last_steps
from emulator.model.gpu_memory import GpuMemoryUse
from emulator.model.operations import POINT_TO_POINT
from emulator.model.trace.calls import Call
from emulator.model.trace.trace import Trace
from emulator.model.units import from_seconds, to_seconds

_ALIKE = 0.02  # ranks are of one kind if they differ by less than this share of the largest figure
_NOTICEABLE = 0.02  # of a step
_MOST_KINDS, _MOST_ROWS = 64, 4
_GIB = 1 << 30
_TIGHT = (
    "tight: the tensors fit, but not the gaps between them; "
    "try PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True"
)


class ProfileTable(NamedTuple):
    head: list[str]
    rows: list[list[str]]
    notes: list[str]


def profile_of(trace: Trace) -> Profile | None:
    steps = last_steps(trace) if trace.step_ends else {}
    fullest = {
        rank: use
        for (rank, _), use in sorted(trace.gpu_memory.items(), key=lambda item: item[1].peak)
        if use.peak and rank in trace.ends
    }
    if not (steps or fullest):
        return None
    memory = [
        _memory(trace, ranks, fullest[ranks[0]])
        for ranks in _alike({rank: (use.peak, *use.kinds) for rank, use in fullest.items()})
    ]
    times = {
        rank: (it.duration, it.compute, it.communication.total()) for rank, it in steps.items()
    }
    kinds = [_step(ranks, steps[ranks[0]]) for ranks in _alike(times)]
    return Profile(memory, kinds, _slowest(trace, steps) if steps else [])


def _alike(figures: Mapping[int, tuple[int, ...]]) -> list[list[int]]:
    """Returns the kinds of rank. Each kind, and each rank in it, comes before any smaller one."""
    kinds: list[list[int]] = []
    margin = _ALIKE * max((each[0] for each in figures.values()), default=0)

    def are_alike(one: int, other: int) -> bool:
        return all(abs(a - b) <= margin for a, b in zip(figures[one], figures[other], strict=True))

    for same in partition(sorted(figures, key=lambda it: (-figures[it][0], it)), figures.get):
        kind = next((kind for kind in kinds if are_alike(kind[0], same[0])), None)
        if kind is None and len(kinds) < _MOST_KINDS:
            kinds.append(same)
        else:
            (kind or kinds[-1]).extend(same)
    return kinds


def _memory(trace: Trace, ranks: list[int], use: GpuMemoryUse) -> MemoryProfile:
    history = trace.memory_history.get((ranks[0], use.gpu))
    start, interval, highs = history[1:] if history else (0, 0, ())
    return MemoryProfile(
        to_spans(ranks),
        use.capacity,
        use.reserved,
        use.peak,
        *use.kinds,
        use.peak - sum(use.kinds),
        to_seconds(start),
        to_seconds(interval),
        list(highs),
    )


def _step(ranks: list[int], step: StepTime) -> StepProfile:
    communication = step.communication.total()
    parts = step.compute, communication, step.duration - step.compute - communication
    return StepProfile(to_spans(ranks), step.number, *map(to_seconds, (step.duration, *parts)))


def _slowest(trace: Trace, steps: dict[int, StepTime]) -> list[str]:
    """Returns a sentence on the rank that others wait for, and one on the slowest link."""
    noticeable, found = _NOTICEABLE * max(step.duration for step in steps.values()), []
    waits = {rank: step.waits.total() for rank, step in steps.items()}
    least, most = min(waits.values()), max(waits.values())
    if most - least > noticeable:
        late = [rank for rank, waited in waits.items() if waited - least <= noticeable / 2]
        longer = wording.duration(most - least)
        found.append(f"{wording.ranks(late)}; the others wait up to {longer} longer for peers")
    by_link, calls = Counter[tuple[int, str]](), {}
    for rank, step in steps.items():
        for call, time in step.communication.items():
            by_link[key := (rank, _link_of(trace, call))] += time
            calls[key] = call
    for key, time in by_link.most_common(1):
        if time > noticeable:
            found.append(f"{key[1]}: {wording.duration(time)} exposed{_cause(trace, calls[key])}")
    return found


def _link_of(trace: Trace, call: Call) -> str:
    ranks: Sequence[int] = call.group.members
    where = f"{call.signature.kind.value} on {wording.group(call.group)}"
    if call.signature.kind in POINT_TO_POINT and call.peer is not None:
        ranks = sorted({call.rank, call.peer})
        where = f"messages between {wording.ranks(ranks)}"
    if (cluster := trace.cluster) is None:
        return where
    if (nodes := len(set(map(cluster.node_of, ranks)))) > 1:
        return f"{where}, over the network between {nodes:,} nodes"
    return f"{where}, within node{cluster.node_of(ranks[0])}"


def _cause(trace: Trace, call: Call) -> str:
    slowed = [it for it in trace.transfer_times if it.cause and it.call.group is call.group]
    part = next((it.cause.fault.part for it in slowed if it.cause), None)
    return f", slowed by {part.name}" if part else ""


def render_profile(profile: Profile) -> str:
    tables = tables_of(profile, "peak memory, GiB", lambda size: f"{size / _GIB:.2f}")
    return layout.join_paragraphs(*map(_render_table, tables))


def tables_of(profile: Profile, title: str, size_text: Callable[[int], str]) -> list[ProfileTable]:
    """`title` heads the table of memory, and `size_text` writes its figures."""
    tables = []
    if profile.memory:
        kinds = "parameters", "gradients", "optimizer", "activations"
        head = [title, "GPU", "reserved", "allocated", *kinds]
        rows = [[label_of(kind), *map(size_text, _sizes(kind))] for kind in profile.memory]
        is_tight = any(kind.reserved > kind.capacity for kind in profile.memory)
        tables.append(_table(head, rows, is_tight * _TIGHT))
    if profile.steps:
        number = max(step.number for step in profile.steps)
        head = [f"step {number:,}", "total", "compute", "exposed communication", "waiting"]
        slowest = layout.first_few(profile.slowest, 2, "slowest")
        tables.append(_table(head, list(map(_step_row, profile.steps)), slowest))
    return tables


def label_of(kind: MemoryProfile | StepProfile) -> str:
    return wording.ranks(list(from_spans(kind.ranks)))


def _sizes(kind: MemoryProfile) -> tuple[int, ...]:
    parts = kind.parameters, kind.gradients, kind.optimizer_state, kind.activations
    return kind.capacity, kind.reserved, kind.peak, *parts


def _step_row(kind: StepProfile) -> list[str]:
    times = kind.seconds, kind.compute, kind.communication, kind.waiting
    return [label_of(kind), *(wording.duration(from_seconds(time)) for time in times)]


def _table(head: list[str], rows: list[list[str]], note: str) -> ProfileTable:
    notes = [note] if note else []
    if (left_out := len(rows) - _MOST_ROWS) > 0:
        notes.insert(0, f"  and {wording.count(left_out, 'more kind')} of rank, with less")
    return ProfileTable(head, rows[:_MOST_ROWS], notes)


def _render_table(table: ProfileTable) -> str:
    shown = [table.head, *([f"  {label}", *rest] for label, *rest in table.rows)]
    widths = [max(map(len, column)) for column in zip(*shown, strict=True)]
    lines = [
        "   ".join([label.ljust(widths[0]), *map(str.rjust, rest, widths[1:])])
        for label, *rest in shown
    ]
    return "\n".join(lines + table.notes)

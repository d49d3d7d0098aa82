"""Steps, and the lines of YAML that they become."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

from emulator.diagnosis.findings import partition
from emulator.incidents.scenarios.layout import Layout
from emulator.model.faults.fault import DEFAULT_GROUP
from emulator.model.operations import POINT_TO_POINT, Kind, Shape, Signature, counted_as
from emulator.model.source import Site
from emulator.model.trace.records import Call, Group
from emulator.scenario import limits
from emulator.scenario.values import DTYPE_BYTES

_ACTIONS = {Kind.ALL_TO_ALL: "all_to_all_single", Kind.SPARSE_ALL_REDUCE: "all_reduce"}
_IN_ONE_TENSOR = {
    Kind.ALL_GATHER: "all_gather_into_tensor",
    Kind.REDUCE_SCATTER: "reduce_scatter_tensor",
}


class Step(NamedTuple):
    kind: Kind
    action: str
    group: str
    options: tuple[str, ...] = ()
    ranks: frozenset[int] | None = None  # None for all the group's
    comment: str = ""
    nbytes: int = 0  # that a rank holds for it

    def is_taken_by(self, rank: int, layout: Layout) -> bool:
        return rank in (layout.members(self.group) if self.ranks is None else self.ranks)


class Block(NamedTuple):
    """Steps that need no others in order to end, so that blocks can go in any order."""

    steps: tuple[Step, ...]
    is_a_batch: bool = False


class Repeat(NamedTuple):
    times: int
    body: tuple[Block | Repeat, ...]


Item = Block | Repeat


class Message(NamedTuple):
    """One rank's send or receive."""

    kind: Kind
    rank: int
    peer: int
    group: Group
    signature: Signature
    site: Site


def collective(call: Call, group: str, ranks: Collection[int] | None = None) -> Step:
    kind, size = call.signature.kind, len(call.group.members)
    action = _ACTIONS.get(kind, kind.value)
    if (call.site.api or "").endswith(("_tensor", "_single")):
        action = _IN_ONE_TENSOR.get(kind, action)
    options, nbytes = _tensor(call.signature, size)
    nbytes *= 1 if kind in (Kind.ALL_REDUCE, Kind.BROADCAST, Kind.REDUCE) else size
    chosen = None if ranks is None else frozenset(ranks)
    return Step(kind, action, group, options, chosen, _place(call.site), nbytes)


def messages(sides: Iterable[Message], layout: Layout, for_all_alike: bool = False) -> list[Step]:
    """Sends first. `for_all_alike` has every group along the same dimension do as this one."""

    def step(side: Message) -> Step:
        word = "dst" if side.kind is Kind.SEND else "src"
        options, nbytes = _tensor(side.signature, 1)
        options = (f"{word}: {_peer(side, layout)}", *options)
        name = layout.name(side.group)
        return Step(side.kind, side.kind.value, name, options, None, _place(side.site), nbytes)

    def ranks(alike: list[Message]) -> frozenset[int]:
        dimension = layout.along.get(alike[0].group)
        if dimension is None or not for_all_alike:
            return frozenset(side.rank for side in alike)
        places = {dimension.place(side.rank) for side in alike}
        return frozenset(rank for rank in range(layout.world) if dimension.place(rank) in places)

    steps = [step(alike[0])._replace(ranks=ranks(alike)) for alike in partition(sides, step)]
    return sorted(steps, key=lambda it: (it.kind is Kind.RECV, it.group, it.options))


def _peer(side: Message, layout: Layout) -> str:
    if dimension := layout.along.get(side.group):
        own, other = dimension.place(side.rank), dimension.place(side.peer)
        exactly = f"{{{dimension.name}: {other}}}"
    elif (members := side.group.members)[-1] - members[0] == len(members) - 1:
        own, other, exactly = side.rank, side.peer, str(side.peer)
    else:
        return str(side.peer)
    size = len(side.group.members)
    return (
        {size - 1: "previous", 1: "next"}.get((other - own) % size, exactly)
        if size > 2
        else exactly
    )


def _tensor(signature: Signature, size: int) -> tuple[tuple[str, ...], int]:
    if signature.kind is Kind.BARRIER:
        return (), 0
    dtype = signature.dtype or "float32"
    dtype = dtype if dtype in DTYPE_BYTES else "uint8"
    shape = _share(signature, size)
    most = limits.TENSOR_BYTES // DTYPE_BYTES[dtype]
    if len(shape) > limits.DIMENSIONS or max((math.prod(shape), *shape)) > most:
        shape = (math.prod(shape) % most,)  # which keeps sizes apart that differ
    options = [f"shape: {list(shape)}"] * (shape != (1,)) + [f"dtype: {dtype}"] * (
        dtype != "float32"
    )
    return tuple(options), math.prod(shape) * DTYPE_BYTES[dtype]


def _share(signature: Signature, size: int) -> Shape:
    """A step gives one member's share, where a dump has all that the rank puts in."""
    shape = signature.shapes[0] if len(signature.shapes) == 1 else (signature.numel,)
    if signature.kind not in (Kind.REDUCE_SCATTER, Kind.ALL_TO_ALL):
        return shape
    if signature.kind is Kind.REDUCE_SCATTER and shape and not shape[0] % size:
        return (shape[0] // size, *shape[1:])
    return (-(-signature.numel // size),)


def _place(site: Site) -> str:
    if not site.frames:
        return ""
    return f"{PurePosixPath(site.frames[0].file).name[:60]}:{site.frames[0].line}"


def flattened(items: Iterable[Item], times: int = 1) -> Iterator[tuple[Step, int]]:
    """Each step, with how often it is taken."""
    for item in items:
        if isinstance(item, Repeat):
            yield from flattened(item.body, times * item.times)
        else:
            yield from ((step, times) for step in item.steps)


def count(items: Iterable[Item], rank: int, like: Step, layout: Layout) -> int:
    """As a fault's trigger counts."""
    return sum(
        times
        for step, times in flattened(items)
        if (counted_as(step.kind)[0], step.group) == (counted_as(like.kind)[0], like.group)
        if step.is_taken_by(rank, layout)
    )


def lines(items: Sequence[Item], layout: Layout, indent: str = "  ") -> Iterator[str]:
    for item in items:
        if isinstance(item, Repeat):
            yield from (f"{indent}- repeat: {item.times}", f"{indent}  steps:")
            yield from lines(item.body, layout, indent + "    ")
        elif item.is_a_batch:
            yield f"{indent}- batch_isend_irecv:"
            for step in item.steps:
                yield f"{indent}    {_line(step._replace(action=f'i{step.action}'), layout)}"
            yield f"{indent}- wait"
        else:
            yield from (indent + _line(step, layout) for step in item.steps)


def _line(step: Step, layout: Layout) -> str:
    options = [*[f"group: {step.group}"] * (step.group != DEFAULT_GROUP), *step.options]
    if step.ranks is not None and len(step.ranks) < len(layout.members(step.group)):
        options.append(f"ranks: {layout.ranks(step.ranks)}")
    is_bare = not options and step.kind not in POINT_TO_POINT
    text = step.action if is_bare else f"{step.action}: {{{', '.join(options)}}}"
    return f"- {text}" + f"  # {step.comment}" * bool(step.comment)

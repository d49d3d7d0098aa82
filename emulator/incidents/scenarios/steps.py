"""Steps, and the lines of YAML that they become."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

from emulator.diagnosis.findings import partition
from emulator.incidents.scenarios.layout import GroupLayout
from emulator.model.faults.fault import DEFAULT_GROUP
from emulator.model.operations import OPERATIONS, OpKind, Shape, Signature, counted_as
from emulator.model.source import CallSite
from emulator.model.trace.calls import Call, Group
from emulator.scenario import limits
from emulator.scenario.values import DTYPE_BYTES


class YamlStep(NamedTuple):
    kind: OpKind
    action: str
    group: str
    options: tuple[str, ...] = ()
    ranks: frozenset[int] | None = None  # None for all the members of the group
    comment: str = ""
    nbytes: int = 0  # the memory that one rank needs for the step

    def is_taken_by(self, rank: int, layout: GroupLayout) -> bool:
        return rank in (layout.members(self.group) if self.ranks is None else self.ranks)


class StepBlock(NamedTuple):
    """Steps that complete without any step outside the block, so blocks can go in any order."""

    steps: tuple[YamlStep, ...]
    is_a_batch: bool = False


class StepLoop(NamedTuple):
    times: int
    body: tuple[StepBlock | StepLoop, ...]


Item = StepBlock | StepLoop


class MessageEnd(NamedTuple):
    """One rank's send or receive."""

    kind: OpKind
    rank: int
    peer: int
    group: Group
    signature: Signature
    site: CallSite

    @classmethod
    def of(cls, call: Call) -> MessageEnd:
        peer = call.group.members[call.signature.peer or 0]
        return cls(call.signature.kind, call.rank, peer, call.group, call.signature, call.site)

    def other_end(self) -> MessageEnd:
        kind = OpKind.RECV if self.kind is OpKind.SEND else OpKind.SEND
        return self._replace(kind=kind, rank=self.peer, peer=self.rank)


def barrier(group: str = DEFAULT_GROUP, comment: str = "") -> StepBlock:
    return StepBlock((YamlStep(OpKind.BARRIER, "barrier", group, comment=comment),))


def collective(call: Call, group: str, ranks: Collection[int] | None = None) -> YamlStep:
    kind, size = call.signature.kind, len(call.group.members)
    spec = OPERATIONS[kind]
    options, nbytes = _tensor(call.signature, size)
    if spec.has_shares or spec.variant_of:
        nbytes *= size
    chosen = None if ranks is None else frozenset(ranks)
    return YamlStep(kind, _action(call), group, options, chosen, _source_line(call.site), nbytes)


def _action(call: Call) -> str:
    """Returns the name of the step, in its single-tensor form where the call had that form."""
    spec = OPERATIONS[call.signature.kind]
    # A dump has only an all-to-all's totals, which is what the single-tensor form takes.
    if spec.has_splits or (call.site.api or "").endswith(("_tensor", "_single")):
        for function in spec.functions:
            if function.endswith(("_tensor", "_single")):
                return function
    return (spec.variant_of or spec.kind).value


def messages(
    sides: Iterable[MessageEnd], layout: GroupLayout, whole_dimension: bool = False
) -> list[YamlStep]:
    """Returns steps with the sends first. `whole_dimension` covers every group of the dimension."""

    def step(side: MessageEnd) -> YamlStep:
        key = "dst" if side.kind is OpKind.SEND else "src"
        options, nbytes = _tensor(side.signature, 1)
        options = (f"{key}: {_peer(side, layout)}", *options)
        name, comment = layout.name(side.group), _source_line(side.site)
        return YamlStep(side.kind, side.kind.value, name, options, None, comment, nbytes)

    def ranks(alike: list[MessageEnd]) -> frozenset[int]:
        axis = layout.along.get(alike[0].group)
        if axis is None or not whole_dimension:
            return frozenset(side.rank for side in alike)
        wanted = {axis.coordinate(side.rank) for side in alike}
        return frozenset(rank for rank in range(layout.world) if axis.coordinate(rank) in wanted)

    steps = [step(alike[0])._replace(ranks=ranks(alike)) for alike in partition(sides, step)]
    return sorted(steps, key=lambda step: (step.kind is OpKind.RECV, step.group, step.options))


def _peer(side: MessageEnd, layout: GroupLayout) -> str:
    if dimension := layout.along.get(side.group):
        own, other = dimension.coordinate(side.rank), dimension.coordinate(side.peer)
        explicit = f"{{{dimension.name}: {other}}}"
    elif (members := side.group.members)[-1] - members[0] == len(members) - 1:
        own, other, explicit = side.rank, side.peer, str(side.peer)
    else:
        return str(side.peer)
    size = len(side.group.members)
    if size <= 2:
        return explicit
    return {size - 1: "previous", 1: "next"}.get((other - own) % size, explicit)


def _tensor(signature: Signature, size: int) -> tuple[tuple[str, ...], int]:
    if signature.kind is OpKind.BARRIER:
        return (), 0
    dtype = signature.dtype or "float32"
    dtype = dtype if dtype in DTYPE_BYTES else "uint8"
    shape = _share(signature, size)
    most = limits.TENSOR_BYTES // DTYPE_BYTES[dtype]
    if len(shape) > limits.DIMENSIONS or max((math.prod(shape), *shape)) > most:
        shape = (math.prod(shape) % most,)  # the remainder keeps different sizes different
    options = []
    if shape != (1,):
        options.append(f"shape: {list(shape)}")
    if dtype != "float32":
        options.append(f"dtype: {dtype}")
    return tuple(options), math.prod(shape) * DTYPE_BYTES[dtype]


def _share(signature: Signature, size: int) -> Shape:
    """A step gives one member's share, where a dump has all that the rank puts in."""
    shape = signature.shapes[0] if len(signature.shapes) == 1 else (signature.numel,)
    spec = OPERATIONS[signature.kind]
    if not spec.counts_all_shares:
        return shape
    if spec.reduces and shape and not shape[0] % size:
        return (shape[0] // size, *shape[1:])
    return (-(-signature.numel // size),)


def _source_line(site: CallSite) -> str:
    if not site.frames:
        return ""
    return f"{PurePosixPath(site.frames[0].file).name[:60]}:{site.frames[0].line}"


def flattened(items: Iterable[Item], times: int = 1) -> Iterator[tuple[YamlStep, int]]:
    """Each step, with how often it is taken."""
    for item in items:
        if isinstance(item, StepLoop):
            yield from flattened(item.body, times * item.times)
        else:
            yield from ((step, times) for step in item.steps)


def count(items: Iterable[Item], rank: int, like: YamlStep, layout: GroupLayout) -> int:
    """Counts a rank's steps of one kind on one group, as a fault's `nth` does."""
    return sum(
        times
        for step, times in flattened(items)
        if (counted_as(step.kind)[0], step.group) == (counted_as(like.kind)[0], like.group)
        if step.is_taken_by(rank, layout)
    )


def lines(items: Sequence[Item], layout: GroupLayout, indent: str = "  ") -> Iterator[str]:
    for item in items:
        if isinstance(item, StepLoop):
            yield from (f"{indent}- repeat: {item.times}", f"{indent}  steps:")
            yield from lines(item.body, layout, indent + "    ")
        elif item.is_a_batch:
            yield f"{indent}- batch_isend_irecv:"
            for step in item.steps:
                yield f"{indent}    {_line(step._replace(action=f'i{step.action}'), layout)}"
            yield f"{indent}- wait"
        else:
            yield from (indent + _line(step, layout) for step in item.steps)


def _line(step: YamlStep, layout: GroupLayout) -> str:
    options = list(step.options)
    if step.group != DEFAULT_GROUP:
        options.insert(0, f"group: {step.group}")
    if step.ranks is not None and len(step.ranks) < len(layout.members(step.group)):
        options.append(f"ranks: {layout.ranks(step.ranks)}")
    text = f"{step.action}: {{{', '.join(options)}}}" if options else step.action
    return f"- {text}  # {step.comment}" if step.comment else f"- {text}"

"""The last steps of a scenario, and the fault in them, for each kind of cause."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import NamedTuple

from emulator.backends.nccl.rules import SEND_BUFFERS
from emulator.diagnosis.findings import Finding, Verdict, minority, partition
from emulator.incidents.scenarios import steps
from emulator.incidents.scenarios.layout import Layout
from emulator.incidents.scenarios.steps import Block, Message, Step
from emulator.model.faults.fault import DEFAULT_GROUP
from emulator.model.operations import POINT_TO_POINT, Kind, Signature
from emulator.model.trace.records import Call, Stall, Trace
from emulator.model.units import SECOND

_UNBUFFERED = Signature(Kind.SEND, "uint8", ((4 * max(SEND_BUFFERS),),))


class Fault(NamedTuple):
    """It hits each rank at its step of the ending."""

    kind: str
    ranks: Collection[int]
    moment: str = "before"
    options: tuple[str, ...] = ()


class Ending(NamedTuple):
    block: Block
    fault: Fault | None = None
    messages: tuple[Message, ...] = ()  # whose connections NCCL must have made beforehand
    is_exact: bool = True  # else the dumps leave open who is at fault, and only the outcome holds


def calls_at_fault(trace: Trace, cause: Finding) -> list[Call]:
    """The calls that disagree, or else those in which ranks wait: for the culprits first."""
    if cause.verdict is Verdict.MISMATCH and cause.code != "split-mismatch":
        return _disagreeing(trace, cause)
    calls = [it.wait.subject for it in trace.failures if isinstance(it.wait.subject, Call)]
    first = set(cause.rows[0].ranks)
    if cause.code == "slow-rank":
        first = set(cause.rows[-1].ranks) - first
    return sorted(calls, key=lambda call: (call.rank not in first, call.posted))


def _disagreeing(trace: Trace, cause: Finding) -> list[Call]:
    def meeting(call: Call) -> object:
        is_message = call.signature.kind in POINT_TO_POINT
        return frozenset((call, call.partner)) if is_message else (call.group, call.seq)

    def gist(call: Call) -> object:
        kind, signature = call.signature.kind, call.signature
        size = None if kind is Kind.ALL_TO_ALL else signature.numel
        return kind in POINT_TO_POINT or kind, signature.dtype, size

    meetings = [it for it in partition(trace.calls, meeting) if len(set(map(gist, it))) > 1]
    return min(meetings, key=lambda calls: min(abs(it.posted - cause.time) for it in calls))


def ending(trace: Trace, cause: Finding, calls: list[Call], layout: Layout, timeout: int) -> Ending:
    if cause.code == "split-mismatch":
        return _expecting_too_much(
            next(it for it in calls if it.signature.kind is Kind.ALL_TO_ALL), layout
        )
    if cause.verdict is Verdict.MISMATCH:
        return _mismatch(calls, cause, layout)
    if cause.code == "deadlock":
        return _as_they_were(calls, layout, outgrow_buffers=calls[0].group.backend != "gloo")
    if cause.code == "left-early":
        return _uneven(trace, calls, cause, layout)
    if cause.code == "link-down":
        is_known = len(cause.culprits) < len(calls) and len(cause.culprits) == 1
        fault = Fault("stall", cause.culprits[-1:], "during")
        return _with(fault, calls, layout)._replace(is_exact=is_known)
    if cause.code == "slow-rank":
        came = max(call.posted for call in trace.calls if call.rank in cause.culprits)
        seconds = math.ceil(min(max(came - calls[0].posted, 1.5 * timeout) / SECOND, 10**8))
        return _with(Fault("slow", cause.culprits, options=(f"by: {seconds}s",)), calls, layout)
    return _with(Fault("crash" if cause.code == "died" else "stall", cause.culprits), calls, layout)


def _side(call: Call) -> Message:
    peer = call.group.members[call.signature.peer or 0]
    return Message(call.signature.kind, call.rank, peer, call.group, call.signature, call.site)


def _other_end(side: Message) -> Message:
    kind = Kind.RECV if side.kind is Kind.SEND else Kind.SEND
    return side._replace(kind=kind, rank=side.peer, peer=side.rank)


def _unbuffered(side: Message) -> Message:
    """A send that was seen to wait must not get through the emulator's buffer."""
    is_small = side.signature.nbytes <= max(SEND_BUFFERS)
    return side._replace(signature=_UNBUFFERED) if is_small else side


def _as_they_were(calls: list[Call], layout: Layout, outgrow_buffers: bool) -> Ending:
    sides = [_side(call) for call in calls if call.signature.kind in POINT_TO_POINT]
    sides = [_unbuffered(it) if outgrow_buffers and it.kind is Kind.SEND else it for it in sides]
    collectives = [call for call in calls if call.signature.kind not in POINT_TO_POINT]
    found = [
        steps.collective(alike[0], layout.name(alike[0].group), [call.rank for call in alike])
        for alike in partition(collectives, lambda it: (layout.name(it.group), it.signature.kind))
    ]
    return Ending(Block((*found, *steps.messages(sides, layout))), messages=tuple(sides))


def _mismatch(calls: list[Call], cause: Finding, layout: Layout) -> Ending:
    if calls[0].signature.kind in POINT_TO_POINT:
        return _as_they_were(calls, layout, outgrow_buffers=False)
    camps = sorted(partition(calls, _size), key=len, reverse=True)
    ranks, group = [{call.rank for call in camp} for camp in camps], calls[0].group
    came, name = {call.rank for call in calls}, layout.name(group)
    if len(cause.culprits) < len(came) and minority(ranks).is_certain:
        ranks[0] |= set(group.members) - came  # they are taken to be like most
    elif len(came) < len(group.members):
        name = layout.part_of(group, came)
    found = (steps.collective(camp[0], name, own) for camp, own in zip(camps, ranks, strict=True))
    return Ending(Block(tuple(found)))


def _expecting_too_much(call: Call, layout: Layout) -> Ending:
    """Two ranks do, from all the others, so that none stands out."""
    members, name = call.group.members, layout.name(call.group)
    found = [steps.collective(call, name, members[2:])] * (len(members) > 2)
    for rank in members[:2]:
        step = steps.collective(call, name, [rank])
        splits = f"output_split_sizes: {[1 if it == rank else 2 for it in members]}"
        found.append(step._replace(options=(*step.options, splits)))
    return Ending(Block(tuple(found)))


def _size(call: Call) -> object:
    signature = call.signature
    return signature.kind, signature.dtype, signature.kind is Kind.ALL_TO_ALL or signature.numel


def _uneven(trace: Trace, calls: list[Call], cause: Finding, layout: Layout) -> Ending:
    first = calls[0]
    if first.signature.kind in POINT_TO_POINT:
        return _as_they_were([first], layout, outgrow_buffers=True)
    callers = {it.rank for it in calls if (it.group, it.seq) == (first.group, first.seq)}
    waits = trace.failures[0].impasse.waits
    members = [
        r
        for r in first.group.members
        if r in callers or (r in waits and waits[r].subject is Stall.SILENT)
    ]
    is_whole = len(members) == len(first.group.members)
    name = layout.name(first.group) if is_whole else layout.part_of(first.group, members)
    return Ending(Block((steps.collective(first, name, callers),)))


def _with(fault: Fault, calls: list[Call], layout: Layout) -> Ending:
    """An operation that needs all the ranks that the fault hits."""
    ranks = set(fault.ranks)
    for call, *_ in partition(calls, lambda it: (it.group, it.seq, it.peer)):
        if call.signature.kind in POINT_TO_POINT:
            side = _side(call)
            if side.kind is Kind.SEND or fault.moment == "during":
                side = _unbuffered(side)
            if len(ranks) == 1 and ranks < {side.rank, side.peer}:
                both = side, _other_end(side)
                return Ending(Block(tuple(steps.messages(both, layout))), fault, both)
        elif len(ranks) < len(call.group.members) and ranks.issubset(call.group.members):
            return Ending(Block((steps.collective(call, layout.name(call.group)),)), fault)
    return Ending(Block((Step(Kind.BARRIER, "barrier", DEFAULT_GROUP),)), fault)

"""The last steps of a scenario, and the fault in them, for each kind of cause."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import NamedTuple

from emulator.diagnosis.findings import Finding, Verdict, minority, partition
from emulator.incidents.scenarios import steps
from emulator.incidents.scenarios.layout import GroupLayout
from emulator.incidents.scenarios.steps import MessageEnd, StepBlock
from emulator.incidents.to_trace import match_key
from emulator.incidents.vocabulary import LARGEST_SEND_BUFFER
from emulator.model.operations import OPERATIONS, POINT_TO_POINT, OpKind, Signature
from emulator.model.trace.calls import Call
from emulator.model.trace.trace import Trace
from emulator.model.trace.waits import NoProgress
from emulator.model.units import SECOND

_UNBUFFERED = Signature(OpKind.SEND, "uint8", ((4 * LARGEST_SEND_BUFFER,),))


class EndingFault(NamedTuple):
    """A fault that hits each of its ranks at that rank's step of the ending."""

    kind: str
    ranks: Collection[int]
    moment: str = "before"
    options: tuple[str, ...] = ()


class Ending(NamedTuple):
    block: StepBlock
    fault: EndingFault | None = None
    messages: tuple[MessageEnd, ...] = ()  # NCCL must have connected these pairs beforehand
    is_exact: bool = True  # False if the dumps leave the culprit open


def calls_at_fault(trace: Trace, cause: Finding) -> list[Call]:
    """Returns the calls that disagree, or else the pending calls, the most relevant first."""
    if cause.verdict is Verdict.MISMATCH and cause.code != "split-mismatch":
        return _disagreeing(trace, cause)
    awaited = (failure.wait.subject for failure in trace.failures)
    calls = [subject for subject in awaited if isinstance(subject, Call)]
    first = set(cause.rows[0].ranks)
    if cause.code == "slow-rank":
        first = set(cause.rows[-1].ranks) - first
    return sorted(calls, key=lambda call: (call.rank not in first, call.posted))


def _disagreeing(trace: Trace, cause: Finding) -> list[Call]:
    matched = partition(trace.calls, match_key)
    mismatches = [calls for calls in matched if len(set(map(_variant_key, calls))) > 1]
    return min(mismatches, key=lambda calls: min(abs(call.posted - cause.time) for call in calls))


def ending(
    trace: Trace, cause: Finding, calls: list[Call], layout: GroupLayout, timeout: int
) -> Ending:
    if cause.code == "split-mismatch":
        call = next(call for call in calls if OPERATIONS[call.signature.kind].has_splits)
        return _split_mismatch(call, layout)
    if cause.verdict is Verdict.MISMATCH:
        return _mismatch(calls, cause, layout)
    if cause.code == "deadlock":
        return _repeat_calls(calls, layout, exceed_buffers=calls[0].group.traits.uses_streams)
    if cause.code == "left-early":
        return _left_early(trace, calls, cause, layout)
    if cause.code == "link-down":
        is_known = len(cause.culprits) < len(calls) and len(cause.culprits) == 1
        fault = EndingFault("stall", cause.culprits[-1:], "during")
        return _ending_with_fault(fault, calls, layout)._replace(is_exact=is_known)
    if cause.code == "slow-rank":
        arrived = max(call.posted for call in trace.calls if call.rank in cause.culprits)
        seconds = math.ceil(min(max(arrived - calls[0].posted, 1.5 * timeout) / SECOND, 10**8))
        fault = EndingFault("slow", cause.culprits, options=(f"by: {seconds}s",))
    else:
        fault = EndingFault("crash" if cause.code == "died" else "stall", cause.culprits)
    return _ending_with_fault(fault, calls, layout)


def _unbuffered(side: MessageEnd) -> MessageEnd:
    """Enlarges a small send, since one that blocked in the job must also block in the emulator."""
    is_small = side.signature.nbytes <= LARGEST_SEND_BUFFER
    return side._replace(signature=_UNBUFFERED) if is_small else side


def _repeat_calls(calls: list[Call], layout: GroupLayout, exceed_buffers: bool) -> Ending:
    sides = [MessageEnd.of(call) for call in calls if call.signature.kind in POINT_TO_POINT]
    if exceed_buffers:
        sides = [_unbuffered(side) if side.kind is OpKind.SEND else side for side in sides]
    collectives = [call for call in calls if call.signature.kind not in POINT_TO_POINT]
    alike = partition(collectives, lambda call: (layout.name(call.group), call.signature.kind))
    found = [
        steps.collective(same[0], layout.name(same[0].group), [call.rank for call in same])
        for same in alike
    ]
    return Ending(StepBlock((*found, *steps.messages(sides, layout))), messages=tuple(sides))


def _mismatch(calls: list[Call], cause: Finding, layout: GroupLayout) -> Ending:
    if calls[0].signature.kind in POINT_TO_POINT:
        return _repeat_calls(calls, layout, exceed_buffers=False)
    variants = sorted(partition(calls, _variant_key), key=len, reverse=True)
    ranks, group = [{call.rank for call in variant} for variant in variants], calls[0].group
    arrived, name = {call.rank for call in calls}, layout.name(group)
    if len(cause.culprits) < len(arrived) and minority(ranks).is_certain:
        ranks[0] |= set(group.members) - arrived  # absent members are taken to follow the majority
    elif len(arrived) < len(group.members):
        name = layout.part_of(group, arrived)
    found = (
        steps.collective(variant[0], name, callers)
        for variant, callers in zip(variants, ranks, strict=True)
    )
    return Ending(StepBlock(tuple(found)))


def _split_mismatch(call: Call, layout: GroupLayout) -> Ending:
    """Has two ranks expect too much from all the others, so that no single rank is blamed."""
    members, name = call.group.members, layout.name(call.group)
    found = [steps.collective(call, name, members[2:])] if len(members) > 2 else []
    for rank in members[:2]:
        step = steps.collective(call, name, [rank])
        splits = f"output_split_sizes: {[1 if member == rank else 2 for member in members]}"
        found.append(step._replace(options=(*step.options, splits)))
    return Ending(StepBlock(tuple(found)))


def _variant_key(call: Call) -> object:
    """Returns a key that is equal for matched calls that agree with each other."""
    signature, spec = call.signature, OPERATIONS[call.signature.kind]
    kind = None if spec.is_message else signature.kind
    return kind, signature.dtype, None if spec.has_splits else signature.numel


def _left_early(trace: Trace, calls: list[Call], cause: Finding, layout: GroupLayout) -> Ending:
    first = calls[0]
    if first.signature.kind in POINT_TO_POINT:
        return _repeat_calls([first], layout, exceed_buffers=True)
    callers = {call.rank for call in calls if (call.group, call.seq) == (first.group, first.seq)}
    waits = trace.failures[0].snapshot.waits
    silent = {rank for rank, wait in waits.items() if wait.subject is NoProgress.SILENT}
    members = [rank for rank in first.group.members if rank in callers or rank in silent]
    is_whole = len(members) == len(first.group.members)
    name = layout.name(first.group) if is_whole else layout.part_of(first.group, members)
    return Ending(StepBlock((steps.collective(first, name, callers),)))


def _ending_with_fault(fault: EndingFault, calls: list[Call], layout: GroupLayout) -> Ending:
    """Returns an ending whose operation needs all the ranks that the fault hits."""
    ranks = set(fault.ranks)
    for call, *_ in partition(calls, lambda call: (call.group, call.seq, call.peer)):
        if call.signature.kind in POINT_TO_POINT:
            side = MessageEnd.of(call)
            if side.kind is OpKind.SEND or fault.moment == "during":
                side = _unbuffered(side)
            if len(ranks) == 1 and ranks < {side.rank, side.peer}:
                both = side, side.other_end()
                return Ending(StepBlock(tuple(steps.messages(both, layout))), fault, both)
        elif len(ranks) < len(call.group.members) and ranks.issubset(call.group.members):
            return Ending(StepBlock((steps.collective(call, layout.name(call.group)),)), fault)
    return Ending(steps.barrier(), fault)

"""Finds faults that never fired, and says why."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from emulator.diagnosis import wording
from emulator.diagnosis.findings import Finding
from emulator.diagnosis.history import History
from emulator.model.faults.fault import ANY, Fault
from emulator.model.operations import counted_as
from emulator.model.trace.rank_events import FaultNotApplied
from emulator.model.trace.trace import Trace
from emulator.model.trace.waits import Status

_ENDINGS = {Status.FINISHED: "finished", Status.FAILED: "failed", Status.STUCK: "got stuck"}


def why_unfired(history: History, fault: Fault) -> str | None:
    trace = history.trace
    if not fault.ranks:
        return f"the run ended with attempt {trace.attempt}, and it is set for {fault.attempt}"
    fired = trace.firings(fault)
    hit = {rank for firing in fired for rank in (firing.rank, *firing.victims)}
    spared = [rank for rank in fault.ranks if rank not in hit and rank < trace.world]
    if not (fired or spared):
        return f"the program started only {wording.count(trace.world, 'rank')}"
    if fired and not (spared and fault.on_each and fault.trigger.probability is None):
        return None
    if fault.has_timer:
        at = wording.duration(fault.trigger.at)
        if fault.trigger.at >= trace.duration:
            return f"the run ended after {wording.duration(trace.duration)}, and it is set for {at}"
        return f"{wording.ranks(spared)} had already ended at {at}"
    for rank, _, skipped in history.events(FaultNotApplied):
        if skipped.fault == fault.index and rank in fault.ranks and rank not in hit:
            return f"on rank {rank}, {skipped.why}"
    closest = max(spared, key=lambda rank: trace.trigger_counts[fault.index, rank])
    return _too_few_calls(history, fault, closest)


def _too_few_calls(history: History, fault: Fault, rank: int) -> str:
    trigger, made = fault.trigger, history.trace.trigger_counts[fault.index, rank]
    ended = _ENDINGS.get(history.trace.ends[rank].shown_status, "was killed")
    calls = wording.count(made, "call" if trigger.operation == ANY else f"{trigger.operation} call")
    if isinstance(trigger.group, tuple):
        calls += f" on the group of {wording.ranks(trigger.group)}"
    elif trigger.group is not None:
        calls += f" on the group {trigger.group!r}"
    if trigger.key is not None:
        calls += f" on the key {trigger.key!r}"
    if trigger.at > 0:
        calls += f" from {wording.duration(trigger.at)} on"
    if made < trigger.nth:
        others = "" if made else _what_it_called(history, rank)
        return f"rank {rank} {ended} after {calls}{others}"
    if trigger.probability is not None:
        return f"with this seed, none of rank {rank}'s {calls} drew it"
    return f"rank {rank} {ended} before its call #{trigger.nth} was over"


def _what_it_called(history: History, rank: int) -> str:
    kinds = Counter(counted_as(c.signature.kind)[0] for c in history.calls[rank] if not c.continues)
    for total in history.trimmed[rank]:
        kinds[counted_as(total.kind)[0]] += 0 if total.continues else total.calls
    listed = ", ".join(f"{count} {kind}" for kind, count in (+kinds).most_common())
    return f" (it made {listed})" if listed else ""


def report_unfired(trace: Trace, reasons: Sequence[str | None]) -> Iterator[Finding]:
    for fault, why in zip(trace.faults, reasons, strict=True):
        if why is not None:
            message = f"the fault `{fault.text}` never fired: {why}"
            advice = "The run did not test what it was meant to, so it does not pass."
            yield Finding("fault-never-fired", message, (), advice, (), trace.duration)

"""What remains of a fault in each attempt of a job that restarts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from emulator.model.faults.fault import ANY, EVERY_ATTEMPT, Fault, Trigger


def for_attempt(fault: Fault, attempt: int, start: int, fired: Sequence[int | None]) -> Fault:
    """Returns the fault as it applies to this attempt. If it does not apply, it has no ranks.

    For each earlier firing, `fired` has the rank whose call triggered it, or None for a timer.
    """
    trigger = fault.trigger
    if fault.attempt in (attempt, EVERY_ATTEMPT):
        return replace(fault, trigger=replace(trigger, at=trigger.at and start + trigger.at))
    left = tuple(rank for rank in fault.ranks if fired.count(rank) < trigger.times)
    if fault.attempt is not None or not left or None in fired:
        return replace(fault, ranks=(), trigger=Trigger(operation=ANY))
    return replace(
        fault, ranks=left, fired_before=tuple(rank for rank in fired if rank is not None)
    )

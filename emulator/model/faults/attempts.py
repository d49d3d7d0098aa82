"""What is left of a fault for an attempt of a job that restarts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from emulator.model.faults.fault import ANY, EVERY_ATTEMPT, Fault, Trigger


def for_attempt(fault: Fault, attempt: int, start: int, fired: Sequence[int | None]) -> Fault:
    """`fired` has the rank whose call set off each earlier firing, or None for a timer.

    A fault that is not for this attempt counts the calls of no rank.
    """
    trigger = fault.trigger
    if fault.attempt in (attempt, EVERY_ATTEMPT):
        return replace(fault, trigger=replace(trigger, at=trigger.at and start + trigger.at))
    left = tuple(rank for rank in fault.ranks if fired.count(rank) < trigger.times)
    if fault.attempt is not None or not left or None in fired:
        return replace(fault, ranks=(), trigger=Trigger(operation=ANY))
    return replace(fault, ranks=left, spent=tuple(rank for rank in fired if rank is not None))

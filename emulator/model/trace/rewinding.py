"""Taking a trace back to how it was at an earlier moment."""

from __future__ import annotations

import copy
import dataclasses
import math
from collections.abc import Iterator
from typing import Any

from emulator.model.trace.rank_events import INVALIDATING_LIMITS, is_emulator_limit
from emulator.model.trace.rendezvous import KeyWait
from emulator.model.trace.trace import Trace

# What the ranks did. The faults that fired, the choices and the notices are not taken back.
_REWOUND = (
    *("groups", "calls", "group_joins", "store_connects", "events", "failures", "ends"),
    *("overdue", "uneven_work", "blocked_by", "unblocked_at", "transfer_times"),
)


class TraceState:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._fields = {name: copy.copy(getattr(trace, name)) for name in _REWOUND}
        self._records = [(record, copy.copy(record)) for record in _open_records(trace)]
        trace.trim_threshold = math.inf  # trimming cannot be taken back

    def restore(self) -> None:
        trace = self._trace
        later = trace.events[len(self._fields["events"]) :]
        for name, value in self._fields.items():
            setattr(trace, name, value)
        for record, saved in self._records:
            for field in dataclasses.fields(record):
                setattr(record, field.name, getattr(saved, field.name))
        for timed in later:
            if is_emulator_limit(timed.event, INVALIDATING_LIMITS):
                # A restart depends on what the rank would have done, so no failure is final.
                is_final = not (trace.is_restartable or trace.ended_on_purpose)
                trace.events.append(timed if is_final else timed._replace(time=trace.start))


def _open_records(trace: Trace) -> Iterator[Any]:
    """Yields the records that the engine may still change."""
    yield from trace.groups
    yield from trace.group_joins
    yield from trace.transfer_times
    yield from (call for call in trace.calls if call.ended is None or call.was_buffered)
    waits = [failure.wait for failure in trace.failures] + [end.wait for end in trace.ends.values()]
    yield from (wait.subject for wait in waits if wait and isinstance(wait.subject, KeyWait))

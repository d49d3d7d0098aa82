"""Where the time of each rank's last step went: to compute, to communication, or to waiting."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from emulator.diagnosis.history import History
from emulator.model.operations import POINT_TO_POINT
from emulator.model.trace.calls import Call
from emulator.model.trace.trace import Trace

_COMPUTE, _TRANSFER, _WAIT = range(3)  # where they overlap, the time counts for the first


class _Span(NamedTuple):
    start: int
    end: int
    kind: int
    cause: Call | None = None  # the rank's call in a transfer; in a wait, that of the last to come


@dataclass
class StepTime:
    """What remains of the duration was spent waiting, for a peer or for the host."""

    number: int
    duration: int
    compute: int = 0
    communication: Counter[Call] = field(default_factory=Counter)  # that no compute hides
    waits: Counter[int] = field(default_factory=Counter)  # by the rank that came last


def last_steps(trace: Trace) -> dict[int, StepTime]:
    """Returns the last step of each rank that has finished one."""
    spans: dict[int, list[_Span]] = {rank: [] for rank in trace.step_ends}
    for call, last in _with_last_to_come(History(trace)):
        if call.rank in spans and call.ended is not None:
            ready, matched = _ready(call), min(_ready(last), call.ended)
            spans[call.rank] += (
                _Span(ready, matched, _WAIT, last),
                _Span(matched, call.ended, _TRANSFER, call),
            )
    steps = {}
    for rank in spans.keys() & trace.ends.keys():
        if (step := trace.last_step(rank)) is not None:
            work = (_Span(it.start, it.end, _COMPUTE) for it in trace.gpu_work.get(rank, ()))
            steps[rank] = _divide(*step, [*work, *spans[rank]])
    return steps


def _ready(call: Call) -> int:
    return max(call.arrival or call.posted, call.computes_until)


def _with_last_to_come(history: History) -> Iterator[tuple[Call, Call]]:
    for rounds in history.rounds.values():
        for calls in rounds.values():
            yield from zip(calls, itertools.repeat(max(calls, key=_ready)))
    for call in history.trace.calls:
        if call.signature.kind in POINT_TO_POINT:
            is_alone = call.partner is None or call.was_buffered
            yield call, call if is_alone else max(call, call.partner or call, key=_ready)


def _divide(number: int, start: int, end: int, spans: Iterable[_Span]) -> StepTime:
    step, active, before = StepTime(number, end - start), dict[int, _Span](), start
    within = [it for it in spans if max(it.start, start) < min(it.end, end)]
    edges = [(max(it.start, start), index) for index, it in enumerate(within)]
    edges += [(min(it.end, end), index) for index, it in enumerate(within)]
    for time, index in sorted(edges):
        if active and time > before:
            _, _, kind, cause = min(active.values(), key=lambda span: span.kind)
            if cause is None:
                step.compute += time - before
            elif kind == _TRANSFER:
                step.communication[cause] += time - before
            else:
                step.waits[cause.rank] += time - before
        if active.pop(index, None) is None:
            active[index] = within[index]
        before = time
    return step

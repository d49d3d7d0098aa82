"""The points of a run at which a fault could be injected, for sweeps and for random draws."""

from __future__ import annotations

import random
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from emulator.errors import InputError
from emulator.model.faults.fault import START, FaultKind, Phase
from emulator.model.source import CallSite
from emulator.model.trace.rank_events import FaultPointReached
from emulator.model.trace.trace import Trace
from emulator.model.trace.waits import PARENT
from emulator.scenario import base, document
from emulator.scenario.base import Scope
from emulator.scenario.document import DocumentError, one_line
from emulator.scenario.fault_options import OPTIONS
from emulator.scenario.fault_triggers import Triggered
from emulator.scenario.loading import read_fault

_DEFAULT_DURATION = "1s"  # for an option that a fault needs, such as the `by` of `slow`


class FaultPoint(NamedTuple):
    template: FaultTemplate
    rank: int
    phase: Phase
    operation: str
    nth: int
    attempt: int
    site: CallSite

    @property
    def kind(self) -> str:
        return self.template.kind.value

    @property
    def fault(self) -> str:
        """The fault at this point, in the syntax of `--fault`."""
        return self.template.fault_at(self.rank, self.phase, self.operation, self.nth, self.attempt)


@dataclass(frozen=True)
class FaultTemplate:
    """A kind of fault with its options, but with no rank and no trigger yet."""

    kind: FaultKind
    options: Mapping[str, Any]

    def fault_at(self, rank: int, phase: Phase, operation: str, nth: int, attempt: int = 0) -> str:
        when = {} if operation == START else {phase.value: operation, "nth": nth}
        in_attempt = {"attempt": attempt} if attempt else {}
        fields = {"rank": rank, **when, **in_attempt, **self.options}
        return one_line({self.kind.value: fields})[1:-1]  # without the outer braces

    def can_hit(self, operation: str) -> bool:
        return operation in OPTIONS[self.kind].operations


def split_faults(
    written: Iterable[object], origin: str
) -> tuple[list[object], list[FaultTemplate]]:
    """Returns the fully specified faults, and templates for those with no rank and no trigger."""
    given: list[object] = []
    templates: list[FaultTemplate] = []
    for fault in written:
        try:
            data = document.parse(f"[{fault}]") if isinstance(fault, str) else [fault]
            found = [_parse_template(entry) for entry in document.from_python(data)]
        except DocumentError:
            found = []
        except ValueError as error:
            raise InputError(f"{origin} {base.shown(fault)}: {error}") from None
        if found and all(found):
            templates += filter(None, found)
        else:
            given.append(fault)
    return given, templates


def _parse_template(entry: object) -> FaultTemplate | None:
    entry = {entry: None} if isinstance(entry, str) else entry
    if not (isinstance(entry, dict) and len(entry) == 1):
        return None
    ((name, options),) = entry.items()
    if not isinstance(options, dict | None):
        return None
    options = {base.fold_case(key): value for key, value in (options or {}).items()}
    if not options.keys().isdisjoint(Triggered.keys()):
        return None
    if base.fold_case(name) not in (names := [kind.value for kind in FaultKind]):
        raise ValueError(base.unknown("fault", name, names))
    kind = FaultKind(base.fold_case(name))
    defaults = dict.fromkeys(OPTIONS[kind].required_durations(), _DEFAULT_DURATION)
    return FaultTemplate(kind, defaults | options)


def check_templates(templates: Iterable[FaultTemplate], scope: Scope) -> None:
    for template in templates:
        operation = next(filter(template.can_hit, ("all_reduce", "store_set", START)))
        read_fault(template.fault_at(0, Phase.BEFORE, operation, 1), scope, "the fault")


def find_points(
    traces: Sequence[Trace], templates: Sequence[FaultTemplate], since: int = 0
) -> list[FaultPoint]:
    """Returns the points from the time `since` on. The run must have listed its calls."""
    calls = [call for trace in traces for call in _reached_points(trace, since)]
    return [
        FaultPoint(template, rank, phase, operation, nth, attempt, site)
        for template in templates
        for rank, operation, nth, attempt, site in calls
        if template.can_hit(operation)
        for phase in OPTIONS[template.kind].distinct_phases
    ]


def _reached_points(trace: Trace, since: int) -> Iterator[tuple[int, str, int, int, CallSite]]:
    counts: Counter[tuple[int, str]] = Counter()
    for rank, time, event in trace.events:
        if isinstance(event, FaultPointReached) and time <= trace.duration and rank != PARENT:
            operation = event.names[0]
            counts[rank, operation] += 1
            if time >= since:
                yield rank, operation, counts[rank, operation], trace.attempt, event.site


def draw_point(points: Sequence[FaultPoint], rng: random.Random) -> FaultPoint:
    """Each kind and line is as likely as any other, so that a long loop does not hide the rest."""
    lines = dict.fromkeys((point.kind, point.site.frames) for point in points)
    line = rng.choice(list(lines))
    return rng.choice([point for point in points if (point.kind, point.site.frames) == line])

"""The points of a run at which a fault could strike."""

from __future__ import annotations

import random
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from emulator.errors import InputError
from emulator.model.faults.fault import START, FaultKind, Phase
from emulator.model.source import Site
from emulator.model.trace.records import PARENT, FaultPointReached, Trace
from emulator.scenario import base, document, faults
from emulator.scenario.base import Scope
from emulator.scenario.document import Unreadable, one_line
from emulator.scenario.fault_aims import Triggered
from emulator.scenario.loading import read_fault

# For the options that a fault cannot do without.
_DEFAULTS: dict[FaultKind, dict[str, str]] = {
    FaultKind.SLOW: {"by": "1s"},
    FaultKind.LATE_START: {"by": "1s"},
    FaultKind.DELAY: {"by": "1s"},
    FaultKind.STORE_SLOW: {"by": "1s"},
    FaultKind.FLAP: {"down": "1s", "up": "1s"},
}
_PHASES = {
    # These hit a call in the same way before it as during it.
    **dict.fromkeys([FaultKind.SKIP, FaultKind.REPEAT, FaultKind.SWAP], (Phase.BEFORE,)),
    **dict.fromkeys([FaultKind.WRONG_SHAPE, FaultKind.WRONG_DTYPE], (Phase.BEFORE,)),
    **dict.fromkeys([FaultKind.LOST_WRITE, FaultKind.LATE_START], (Phase.BEFORE,)),
    **dict.fromkeys([FaultKind.BIT_FLIP, FaultKind.NAN], (Phase.BEFORE, Phase.AFTER)),
}


class FaultPoint(NamedTuple):
    template: FaultTemplate
    rank: int
    phase: Phase
    operation: str
    nth: int
    attempt: int
    site: Site

    @property
    def kind(self) -> str:
        return self.template.kind.value

    @property
    def fault(self) -> str:
        """As `--fault` takes it."""
        return self.template.aimed(self.rank, self.phase, self.operation, self.nth, self.attempt)


@dataclass(frozen=True)
class FaultTemplate:
    """A kind of fault with its own options, which has yet to be told whom it hits and when."""

    kind: FaultKind
    options: Mapping[str, Any]

    def aimed(self, rank: int, phase: Phase, operation: str, nth: int, attempt: int = 0) -> str:
        when = {} if operation == START else {phase.value: operation, "nth": nth}
        again = {"attempt": attempt} if attempt else {}
        return one_line({self.kind.value: {"rank": rank, **when, **again, **self.options}})[1:-1]

    def can_hit(self, operation: str) -> bool:
        if START in (operation, self.operations[0]):
            return operation == self.operations[0]
        return operation in self.operations

    @property
    def operations(self) -> tuple[str, ...]:
        name = "raise_" if self.kind is FaultKind.RAISE else self.kind.value
        return getattr(faults.FaultEntry.model_fields[name].annotation, "operations", (START,))


def split_faults(
    written: Iterable[object], origin: str
) -> tuple[list[object], list[FaultTemplate]]:
    """Those that are given in full, and those that say neither whom they hit nor when."""
    given: list[object] = []
    templates: list[FaultTemplate] = []
    for each in written:
        try:
            data = document.parse(f"[{each}]") if isinstance(each, str) else [each]
            found = [_template(entry) for entry in document.from_python(data)]
        except Unreadable:
            found = []
        except ValueError as error:
            raise InputError(f"{origin} {base.shown(each)}: {error}") from None
        if found and all(found):
            templates += filter(None, found)
        else:
            given.append(each)
    return given, templates


def _template(entry: object) -> FaultTemplate | None:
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
    return FaultTemplate(kind, _DEFAULTS.get(kind, {}) | options)


def check_templates(templates: Iterable[FaultTemplate], scope: Scope) -> None:
    for template in templates:
        operation = next(it for it in ("all_reduce", "store_set", START) if template.can_hit(it))
        read_fault(template.aimed(0, Phase.BEFORE, operation, 1), scope, "the fault")


def find_points(
    traces: Sequence[Trace], templates: Sequence[FaultTemplate], since: int = 0
) -> list[FaultPoint]:
    """In the attempts of a run whose survey lists its calls, from a time on."""
    calls = [call for trace in traces for call in _calls(trace, since)]
    return [
        FaultPoint(template, rank, phase, operation, nth, attempt, site)
        for template in templates
        for rank, operation, nth, attempt, site in calls
        if template.can_hit(operation)
        for phase in _PHASES.get(template.kind, Phase)
    ]


def _calls(trace: Trace, since: int) -> Iterator[tuple[int, str, int, int, Site]]:
    counts: Counter[tuple[int, str]] = Counter()
    for rank, time, remark in trace.remarks:
        if isinstance(remark, FaultPointReached) and time <= trace.duration and rank != PARENT:
            counts[rank, remark.names[0]] += 1
            if time >= since:
                yield (
                    rank,
                    remark.names[0],
                    counts[rank, remark.names[0]],
                    trace.attempt,
                    remark.site,
                )


def draw(points: Sequence[FaultPoint], chance: random.Random) -> FaultPoint:
    """Each kind and line is as likely as any other, so that a long loop does not hide the rest."""
    place = chance.choice(list(dict.fromkeys((it.kind, it.site.frames) for it in points)))
    return chance.choice([it for it in points if (it.kind, it.site.frames) == place])

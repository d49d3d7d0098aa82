"""The `expect` section: what should come of a run."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated, ClassVar

from pydantic import model_validator

from emulator.backends.registry import BACKEND_NAMES, name_among
from emulator.diagnosis.findings import CODES, Verdict
from emulator.model.operations import COUNTED_NAMES, KIND_SYNONYMS
from emulator.model.trace.waits import Status
from emulator.scenario.base import BadValue, ScenarioModel, Scope
from emulator.scenario.selections import RANKS_SCHEMA, nonempty_ranks, ranks
from emulator.scenario.values import (
    AnyData,
    Duration,
    MemorySize,
    ParsedBy,
    Regex,
    Tolerance,
    choose,
    group_name,
    integer,
    one_of,
)

_NOT_EXPECTABLE = (Verdict.UNDECIDED, Verdict.WARNING)
_OUTCOMES = ["ok", *(verdict.value for verdict in Verdict if verdict not in _NOT_EXPECTABLE)]
_STATUSES = [status.value for status in Status]


@dataclass(frozen=True)
class Bounds:
    least: int
    most: int | None

    def __contains__(self, count: int) -> bool:
        return self.least <= count and (self.most is None or count <= self.most)

    def __str__(self) -> str:
        if self.most is None:
            return f"at least {self.least}"
        return str(self.most) if self.least == self.most else f"{self.least} to {self.most}"


def one_or_list_of(noun: str, names: list[str]) -> ParsedBy:
    def read(value: object, _: Scope) -> tuple[str, ...]:
        items = value if isinstance(value, list) else [value]
        return tuple(choose(noun, item, names) for item in items)

    return ParsedBy(read, {"anyOf": [{"enum": names}, {"type": "array", "items": {"enum": names}}]})


def _bounds(value: object, _: Scope) -> Bounds:
    if not isinstance(value, dict):
        return Bounds(integer(value), integer(value))
    read = {choose("key", key, ("min", "max")): integer(bound) for key, bound in value.items()}
    return Bounds(read.get("min", 0), read.get("max"))


def _rank_key(value: object, scope: Scope) -> str:
    nonempty_ranks(value, scope)
    return str(value)


def _group(value: object, scope: Scope) -> tuple[int, ...] | str:
    if isinstance(value, list):
        return nonempty_ranks(value, scope)
    return scope.groups.get(name := group_name(value, scope), name)


GroupSelector = Annotated[tuple[int, ...] | str, ParsedBy(_group, {"type": ["string", "array"]})]
Culprits = Annotated[tuple[int, ...], ParsedBy(ranks, RANKS_SCHEMA)]
BackendName = Annotated[str, one_of("backend", BACKEND_NAMES)]
Code = Annotated[str, one_of("finding code", CODES)]
CountRange = Annotated[Bounds, ParsedBy(_bounds, {"type": ["integer", "object"]})]
Counts = dict[Annotated[str, one_of("kind of call", COUNTED_NAMES, **KIND_SYNONYMS)], CountRange]


class Range(ScenarioModel):
    min: int | None = None
    max: int | None = None

    @model_validator(mode="after")
    def _is_a_range(self) -> Range:
        if self.min is None and self.max is None:
            raise BadValue("give `min`, `max` or both")
        if self.min is not None and self.max is not None and self.min > self.max:
            raise BadValue("`min` is greater than `max`", "min")
        return self


class Time(Range):
    min: Duration | None = None
    max: Duration | None = None


class Memory(Range):
    min: MemorySize | None = None
    max: MemorySize | None = None


class Counting(ScenarioModel):
    @model_validator(mode="after")
    def _has_counts(self) -> Counting:
        if self.model_fields_set & {"group", "counts"} == {"group"}:
            raise BadValue("`group` says which calls `counts` is about; give both", "group")
        return self


class OfRank(Counting):
    status: Annotated[tuple[str, ...], one_or_list_of("status", _STATUSES)] | None = None
    """One, or a list of those that will do."""
    error: Regex | None = None
    """A regular expression to find in "Type: message"."""
    stdout: Regex | None = None
    stderr: Regex | None = None
    values: AnyData = None
    """What the function returns, or the steps' results by name. A number is every element."""
    counts: Counts | None = None
    """Calls by kind: a number, or {min, max}."""
    group: GroupSelector | None = None
    """Count only the calls on this group: default, a name from `groups` or `mesh`, or its ranks."""
    time: Time | None = None
    """When the rank ends."""
    step_time: Time | None = None
    """How long its last optimizer step takes. Hardware mode does not check this."""
    peak_memory: Memory | None = None
    """On its fullest GPU. Hardware mode does not check this."""


class OfRun(Counting):
    short_form: ClassVar[str] = "outcome"
    outcome: Annotated[str, one_of("outcome", _OUTCOMES)] | None = None
    """Default: ok, unless culprits, findings, a status or an error say otherwise."""
    culprits: Culprits | None = None
    findings: Annotated[tuple[str, ...], one_or_list_of("finding code", list(CODES))] | None = None
    """Codes that must be among the findings; [] for no finding at all."""
    time: Time | None = None
    """How long the run takes."""
    restarts: CountRange | None = None
    """How often the ranks were started anew: a number, or {min, max}."""
    values: AnyData = None
    """As under `ranks`, for every rank."""
    counts: Counts | None = None
    """As under `ranks`, for every rank."""
    group: GroupSelector | None = None
    """Likewise."""
    step_time: Time | None = None
    """Likewise."""
    peak_memory: Memory | None = None
    """Likewise."""
    tolerance: Tolerance = 1e-6
    """How far a floating-point value may be off, relative to its size."""
    ranks: dict[Annotated[str, ParsedBy(_rank_key, {"type": "string"})], OfRank] | None = None
    """By rank; a key may be 2, 0-3, "0,2", all, or coordinates such as pipeline=0."""


class Expect(OfRun):
    backends: dict[BackendName, OfRun] | None = None
    """By backend: keys that take the place of the same keys here."""

    def backend_key(self, backend: str | None) -> str | None:
        return name_among(backend, self.backends or ())

    def on(self, backend: str | None) -> Expect:
        """Returns what is expected on this backend."""
        if (key := self.backend_key(backend)) is None:
            return self
        own = (self.backends or {})[key]
        return self.model_copy(update={name: getattr(own, name) for name in own.model_fields_set})

    def for_every_rank(self) -> OfRank:
        given = self.model_fields_set & {"values", "counts", "group", "step_time", "peak_memory"}
        return OfRank.model_construct(**{name: getattr(self, name) for name in given})

    def describes_a_failure(self) -> bool:
        of_ranks = (self.ranks or {}).values()
        has_failed = any(rank.error or set(rank.status or ()) - {"finished"} for rank in of_ranks)
        is_found = any(CODES[code] is not Verdict.WARNING for code in self.findings or ())
        return bool(self.culprits) or has_failed or is_found

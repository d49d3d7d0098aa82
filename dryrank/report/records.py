"""The parts of a result that Python and the result file share. schema.py has the rest of the file.

Every run builds these, so they are plain dataclasses and this module does not import pydantic.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar

from emulator.scenario import limits

FORMAT = 1


class ScenarioStatus(enum.Enum):
    """What came of a scenario, in a suite's file and in JUnit XML."""

    PASSED = "passed"
    FAILED = "failed"
    UNDECIDED = "undecided"
    SKIPPED = "skipped"  # a fault cannot be injected on hardware
    UNAVAILABLE = "unavailable"  # the machine falls short
    INVALID = "invalid"


class Constraints:
    """Keys of pydantic's core schema that a field must meet when a file is read."""

    def __init__(self, **keys: object) -> None:
        self._keys = {"strict": True, **keys}

    def __get_pydantic_core_schema__(self, source: Any, handler: Callable[[Any], Any]) -> Any:
        return handler(source) | self._keys


Bool = Annotated[bool, Constraints()]
Int = Annotated[int, Constraints()]
Int64 = Annotated[int, Constraints(gt=-(1 << 63), lt=1 << 63)]
Count = Annotated[int, Constraints(ge=0, lt=1 << 63)]
RankNumber = Annotated[int, Constraints(ge=-1, lt=limits.WORLD)]  # -1 is the parent process
Seconds = Annotated[float, Constraints(ge=-1e12, le=1e12, allow_inf_nan=False)]
# A set of ranks, as a list of [first, last, step].
Spans = list[Annotated[list[Int64], Constraints(min_length=3, max_length=3)]]


def to_spans(ranks: Iterable[int]) -> Spans:
    ordered, start = sorted(ranks), 0
    spans = []
    while start < len(ordered):
        end = start + 1
        step = ordered[end] - ordered[start] if end < len(ordered) else 1
        while step and end < len(ordered) and ordered[end] - ordered[end - 1] == step:
            end += 1
        if step != 1 and end - start < 3:
            end, step = start + 1, 1
        spans.append([ordered[start], ordered[end - 1], step])
        start = end
    return spans


def from_spans(spans: Spans) -> Iterator[int]:
    for first, last, step in spans:
        yield from range(first, last + 1, step)


class ResultPart:
    """Reads by key as well as by attribute, so that code suits a result and its JSON alike."""

    OMITTED_IF_NONE: ClassVar[tuple[str, ...]] = ()  # keys that the JSON leaves out

    def __getitem__(self, key: str) -> Any:
        try:
            return getattr(self, key)
        except AttributeError:
            raise KeyError(key) from None


@dataclass(frozen=True)
class Location(ResultPart):
    """A rank's line in the user's code."""

    rank: RankNumber
    file: str
    line: Int64


@dataclass(frozen=True)
class SourceLine(ResultPart):
    """A stack frame in the user's code."""

    file: str
    line: Int64
    function: str
    source: str = ""


@dataclass(frozen=True)
class FindingRow(ResultPart):
    """Ranks that did the same thing at the same place."""

    ranks: Spans
    label: str  # the ranks in words, as in "ranks 0-2"
    text: str
    places: list[SourceLine]  # innermost first


@dataclass(frozen=True)
class FindingDetail(ResultPart):
    """What a finding says below its headline."""

    rows: list[FindingRow]
    rows_left_out: str  # a sentence about the rows that did not fit, or empty
    traceback: str  # shortened
    advice: str


@dataclass(frozen=True)
class Finding(ResultPart):
    """The cause of an outcome, or a warning."""

    kind: str  # an outcome, or "warning"
    code: str
    message: str
    culprits: list[RankNumber]
    locations: list[Location]
    text: str  # as the command line prints it
    detail: FindingDetail | None = field(default=None, repr=False)  # None in older files

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class RankError(ResultPart):
    """The exception, signal or exit status that ended a rank."""

    type: str
    message: str
    traceback: str


@dataclass(frozen=True)
class RankResult(ResultPart):
    """How a rank ended, and what it printed."""

    rank: RankNumber
    status: str  # "finished", "failed", "killed" or "stuck"
    error: RankError | None
    stdout: str
    stderr: str
    peak_gpu_bytes: Count | None = None  # on its fullest virtual GPU; None if none was counted


@dataclass(frozen=True)
class Firing(ResultPart):
    """One injection of a fault."""

    time: Seconds
    ranks: list[RankNumber]  # those that it hit
    occasion: str  # as in "before its 5th all_reduce"; empty for a fault that has only a time
    location: Location | None
    attempt: Count = 0


@dataclass(frozen=True)
class FaultResult(ResultPart):
    """A fault that was asked for, and when it fired."""

    kind: str
    fault: str  # as `--fault` takes it
    fired: list[Firing]
    why_not: str | None  # why it never fired, on a rank that it names


@dataclass(frozen=True)
class SweepPoint(ResultPart):
    """A fault that a sweep tried, and what came of it."""

    fault: str  # as `--fault` takes it
    location: Location | None
    fired: Bool
    survived: Bool
    failure: str | None


@dataclass(frozen=True)
class MemoryProfile(ResultPart):
    """The bytes on the fullest GPU of ranks that are alike. They are those of the fullest rank."""

    ranks: Spans
    capacity: Count
    reserved: Count  # by torch's allocator, with its cache
    peak: Count
    # What the peak consists of.
    parameters: Int64
    gradients: Int64
    optimizer_state: Int64
    activations: Int64  # and all else
    # The highest use in each interval.
    history_start: Seconds
    history_interval: Seconds
    history: list[Count] = field(repr=False)


@dataclass(frozen=True)
class StepProfile(ResultPart):
    """The last optimizer step of ranks that are alike. The times are those of the slowest."""

    ranks: Spans
    number: Count
    seconds: Seconds
    compute: Seconds
    communication: Seconds  # that no compute hides
    waiting: Seconds  # for a peer, or for the host


@dataclass(frozen=True)
class Profile(ResultPart):
    """Whether a job fits its GPUs, and how long its steps take. The largest figures come first."""

    memory: list[MemoryProfile]
    steps: list[StepProfile]
    slowest: list[str]  # the rank that others wait for, and the link that exposes most time


RankResults = Annotated[list[RankResult], Constraints(max_length=limits.WORLD)]


@dataclass(frozen=True, kw_only=True)
class RunRecord(ResultPart):
    """The fields of both `Result` and its file. A field has a default if older files lack it."""

    # files/kinds.py recognises a result file by these three keys, in this order.
    format: Int = FORMAT
    name: str = ""
    mode: str = "emulated"  # "hardware" or "imported"
    confidence: str | None = None  # of imported dumps: "high", "medium" or "low"
    # Expectations that failed, and faults that never fired.
    unmet: list[str] = field(default_factory=list)
    outcome: str  # "ok", "hang", "mismatch", "timeout", "crash", "race" or "undecided"
    culprits: list[RankNumber]
    seed: Int
    # The date and time at which the virtual clocks started, as `start_time=` takes it.
    start_time: str | None = field(default=None, compare=False)
    virtual_seconds: Seconds
    digest: str
    deterministic: Bool = True
    notices: list[str] = field(default_factory=list)
    findings: list[Finding]
    faults: list[FaultResult] = field(default_factory=list)
    ranks: RankResults
    parent: RankResult | None = None  # of a script that starts its own ranks
    restarts: Count = 0
    profile: Profile | None = None  # of an emulated run with GPU memory or optimizer steps

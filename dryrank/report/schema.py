"""The model of result files: of one run, of a comparison and of a suite.

json_output.py writes these classes, and pydantic reads them back and derives the JSON Schema from
them. A field has a default if older files lack it. docs/results.md says what each field means.
"""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from typing import Annotated

from typing_extensions import NotRequired, TypedDict

from dryrank.report.records import (
    FORMAT,
    Bool,
    Constraints,
    Count,
    Finding,
    Int,
    Int64,
    RankNumber,
    RankResults,
    ResultPart,
    RunRecord,
    Seconds,
    SourceLine,
    Spans,
    SweepPoint,
)
from emulator.scenario import limits


@dataclass(frozen=True)
class SiteRecord(ResultPart):
    """Where calls were made."""

    OMITTED_IF_NONE = ("library", "library_frame")

    frames: list[SourceLine]
    api: str | None
    via: str | None
    library: str | None = None
    library_frame: SourceLine | None = None


@dataclass(frozen=True)
class GroupRecord(ResultPart):
    """A process group."""

    OMITTED_IF_NONE = ("dimension", "description")

    name: str
    ranks: list[RankNumber]
    default: Bool
    backend: str | None = None
    dimension: str | None = None
    description: str | None = None


# A dict, since a file holds up to 200,000 calls and most of their keys are absent.
TRAINING_KEYS = ("step", "after_step", "module", "parameter")


class CallRecord(TypedDict):
    """One rank's call of a collective, a send or a receive."""

    rank: RankNumber
    group: Count
    seq: Int64
    kind: str
    bytes: Count
    site: Count
    posted: Seconds
    started: NotRequired[Seconds | None]
    ended: Seconds | None
    dtype: NotRequired[str]
    shapes: NotRequired[list[list[Int64]]]
    reduce_op: NotRequired[str]
    root: NotRequired[RankNumber]
    peer: NotRequired[RankNumber]
    partner: NotRequired[Int64]
    tag: NotRequired[Int]
    step: NotRequired[Count]
    after_step: NotRequired[Count]
    module: NotRequired[str]
    parameter: NotRequired[str]
    marks: NotRequired[list[str]]
    error: NotRequired[str]


@dataclass(frozen=True)
class ComputeRecord(ResultPart):
    """Operators that ran back to back on one stream of a rank's virtual GPU."""

    rank: RankNumber
    gpu: Count
    stream: str
    started: Seconds
    ended: Seconds
    operators: Count
    site: Count


@dataclass(frozen=True)
class FoldRecord(ResultPart):
    """Ranks that did the same, of which only one has its calls in the trace."""

    shown: Count
    ranks: Spans
    same: str


@dataclass(frozen=True)
class WaitNode(ResultPart):
    """Ranks that were in the same state when the run went wrong."""

    ranks: Spans
    text: str
    site: Count
    since: Seconds | None
    in_call: Bool
    waits_for: list[Count]
    on_cycle: Bool = False
    cut_off_from: list[Count] = field(default_factory=list)


@dataclass(frozen=True)
class WaitGraphRecord(ResultPart):
    """Who waited for whom."""

    time: Seconds
    nodes: Annotated[list[WaitNode], Constraints(max_length=256)]


@dataclass(frozen=True)
class DivergenceRecord(ResultPart):
    """When the run went wrong, and in which collective, if in any."""

    time: Seconds
    group: Count | None
    seq: Int64 | None


@dataclass(frozen=True)
class TraceRecord(ResultPart):
    """The operations of one attempt."""

    OMITTED_IF_NONE = ("machines", "time_scale")

    groups: list[GroupRecord]
    sites: list[SiteRecord]
    calls: list[CallRecord]
    calls_left_out: Count
    compute: list[ComputeRecord] = field(default_factory=list)
    compute_left_out: Count = 0
    machines: Annotated[int, Constraints(ge=1, le=limits.WORLD)] | None = None
    time_scale: Annotated[float, Constraints(gt=0, le=1)] | None = None
    choices: list[list[Int]] = field(default_factory=list)
    ends: list[Seconds] | None = None
    folds: Annotated[list[FoldRecord], Constraints(min_length=1, max_length=4096)] | None = None
    waits: WaitGraphRecord | None = None
    divergence: DivergenceRecord | None = None


@dataclass(frozen=True, kw_only=True)
class AttemptRecord(ResultPart):
    """The ranks from one start to the next restart, or to the end."""

    outcome: str
    culprits: list[RankNumber]
    started: Seconds = 0
    virtual_seconds: Seconds
    findings: list[Finding]
    ranks: RankResults | None
    trace: TraceRecord | None = None


@dataclass(frozen=True, kw_only=True)
class ExplorationRecord(ResultPart):
    """How `dryrank explore` came to its result."""

    runs: Count
    complete: Bool
    faults: list[str]
    departures: list[str]
    notices: list[str]
    points: list[SweepPoint]


@dataclass(frozen=True, kw_only=True)
class ResultFile(RunRecord):
    """The result of one run."""

    OMITTED_IF_NONE = ("reproduce", "exploration")

    passed: Bool = False
    text: str | None = None
    summary: str | None = None
    remarks: list[str] | None = None
    reproduce: str | None = None
    trace: TraceRecord | None = None
    attempts: list[AttemptRecord] = field(default_factory=list)
    exploration: ExplorationRecord | None = None


@dataclass(frozen=True)
class DifferenceRecord(ResultPart):
    """An aspect in which the emulated and the hardware run differ."""

    rank: RankNumber | None
    aspect: str
    emulated: str
    hardware: str
    race: str | None = None
    attempt: Count | None = None


@dataclass(frozen=True, kw_only=True)
class ComparisonFile(ResultPart):
    """What `dryrank compare` found for one program."""

    format: Int = FORMAT
    agree: Bool
    differences: list[DifferenceRecord] = field(default_factory=list)
    text: str = ""
    emulated: ResultFile
    hardware: ResultFile


@dataclass(frozen=True, kw_only=True)
class SuiteEntry(ResultPart):
    """One scenario of a suite."""

    file: str
    name: str = ""
    status: str
    summary: str
    seconds: Seconds = 0
    result: ResultFile | ComparisonFile | None

    @property
    def comparison(self) -> ComparisonFile | None:
        return self.result if isinstance(self.result, ComparisonFile) else None

    @property
    def runs(self) -> list[ResultFile]:
        if isinstance(self.result, ComparisonFile):
            return [self.result.emulated, self.result.hardware]
        return [self.result] if self.result else []


@dataclass(frozen=True, kw_only=True)
class SuiteFile(ResultPart):
    """The results of several scenarios."""

    format: Int = FORMAT
    scenarios: list[SuiteEntry]


AnyFile = ResultFile | ComparisonFile | SuiteFile


def json_schema() -> str:
    from pydantic import TypeAdapter  # late, since writing a file does not need it

    schema = TypeAdapter[AnyFile](AnyFile).json_schema()
    head = {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "A dryrank result"}
    return json.dumps(head | schema, indent=1) + "\n"

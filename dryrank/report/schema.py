"""The parts of a result file that are shown. What older files lack is optional."""

from __future__ import annotations

from typing import Annotated

from pydantic import ConfigDict, Field, with_config
from typing_extensions import NotRequired, TypedDict

from emulator.scenario import limits

Count = Annotated[int, Field(ge=0, lt=1 << 63)]
Number = Annotated[int, Field(gt=-(1 << 63), lt=1 << 63)]
Rank = Annotated[int, Field(ge=-1, lt=limits.WORLD)]  # -1 is the parent
Time = Annotated[float, Field(ge=-1e12, le=1e12)]
Spans = list[Annotated[list[Count], Field(min_length=3, max_length=3)]]

_strict = with_config(ConfigDict(strict=True, allow_inf_nan=False))


class Frame(TypedDict):
    file: str
    line: Number
    function: str
    source: NotRequired[str]


class Site(TypedDict):
    frames: list[Frame]
    api: str | None
    via: str | None


class Group(TypedDict):
    name: str
    ranks: list[Rank]
    default: bool
    backend: NotRequired[str]
    dimension: NotRequired[str]


class Call(TypedDict):
    rank: Rank
    group: Count
    seq: Number
    kind: str
    bytes: Count
    site: Count
    posted: Time
    started: NotRequired[Time | None]
    ended: Time | None
    dtype: NotRequired[str]
    shapes: NotRequired[list[list[Number]]]
    reduce_op: NotRequired[str]
    root: NotRequired[Rank]
    peer: NotRequired[Rank]
    partner: NotRequired[Number]
    tag: NotRequired[int]
    marks: NotRequired[list[str]]
    error: NotRequired[str]


class Fold(TypedDict):
    shown: Count
    ranks: Spans
    same: str


class Node(TypedDict):
    ranks: Spans
    text: str
    site: Count
    since: Time | None
    in_call: bool
    waits_for: list[Count]
    on_cycle: NotRequired[bool]


class Waits(TypedDict):
    time: Time
    nodes: Annotated[list[Node], Field(max_length=256)]


class Divergence(TypedDict):
    time: Time
    group: Count | None
    seq: Number | None


class Trace(TypedDict):
    groups: list[Group]
    sites: list[Site]
    calls: list[Call]
    calls_left_out: Count
    machines: NotRequired[Annotated[int, Field(ge=1, le=limits.WORLD)]]
    time_scale: NotRequired[Annotated[float, Field(gt=0, le=1)]]
    ends: NotRequired[list[Time]]
    folds: NotRequired[Annotated[list[Fold], Field(min_length=1, max_length=4096)] | None]
    waits: NotRequired[Waits | None]
    divergence: NotRequired[Divergence | None]


class Error(TypedDict):
    type: str
    message: str


class RankEntry(TypedDict):
    status: str
    error: Error | None


class Finding(TypedDict):
    kind: str
    message: str
    code: NotRequired[str]
    text: NotRequired[str]


class Location(TypedDict):
    file: str
    line: Number


class Firing(TypedDict):
    time: Time
    ranks: list[Rank]
    occasion: str
    location: Location | None
    attempt: NotRequired[Count]


class Fault(TypedDict):
    kind: str
    fault: str
    fired: list[Firing]


class _Verdict(TypedDict):
    outcome: str
    culprits: list[Rank]
    started: NotRequired[Time]
    virtual_seconds: Time
    findings: list[Finding]
    trace: NotRequired[Trace | None]


class Attempt(_Verdict):
    ranks: Annotated[list[RankEntry], Field(max_length=limits.WORLD)] | None


@_strict
class Result(_Verdict):
    ranks: Annotated[list[RankEntry], Field(max_length=limits.WORLD)]
    name: NotRequired[str]
    mode: NotRequired[str]
    seed: int
    digest: str
    text: NotRequired[str]
    passed: NotRequired[bool]
    unmet: NotRequired[list[str]]
    notices: NotRequired[list[str]]
    faults: NotRequired[list[Fault]]
    attempts: NotRequired[list[Attempt]]


@_strict
class Comparison(TypedDict):
    agree: bool
    text: NotRequired[str]
    emulated: Result
    hardware: Result


class Entry(TypedDict):
    file: str
    status: str
    summary: str
    result: dict[str, object] | None  # a result or a comparison


@_strict
class Suite(TypedDict):
    scenarios: list[Entry]

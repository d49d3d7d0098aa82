"""The result of a run, as Python objects and as JSON."""

from __future__ import annotations

import functools
import itertools
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from dryrank.files.outputs import HTML, JSON, check_outputs
from dryrank.files.outputs import Output as OutputFile
from dryrank.files.writing import Content, write_for_the_user
from dryrank.report import layout
from dryrank.report import text as report
from dryrank.report.result_format import as_json, export_result
from dryrank.report.trace_format import export_trace
from emulator.diagnosis import findings
from emulator.errors import InputError
from emulator.model.dates import write_start_time
from emulator.model.faults.fault import ANY
from emulator.model.trace.marks import kinds_named
from emulator.model.trace.records import End, Injection, MarkOpened, Trace
from emulator.model.trace.totals import Total
from emulator.model.units import to_seconds

if TYPE_CHECKING:
    from dryrank.inputs.trials import Trial
    from emulator.diagnosis.diagnose import Diagnosis
    from emulator.diagnosis.findings import Finding as Cause
    from emulator.launch.launcher import Execution
    from emulator.runtime.output import Output

Group = Sequence[int] | str | None

FORMAT = 1
_MOST_FIRINGS = 1000  # kept for each fault
_MOST_NOTES = _MOST_UNMET = 6  # in the report
_MOST_NOTES_ON_DUMPS = 24  # they name the files that were left out


class _Record:
    """Reads by key as well as by attribute, so that code suits a result and its JSON alike."""

    def __getitem__(self, key: str) -> Any:
        try:
            return getattr(self, key)
        except AttributeError:
            raise KeyError(key) from None


@dataclass(frozen=True)
class Location(_Record):
    rank: int
    file: str
    line: int


@dataclass(frozen=True)
class Finding(_Record):
    kind: str  # an outcome, or "warning"
    code: str
    message: str
    culprits: list[int]
    locations: list[Location]
    text: str  # as the command line prints it

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class RankError(_Record):
    type: str
    message: str
    traceback: str


@dataclass(frozen=True)
class RankResult(_Record):
    rank: int
    status: str  # "finished", "failed", "killed" or "stuck"
    error: RankError | None
    stdout: str
    stderr: str


@dataclass(frozen=True)
class Firing(_Record):
    time: float
    ranks: list[int]  # those that it hit
    occasion: str  # as in "before its 5th all_reduce"; empty for a fault that has only a time
    location: Location | None
    attempt: int = 0


@dataclass(frozen=True)
class FaultResult(_Record):
    kind: str
    fault: str  # as `--fault` takes it
    fired: list[Firing]
    why_not: str | None  # why it never fired, on a rank that it names


@dataclass(frozen=True, repr=False)
class Result(_Record):
    outcome: str  # "ok", "hang", "mismatch", "timeout", "crash", "race" or "undecided"
    culprits: list[int]
    seed: int
    virtual_seconds: float
    digest: str
    deterministic: bool
    notices: list[str]
    findings: list[Finding]
    ranks: list[RankResult]
    values: list[Any]  # what each rank's function returned; not in the JSON
    _trace: Trace = field(compare=False)
    format: int = FORMAT
    name: str = ""
    mode: str = "emulated"  # "hardware" or "imported"
    faults: list[FaultResult] = field(default_factory=list)
    unmet: list[str] = field(default_factory=list)  # expectations, and faults that never fired
    parent: RankResult | None = None  # of a script that starts its own ranks
    confidence: str | None = None  # in an imported one: "high", "medium" or "low"
    _attempts: tuple[Result, ...] = field(default=(), compare=False)  # if there were several
    _cause: Cause | None = field(default=None, compare=False)  # the first, unpublished

    @property
    def attempts(self) -> list[Result]:
        """What happened in each, from the first. The list's index is the restart count."""
        return list(self._attempts or [self])

    @property
    def restarts(self) -> int:
        return self._trace.attempt

    @property
    def start_time(self) -> str | None:
        """The date and time at which the virtual clocks started, as `start_time=` takes it."""
        start = self._trace.start_time
        return None if start is None else write_start_time(start)

    @property
    def passed(self) -> bool:
        """Every fault fired and the expectations held; with none given, the outcome is ok."""
        return not self.unmet

    @property
    def trace(self) -> dict[str, Any]:
        return export_trace(self._trace, self._cause)

    def count(
        self,
        kind: str = ANY,
        *,
        rank: int | None = None,
        group: Group = None,
        mark: str | None = None,
    ) -> int:
        """How many calls of a kind were made: by all ranks together, unless one is named.

        `group` is "default", a dimension of the mesh or a list of ranks, and `mark` the name of a
        `dryrank.mark`.
        """
        chosen = _chosen(traces_of(self), kind, rank, group, mark)
        return sum(ranks * it.calls for ranks, it in chosen if not it.continues)

    def bytes(
        self,
        kind: str = ANY,
        *,
        rank: int | None = None,
        group: Group = None,
        mark: str | None = None,
    ) -> int:
        """The bytes of the calls that `count` counts."""
        chosen = _chosen(traces_of(self), kind, rank, group, mark)
        return sum(ranks * it.nbytes for ranks, it in chosen)

    def __repr__(self) -> str:
        first = f", {self.findings[0].message!r}" if self.findings else ""
        return f"<Result {self.outcome}, culprits={self.culprits}{first}>"

    def __str__(self) -> str:
        """The diagnosis, as the command line prints it."""
        injections = report.render_injections(traces_of(self))
        most_notes = _MOST_NOTES_ON_DUMPS if self.mode == "imported" else _MOST_NOTES
        last = [layout.first_few(self.notices, most_notes, "note")]
        if self.restarts and self.attempts[-1].outcome != "ok":
            last.append(report.render_attempts([each.outcome for each in self.attempts]))
        if self.outcome == "ok" or not any(f.kind == self.outcome for f in self.findings):
            last.append(report.render_summary(self.outcome, self._trace))
        if self.unmet != [report.unexpected(self.outcome, "ok")]:
            last.append(report.printable(layout.first_few(self.unmet, _MOST_UNMET, "failed")))
        room = layout.LINES - layout.height(injections, *last)
        parts = [injections, *report.render_findings(self.findings, room), *last]
        return "\n\n".join(filter(None, parts))

    def to_dict(self) -> dict[str, Any]:
        return export_result(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the JSON. A reader sees the old file or the new one, never a part."""
        _save(path, as_json(self.to_dict()))

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Write the page that `--html` writes."""
        from dryrank.report.page import render_page

        _save(path, render_page(self.to_dict()), HTML)

    def save_perfetto(self, path: str | os.PathLike[str]) -> None:
        """Write the trace that `--perfetto` writes."""
        from dryrank.report.perfetto import render_perfetto

        _save(path, render_perfetto(self.to_dict()))

    def save_dumps(self, folder: str | os.PathLike[str]) -> None:
        """Write the Flight Recorder dumps that `--dumps` writes."""
        from dryrank.files.dumps import write_dumps

        write_dumps(self._trace, os.fspath(folder))


def _save(path: str | os.PathLike[str], data: Content, suffixes: tuple[str, ...] = JSON) -> None:
    check_outputs([OutputFile("saving", path, suffixes=suffixes)])
    write_for_the_user(os.fspath(path), data)


def _chosen(
    traces: list[Trace], kind: str, rank: int | None, group: Group, mark: str | None
) -> list[tuple[int, Total]]:
    """Each after the number of ranks that it counts for."""
    if rank is not None and rank not in range(world := max(trace.world for trace in traces)):
        raise InputError(f"there is no rank {rank!r} among {world}")
    remarks = (noted.remark for trace in traces for noted in trace.remarks)
    names = (remark.name for remark in remarks if isinstance(remark, MarkOpened))
    if mark is not None and mark not in names:
        raise InputError(f"the run had no mark {mark!r}")
    name = group if group is None or isinstance(group, str) else set(group)
    groups = {it for trace in traces for it in trace.groups if it.is_called(name)}
    if group is not None and not groups:
        raise InputError(f"the run had no group {group!r}")
    kinds = kinds_named(kind)
    return [
        (len(total.ranks) if rank is None else rank in total.ranks, total)
        for trace in traces
        for total in trace.totals()
        if total.kind in kinds and total.group in groups and (mark is None or mark in total.marks)
    ]


def trace_of(result: Result) -> Trace:
    return result._trace


def traces_of(result: Result) -> list[Trace]:
    return [attempt._trace for attempt in result.attempts]


def rank_result(rank: int, end: End, output: Output) -> RankResult:
    error = None
    if end.error is not None:
        traceback = end.error.traceback.text if end.error.traceback else ""
        error = RankError(end.error.type, end.error.message, traceback)
    status = end.shown_status.value
    return RankResult(rank, status, error, output.text("stdout"), output.text("stderr"))


def build_result(trial: Trial, execution: Execution, diagnosis: Diagnosis) -> Result:
    job, trace = trial.job, execution.trace
    ranks = [rank_result(r, trace.ends[r], output) for r, output in enumerate(execution.outputs)]
    return Result(
        outcome=diagnosis.outcome,
        culprits=list(diagnosis.culprits),
        seed=int(job.seed),
        virtual_seconds=to_seconds(trace.duration),
        digest=trace.digest,
        deterministic=trace.deterministic,
        notices=trace.notices + trace.assumptions * (diagnosis.outcome != "ok"),
        findings=[publish(finding) for finding in diagnosis.findings],
        ranks=ranks,
        values=execution.values,
        _trace=trace,
        _cause=next(iter(diagnosis.findings), None),
        name=trial.name,
        mode="hardware" if trace.is_real else "emulated",
        faults=[
            FaultResult(
                fault.kind.value, fault.text, [_firing(it, trace.attempt) for it in fired], why_not
            )
            for fault, why_not in zip(trace.faults, diagnosis.unfired, strict=True)
            for fired in [trace.firings(fault)[:_MOST_FIRINGS]]
        ],
    )


def _firing(injection: Injection, attempt: int) -> Firing:
    location = None
    if injection.rank is not None and (frames := injection.site.frames):
        location = Location(injection.rank, report.shorten(frames[0].file), frames[0].line)
    time, ranks = to_seconds(injection.time), list(injection.victims)
    return Firing(time, ranks, injection.occasion, location, attempt)


def _locations(finding: findings.Finding) -> list[Location]:
    """The culprits' lines first, and each rank's own line before those that called it."""
    culprits, shorten = set(finding.culprits), functools.cache(report.shorten)
    found: list[Location] = []
    placed: defaultdict[tuple[str, int], set[int]] = defaultdict(set)
    for depth, are_culprits in itertools.product(range(report.FRAMES_SHOWN), (True, False)):
        for row in (row for row in finding.rows if depth < len(row.site.frames)):
            file, line = shorten(row.site.frames[depth].file), row.site.frames[depth].line
            known = placed[file, line]
            ranks = [r for r in row.ranks if (r in culprits) is are_culprits and r not in known]
            known.update(ranks)
            found += [Location(rank, file, line) for rank in ranks]
    return found


def publish(finding: findings.Finding) -> Finding:
    return Finding(
        finding.verdict.value,
        finding.code,
        report.headline(finding),
        list(finding.culprits),
        _locations(finding),
        report.render_finding(finding),
    )

"""`Result`: what a run gives back, and the ways to show and save it."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any

from dryrank.files.outputs import HTML, JSON, OutputFile, check_outputs
from dryrank.files.writing import Content, write_output
from dryrank.report import layout, sentences
from dryrank.report.findings import fit_findings, public_finding
from dryrank.report.json_output import as_dict, render_json
from dryrank.report.profile import render_profile
from dryrank.report.records import RunRecord
from dryrank.report.text import printable
from emulator.errors import InputError
from emulator.model.dates import write_start_time
from emulator.model.faults.fault import ANY
from emulator.model.trace.marks import kinds_named
from emulator.model.trace.rank_events import MarkOpened
from emulator.model.trace.totals import Total
from emulator.model.trace.trace import Trace
from emulator.model.units import to_seconds

if TYPE_CHECKING:
    from dryrank.report.schema import ResultFile
    from emulator.diagnosis.diagnose import Diagnosis
    from emulator.diagnosis.findings import Finding

GroupSelector = Sequence[int] | str | None

_MAX_NOTES = _MAX_UNMET = 6  # in the report
_MAX_NOTES_ON_DUMPS = 24  # these name the files that were left out


@dataclass(frozen=True, repr=False, kw_only=True)
class Result(RunRecord):
    values: list[Any]  # what each rank's function returned; not in the JSON
    _trace: Trace = field(compare=False)
    _attempts: tuple[Result, ...] = field(default=(), compare=False)  # if there were several
    _cause: Finding | None = field(default=None, compare=False)  # the first finding
    _shows_profile: bool = field(default=False, compare=False)  # in the text

    @property
    def attempts(self) -> list[Result]:
        """The result of each attempt. The list's index is the restart count."""
        return list(self._attempts or [self])

    @property
    def passed(self) -> bool:
        """Every fault fired and the expectations held; with none given, the outcome is ok."""
        return not self.unmet

    @property
    def trace(self) -> dict[str, Any]:
        from dryrank.report.trace_export import export_trace

        return as_dict(export_trace(self._trace, self._cause))

    def count(
        self,
        kind: str = ANY,
        *,
        rank: int | None = None,
        group: GroupSelector = None,
        mark: str | None = None,
    ) -> int:
        """How many calls of a kind were made: by all ranks together, unless one is named.

        `group` is "default", a dimension of the mesh or a list of ranks, and `mark` the name of a
        `dryrank.mark`.
        """
        totals = _select_totals(traces_of(self), kind, rank, group, mark)
        return sum(ranks * total.calls for ranks, total in totals if not total.continues)

    def bytes(
        self,
        kind: str = ANY,
        *,
        rank: int | None = None,
        group: GroupSelector = None,
        mark: str | None = None,
    ) -> int:
        """The bytes of the calls that `count` counts."""
        totals = _select_totals(traces_of(self), kind, rank, group, mark)
        return sum(ranks * total.nbytes for ranks, total in totals)

    def __repr__(self) -> str:
        first = f", {self.findings[0].message!r}" if self.findings else ""
        return f"<Result {self.outcome}, culprits={self.culprits}{first}>"

    def __str__(self) -> str:
        """The diagnosis, as the command line prints it."""
        injections, notes, restarts, unmet = self._remarks()
        profile = render_profile(self.profile) if self.profile and self._shows_profile else ""
        tail = profile, notes, restarts, self._summary() or "", unmet
        findings = fit_findings(self.findings, layout.LINES - layout.height(injections, *tail))
        return layout.join_paragraphs(injections, *findings, *tail)

    def _summary(self) -> str | None:
        """States the outcome, unless a finding does."""
        if self.outcome != "ok" and any(f.kind == self.outcome for f in self.findings):
            return None
        return sentences.render_summary(self.outcome, self._trace)

    def _remarks(self) -> tuple[str, str, str, str]:
        """Returns the report's paragraphs on faults, notices, restarts and expectations."""
        max_notes = _MAX_NOTES_ON_DUMPS if self.mode == "imported" else _MAX_NOTES
        restarts = unmet = ""
        if self.restarts and self.attempts[-1].outcome != "ok":
            restarts = sentences.render_failed_restarts([a.outcome for a in self.attempts])
        if shrunk := sentences.render_missing_nodes(traces_of(self)):
            restarts = layout.join_paragraphs(shrunk, restarts)
        if self.unmet != [sentences.unexpected(self.outcome, "ok")]:
            unmet = printable(layout.first_few(self.unmet, _MAX_UNMET, "failed"))
        notes = layout.first_few(self.notices, max_notes, "note")
        return sentences.render_injections(traces_of(self)), notes, restarts, unmet

    def to_dict(self) -> dict[str, Any]:
        return as_dict(result_file(self))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the JSON. A reader sees the old file or the new one, never a part."""
        _save(path, render_json(result_file(self)), JSON)

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Write the page that `--html` writes."""
        from dryrank.report.page import render_page

        _save(path, render_page(result_file(self)), HTML)

    def save_perfetto(self, path: str | os.PathLike[str]) -> None:
        """Write the trace that `--perfetto` writes."""
        from dryrank.report.perfetto import render_perfetto

        _save(path, render_perfetto(result_file(self)), JSON)

    def save_dumps(self, folder: str | os.PathLike[str]) -> None:
        """Write the Flight Recorder dumps that `--dumps` writes."""
        from dryrank.files.dumps import write_dumps

        write_dumps(self._trace, os.fspath(folder))


def diagnosed_result(trace: Trace, diagnosis: Diagnosis, **other_fields: Any) -> Result:
    """Builds a result, filling in the fields that follow from the trace and its diagnosis."""
    from emulator.diagnosis.after_sigterm import notices_after_sigterm

    notices = trace.notices + notices_after_sigterm(trace)
    return Result(
        outcome=diagnosis.outcome,
        culprits=list(diagnosis.culprits),
        start_time=None if trace.start_time is None else write_start_time(trace.start_time),
        virtual_seconds=to_seconds(trace.duration),
        digest=trace.digest,
        deterministic=trace.deterministic,
        notices=notices + ([] if diagnosis.outcome == "ok" else trace.assumptions),
        findings=[public_finding(finding) for finding in diagnosis.findings],
        restarts=trace.attempt,
        _trace=trace,
        _cause=next(iter(diagnosis.findings), None),
        **other_fields,
    )


def trace_of(result: Result) -> Trace:
    return result._trace


def traces_of(result: Result) -> list[Trace]:
    return [attempt._trace for attempt in result.attempts]


def result_file(result: Result) -> ResultFile:
    """Builds the model from which the JSON, the page and the Perfetto trace are written."""
    from dryrank.report import trace_export
    from dryrank.report.schema import AttemptRecord, ResultFile

    # A large world's ranks would double the file if its only attempt repeated them.
    is_large = len(result.ranks) > trace_export.MAX_RANKS
    attempts = [
        AttemptRecord(
            outcome=attempt.outcome,
            culprits=attempt.culprits,
            started=to_seconds(attempt._trace.start),
            virtual_seconds=attempt.virtual_seconds,
            findings=attempt.findings,
            ranks=None if attempt is result and is_large else attempt.ranks,
            trace=None
            if attempt._trace is result._trace
            else trace_export.export_trace(attempt._trace, attempt._cause),
        )
        for attempt in result.attempts
    ]
    return ResultFile(
        **{shared.name: result[shared.name] for shared in fields(RunRecord)},
        passed=result.passed,
        text=str(result),
        summary=result._summary(),
        remarks=list(filter(None, result._remarks())),
        trace=trace_export.export_trace(result._trace, result._cause),
        attempts=attempts,
    )


def _save(path: str | os.PathLike[str], content: Content, suffixes: tuple[str, ...]) -> None:
    check_outputs([OutputFile("saving", path, suffixes=suffixes)])
    write_output(os.fspath(path), content)


def _select_totals(
    traces: list[Trace], kind: str, rank: int | None, group: GroupSelector, mark: str | None
) -> list[tuple[int, Total]]:
    """Returns the matching totals, each with the number of ranks that it counts for."""
    if rank is not None and rank not in range(world := max(trace.world for trace in traces)):
        raise InputError(f"there is no rank {rank!r} among {world}")
    events = (timed.event for trace in traces for timed in trace.events)
    names = (event.name for event in events if isinstance(event, MarkOpened))
    if mark is not None and mark not in names:
        raise InputError(f"the run had no mark {mark!r}")
    name = group if group is None or isinstance(group, str) else set(group)
    groups = {each for trace in traces for each in trace.groups if each.is_selected_by(name)}
    if group is not None and not groups:
        raise InputError(f"the run had no group {group!r}")
    kinds = kinds_named(kind)
    return [
        (len(total.ranks) if rank is None else rank in total.ranks, total)
        for trace in traces
        for total in trace.totals()
        if total.kind in kinds and total.group in groups and (mark is None or mark in total.marks)
    ]

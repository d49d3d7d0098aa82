"""The runs and attempts in a result file, whichever kind of file it is and however old."""

from __future__ import annotations

import functools
import re
from collections import defaultdict
from typing import NamedTuple

from dryrank.report import folding, sentences
from dryrank.report.layout import join_paragraphs
from dryrank.report.records import FaultResult, Firing, to_spans
from dryrank.report.schema import (
    AnyFile,
    CallRecord,
    ComparisonFile,
    ComputeRecord,
    DivergenceRecord,
    FoldRecord,
    ResultFile,
    SuiteEntry,
    SuiteFile,
    TraceRecord,
)
from emulator.diagnosis import wording
from emulator.model.units import from_seconds

# Dumps do not say how a rank ended.
_IMPORTED_STATUSES = {"finished": "dump ends", "killed": "no dump"}
_EMPTY_TRACE = TraceRecord(groups=[], sites=[], calls=[], calls_left_out=0)


class FiredFault(NamedTuple):
    fault: FaultResult
    firing: Firing


class SavedAttempt:
    """One attempt, with all that a timeline needs."""

    def __init__(self, run: ResultFile, number: int) -> None:
        record = run.attempts[number] if run.attempts else run
        self.outcome, self.culprits = record.outcome, record.culprits
        self.started = 0 if isinstance(record, ResultFile) else record.started
        self.ended = record.virtual_seconds
        # A file keeps the last attempt's ranks and trace only once, as the run's.
        with_details = record if number < len(run.attempts) - 1 else run
        self.ranks, self.trace = with_details.ranks or [], with_details.trace or _EMPTY_TRACE
        self.wait_nodes = self.trace.waits.nodes if self.trace.waits else []
        fired = (FiredFault(fault, firing) for fault in run.faults for firing in fault.fired)
        self.fired_faults = [entry for entry in fired if entry.firing.attempt == number]
        self._is_imported = run.mode == "imported"

    def status_of(self, rank: int) -> str:
        status = self.ranks[rank].status
        return _IMPORTED_STATUSES.get(status, status) if self._is_imported else status

    def end_of(self, rank: int) -> float | None:
        return None if self.trace.ends is None else self.trace.ends[rank]

    @property
    def is_divergence_a_guess(self) -> bool:
        """Files that are too old to have the ranks' ends have no point of divergence either."""
        return self.trace.ends is None and self.outcome != "ok"

    @property
    def divergence(self) -> DivergenceRecord | None:
        if not self.is_divergence_a_guess:
            return self.trace.divergence
        failed = (call for call in self.trace.calls if call["ended"] is None or "error" in call)
        if (call := next(failed, None)) is None:
            return None
        if is_message(call):
            return DivergenceRecord(call["posted"], None, None)
        return DivergenceRecord(call["posted"], call["group"], call["seq"])

    @functools.cached_property
    def calls_by_rank(self) -> defaultdict[int, list[CallRecord]]:
        by_rank = defaultdict(list)
        for call in self.trace.calls:
            by_rank[call["rank"]].append(call)
        return by_rank

    @functools.cached_property
    def compute_by_rank(self) -> defaultdict[int, list[ComputeRecord]]:
        by_rank = defaultdict(list)
        for work in self.trace.compute:
            by_rank[work.rank].append(work)
        return by_rank

    def lanes(self, max_unfolded: int) -> list[FoldRecord]:
        """Returns the ranks that get a lane on a timeline, and the others that each stands for."""
        if self.trace.folds:
            folds = [f if f.ranks else _fold_of_one(f.shown, f.same) for f in self.trace.folds]
            return sorted(folds, key=lambda fold: fold.ranks[0])
        if len(self.ranks) <= max_unfolded:
            return [_fold_of_one(rank, "times") for rank in range(len(self.ranks))]
        victims = {rank for _, firing in self.fired_faults for rank in firing.ranks}
        return folding.fold_ranks(
            [rank.status for rank in self.ranks],
            folding.roles(self.culprits, victims, self.wait_nodes),
            lambda rank: map(self._summarize, self.calls_by_rank[rank]),
            [group.ranks for group in self.trace.groups],
        )

    def _summarize(self, call: CallRecord) -> folding.CallSummary:
        arguments = call["kind"], call.get("dtype"), str(call.get("shapes")), call.get("reduce_op")
        group_size = len(self.trace.groups[call["group"]].ranks)
        outcome = call["ended"] is None, "error" in call
        key = call["seq"], arguments, call["bytes"], group_size, call["site"], outcome
        times = call["posted"], start_of(call), call["ended"]
        return folding.CallSummary(key, times, call.get("peer"), call["group"])


def _fold_of_one(rank: int, same: str) -> FoldRecord:
    return FoldRecord(rank, to_spans([rank]), same)


def attempts_of(run: ResultFile) -> list[SavedAttempt]:
    return [SavedAttempt(run, number) for number in range(len(run.attempts) or 1)]


def headline_attempt(run: ResultFile) -> int:
    """Returns the attempt that the first cause names. A summary speaks of the last one."""
    last = max(len(run.attempts) - 1, 0)
    has_cause = run.findings and run.findings[0].kind == run.outcome
    named = re.match(r"in attempt (\d{1,9}), ", run.findings[0].message) if has_cause else None
    return min(int(named[1]), last) if named else last


def is_message(call: CallRecord) -> bool:
    return call["kind"] in ("send", "recv")


def start_of(call: CallRecord) -> float | None:
    """Returns None for a call that never got its turn on a stream."""
    return call.get("started", call["posted"])


def text_of(run: ResultFile) -> str:
    """Returns the diagnosis as the command printed it. The oldest files have only its parts."""
    if run.text is not None:
        return run.text
    injected = "\n".join(_injected(fault) for fault in run.faults if fault.fired)
    parts = [injected, *map(str, run.findings), *(f"note: {notice}" for notice in run.notices)]
    if not any(finding.kind == run.outcome for finding in run.findings):
        took = wording.duration(from_seconds(run.virtual_seconds))
        parts.append(f"{run.outcome}: {wording.count(len(run.ranks), 'rank')} ran for {took}")
    if run.unmet != [sentences.unexpected(run.outcome, "ok")]:
        parts.append("\n".join(f"failed: {text}" for text in run.unmet))
    return join_paragraphs(*parts)


def _injected(fault: FaultResult) -> str:
    firings = [(firing.ranks, firing.occasion) for firing in fault.fired]
    time = from_seconds(fault.fired[0].time)
    return f"injected: {fault.kind}{sentences.describe_firings(firings, time)}"


def agreement_of(comparison: ComparisonFile) -> str:
    return f"The emulated and the hardware run {'agree' if comparison.agree else 'differ'}."


def sections_of(file: AnyFile) -> list[SuiteEntry]:
    """A file that is no suite has one section, without a status."""
    if isinstance(file, SuiteFile):
        return file.scenarios
    name = file.name if isinstance(file, ResultFile) else file.emulated.name
    return [SuiteEntry(file=name, status="", summary="", result=file)]


def render_text(file: AnyFile) -> str:
    """A suite gets a line for each scenario, and the whole diagnosis of those that failed."""
    sections = sections_of(file)
    parts = ["\n".join(f"{s.status:11} {s.file}  ({s.summary})" for s in sections if s.status)]
    for section in sections:
        if section.status not in ("", "failed"):
            continue
        if section.status:
            parts.append(f"failed: {section.file}")
        if section.comparison is None:
            parts += map(text_of, section.runs)
        else:
            parts += [agreement_of(section.comparison), section.comparison.text]
            parts += [f"{run.mode}:\n\n{text_of(run)}" for run in section.runs]
    return join_paragraphs(*parts)

"""The runs and attempts in a result file, whichever kind of file it is and however old."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from dryrank.report import sentences
from dryrank.report.layout import join_paragraphs
from dryrank.report.records import FaultResult, Firing, RankResult
from dryrank.report.schema import (
    AnyFile,
    AttemptRecord,
    CallRecord,
    ComparisonFile,
    DivergenceRecord,
    ResultFile,
    SuiteFile,
    TraceRecord,
    WaitNode,
)
from emulator.diagnosis import wording
from emulator.model.units import from_seconds

# Dumps do not say how a rank ended.
_IMPORTED_STATUSES = {"finished": "dump ends", "killed": "no dump"}
_EMPTY_TRACE = TraceRecord(groups=[], sites=[], calls=[], calls_left_out=0)


class FiredFault(NamedTuple):
    fault: FaultResult
    firing: Firing


@dataclass(frozen=True)
class SavedAttempt:
    """One attempt, with all that a timeline needs."""

    outcome: str
    culprits: list[int]
    started: float
    ended: float
    ranks: list[RankResult]
    trace: TraceRecord
    fired_faults: list[FiredFault]
    is_imported: bool

    def status_of(self, rank: int) -> str:
        status = self.ranks[rank].status
        return _IMPORTED_STATUSES.get(status, status) if self.is_imported else status

    def end_of(self, rank: int) -> float | None:
        return None if self.trace.ends is None else self.trace.ends[rank]

    @property
    def wait_nodes(self) -> list[WaitNode]:
        return self.trace.waits.nodes if self.trace.waits else []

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


def attempts_of(run: ResultFile) -> list[SavedAttempt]:
    """A file keeps the last attempt's ranks and trace only once, as the run's."""
    records: list[AttemptRecord | ResultFile] = [*run.attempts] or [run]
    fired = [FiredFault(fault, firing) for fault in run.faults for firing in fault.fired]
    attempts = []
    for number, record in enumerate(records):
        with_details = run if number == len(records) - 1 else record
        attempts.append(
            SavedAttempt(
                record.outcome,
                record.culprits,
                0 if isinstance(record, ResultFile) else record.started,
                record.virtual_seconds,
                with_details.ranks or [],
                with_details.trace or _EMPTY_TRACE,
                [entry for entry in fired if entry.firing.attempt == number],
                is_imported=run.mode == "imported",
            )
        )
    return attempts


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


@dataclass(frozen=True)
class Section:
    """A scenario of a suite, or all that another kind of file holds."""

    title: str
    content: ResultFile | ComparisonFile | None
    status: str = ""
    summary: str = ""

    @property
    def comparison(self) -> ComparisonFile | None:
        return self.content if isinstance(self.content, ComparisonFile) else None

    @property
    def runs(self) -> list[ResultFile]:
        if isinstance(self.content, ComparisonFile):
            return [self.content.emulated, self.content.hardware]
        return [self.content] if self.content else []


def agreement_of(comparison: ComparisonFile) -> str:
    return f"The emulated and the hardware run {'agree' if comparison.agree else 'differ'}."


def sections_of(file: AnyFile) -> list[Section]:
    if isinstance(file, SuiteFile):
        return [Section(s.file, s.result, s.status, s.summary) for s in file.scenarios]
    return [Section(file.name if isinstance(file, ResultFile) else file.emulated.name, file)]


def render_text(file: AnyFile) -> str:
    """A suite gets a line for each scenario, and the whole diagnosis of those that failed."""
    sections = sections_of(file)
    parts = ["\n".join(f"{s.status:11} {s.title}  ({s.summary})" for s in sections if s.status)]
    for section in sections:
        if section.status not in ("", "failed"):
            continue
        if section.status:
            parts.append(f"failed: {section.title}")
        if section.comparison is None:
            parts += map(text_of, section.runs)
        else:
            parts += [agreement_of(section.comparison), section.comparison.text]
            parts += [f"{run.mode}:\n\n{text_of(run)}" for run in section.runs]
    return join_paragraphs(*parts)

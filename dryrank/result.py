"""The result of a run, as Python objects and as JSON."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dryrank import report
from dryrank.trace_format import export_trace
from emulator.diagnosis import findings
from emulator.job import Job
from emulator.trace.records import Trace
from emulator.trace.units import to_seconds

if TYPE_CHECKING:
    from emulator.diagnosis.diagnose import Diagnosis
    from emulator.launch import Emulation

FORMAT = 1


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


@dataclass(frozen=True, repr=False)
class Result(_Record):
    outcome: str  # "ok", "hang", "mismatch", "timeout", "crash" or "race"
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

    @property
    def trace(self) -> dict[str, Any]:
        return export_trace(self._trace)

    def __repr__(self) -> str:
        first = f", {self.findings[0].message!r}" if self.findings else ""
        return f"<Result {self.outcome}, culprits={self.culprits}{first}>"

    def __str__(self) -> str:
        """The diagnosis, as the command line prints it."""
        parts = [*map(str, self.findings), *(f"note: {notice}" for notice in self.notices)]
        if self.outcome == "ok" or not any(f.kind == self.outcome for f in self.findings):
            parts.append(report.render_summary(self.outcome, len(self.ranks), self._trace.duration))
        return "\n\n".join(parts)

    def to_dict(self) -> dict[str, Any]:
        return {
            "format": self.format,
            "outcome": self.outcome,
            "culprits": self.culprits,
            "seed": self.seed,
            "virtual_seconds": self.virtual_seconds,
            "digest": self.digest,
            "deterministic": self.deterministic,
            "notices": self.notices,
            "findings": [dataclasses.asdict(finding) for finding in self.findings],
            "ranks": [dataclasses.asdict(rank) for rank in self.ranks],
            "trace": self.trace,
        }

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the JSON. A reader sees the old file or the new one, never a part."""
        text = json.dumps(self.to_dict()) + "\n"
        target = Path(path)
        if target.exists() and not target.is_file():
            target.write_text(text)  # /dev/stdout, or a pipe
            return
        target = target.resolve()
        draft = target.with_name(f".{target.name[:40]}.{os.getpid()}.tmp")
        try:
            draft.write_text(text)
            draft.replace(target)
        finally:
            with contextlib.suppress(OSError):
                draft.unlink()


def build_result(job: Job, emulation: Emulation, diagnosis: Diagnosis) -> Result:
    trace = emulation.trace
    ranks = []
    for rank, output in enumerate(emulation.outputs):
        status, _, error, _ = trace.ends[rank]
        raised = RankError(error.type, error.message, error.traceback) if error else None
        stdout, stderr = output.text("stdout"), output.text("stderr")
        ranks.append(RankResult(rank, status.value, raised, stdout, stderr))
    return Result(
        outcome=diagnosis.outcome,
        culprits=list(diagnosis.culprits),
        seed=int(job.seed),
        virtual_seconds=to_seconds(trace.duration),
        digest=trace.digest,
        deterministic=trace.deterministic,
        notices=trace.notices,
        findings=[_publish(finding) for finding in diagnosis.findings],
        ranks=ranks,
        values=emulation.values,
        _trace=trace,
    )


def _publish(finding: findings.Finding) -> Finding:
    # The culprits' lines first, and each rank's own line before those that called it.
    places = [
        (
            depth,
            rank not in finding.culprits,
            Location(rank, report.shorten(frame.file), frame.line),
        )
        for row in finding.rows
        for depth, frame in enumerate(row.site.frames[: report.FRAMES_SHOWN])
        for rank in row.ranks
    ]
    places.sort(key=lambda place: place[:2])
    return Finding(
        finding.verdict.value,
        finding.code,
        report.headline(finding),
        list(finding.culprits),
        list(dict.fromkeys(location for _, _, location in places)),
        report.render_finding(finding),
    )

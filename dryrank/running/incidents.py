"""Building a `Result` from what a real job has left: its logs, its dumps, or both."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import xxhash

from dryrank.files.kinds import YAML_SUFFIXES, is_a_report_or_replay, with_checksum
from dryrank.files.writing import write_output
from dryrank.report.records import RankResult
from dryrank.report.sentences import unmet_unless_ok
from dryrank.result import Result, diagnosed_result
from dryrank.running.dump_import import DiagnosedDumps, diagnose_dumps
from emulator.diagnosis.diagnose import Diagnosis
from emulator.diagnosis.findings import Verdict
from emulator.errors import InputError
from emulator.incidents import fields
from emulator.incidents.confidence import HIGH, Confidence
from emulator.incidents.files import DumpSet, describe, files_in, is_text, load_dumps
from emulator.incidents.logs import rows
from emulator.incidents.logs import scenario as of_logs
from emulator.incidents.logs.attempts import of_last_attempts
from emulator.incidents.logs.blame import LogCause
from emulator.incidents.logs.causes import find_cause
from emulator.incidents.logs.ranks import JobLog, job_of
from emulator.incidents.logs.reading import LAST_ATTEMPT, read_log
from emulator.incidents.logs.records import Evidence
from emulator.incidents.plain_data import OF_ANOTHER_FORMAT
from emulator.model.trace.trace import Trace
from emulator.model.trace.waits import RankEnd, Status

ShowProgress = Callable[[int, int], object]  # takes the bytes of logs read, and their total


class Incident(NamedTuple):
    result: Result
    files: list[Path]  # that were read, and that no output may replace
    scenario: Callable[[], str] | None  # None if there is no cause to repeat

    def save_scenario(self, file: str) -> None:
        if self.scenario is not None:
            write_output(file, with_checksum(self.scenario()))


@contextlib.contextmanager
def _gc_disabled() -> Iterator[None]:
    """Otherwise the collector takes most of the time, walking each dump's entries over and over."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_gc_disabled()
def diagnose_incident(
    paths: Sequence[str], silenced: Collection[str], show_progress: ShowProgress | None = None
) -> Incident:
    files = of_last_attempts(given := files_in(paths))
    texts = list(filter(_may_be_a_log, files))
    evidence = _read_logs(texts, show_progress)
    if len(files) < len(given):
        evidence.notes[LAST_ATTEMPT] = None
    quoted = {record.quotation.file for record in evidence.records.values()}
    logs = [path for path in texts if fields.text(str(path)) in quoted]
    dump_set = load_dumps(path for path in files if fields.text(str(path)) not in quoted)
    _explain_idle_logs(dump_set, texts)
    if not (dump_set.dumps or texts):
        reasons = "".join(f"\n  {line}" for line in describe(dump_set.skipped))
        raise InputError(f"found no Flight Recorder dump and no log{reasons}")
    name = fields.text(paths[0]) + (" and others" if len(paths) > 1 else "")
    dumps = diagnose_dumps(dump_set, silenced) if dump_set.dumps else None
    if dumps is not None and not logs:
        return _of_dumps(name, dumps, dump_set.files)
    empty = [path for path in files if path.is_file() and not path.stat().st_size]
    names = [fields.text(str(path)) for path in (*texts, *empty)]
    job = job_of(evidence, names, dumps.imported.job.world if dumps else 0)
    cause, read = find_cause(job), [*dump_set.files, *(logs if dumps else texts)]
    if dumps is not None and _dumps_decide(dumps, job, cause):
        dumps.imported.trace.notices += _notices_of_logs(job, cause)
        return _of_dumps(name, dumps, read)
    return _of_logs(name, job, cause, dumps, silenced, _notes(evidence, dump_set, texts), read)


def _may_be_a_log(path: Path) -> bool:
    """A job's folder also holds its code, and earlier reports that quote its log."""
    is_code = path.suffix in (".py", *YAML_SUFFIXES)
    return not is_code and is_text(path) and not is_a_report_or_replay(path)


def _explain_idle_logs(dump_set: DumpSet, texts: Collection[Path]) -> None:
    logs, why = set(map(str, texts)), "it is no dump, and as a log it shows no failure"
    dump_set.skipped = [
        it._replace(why=why) if it.file in logs and it.why == OF_ANOTHER_FORMAT else it
        for it in dump_set.skipped
    ]


def _dumps_decide(dumps: DiagnosedDumps, job: JobLog, cause: LogCause) -> bool:
    """They tell more of a hang or a mismatch, but nothing of a rank's own failure before it."""
    if dumps.cause is None:
        return not (job.shows_a_failure or cause.finding.culprits)
    agree = not set(cause.finding.culprits).isdisjoint(dumps.cause.culprits)
    return cause.finding.verdict is not Verdict.CRASH or not (agree or cause.confidence is HIGH)


def _read_logs(files: Sequence[Path], show_progress: ShowProgress | None) -> Evidence:
    evidence, done, total = Evidence(), 0, sum(path.stat().st_size for path in files)

    def note_progress(count: int) -> None:
        nonlocal done
        done += count
        if show_progress is not None:
            show_progress(done, total)

    for path in files:
        read_log(path, evidence, note_progress)
    return evidence


def _notes(evidence: Evidence, dump_set: DumpSet, texts: Collection[Path]) -> list[str]:
    logs = set(map(str, texts))
    skipped = describe([it for it in dump_set.skipped if it.file not in logs])
    return [*evidence.notes, *skipped]


def _result(name: str, trace: Trace, diagnosis: Diagnosis, confidence: Confidence) -> Result:
    return diagnosed_result(
        trace,
        diagnosis,
        seed=0,
        ranks=[
            RankResult(rank, end.status.value, None, "", "") for rank, end in trace.ends.items()
        ],
        values=[None] * trace.world,
        name=name,
        mode="imported",
        unmet=unmet_unless_ok(diagnosis.outcome),
        confidence=confidence.name.lower(),
    )


def _of_dumps(name: str, dumps: DiagnosedDumps, files: list[Path]) -> Incident:
    def scenario() -> str:
        from emulator.incidents.scenarios.writing import write_scenario  # late, for pydantic

        return write_scenario(dumps.imported, dumps.cause)

    return Incident(
        _result(name, dumps.imported.trace, dumps.diagnosis, dumps.confidence), files, scenario
    )


def _notices_of_logs(job: JobLog, cause: LogCause) -> list[str]:
    blames = bool(cause.finding.culprits)
    notice = f"by the logs alone, {cause.finding.message}" if blames else "the logs name no culprit"
    return [notice, *rows.notes_of(job)]


def _of_logs(
    name: str,
    job: JobLog,
    cause: LogCause,
    dumps: DiagnosedDumps | None,
    silenced: Collection[str],
    notes: list[str],
    files: list[Path],
) -> Incident:
    finding = cause.finding
    if dumps is None:
        digest = xxhash.xxh3_128_hexdigest(ascii(finding).encode())
        trace = Trace(job.world, is_real=True, is_imported=True, deterministic=False, digest=digest)
        trace.ends = {rank: RankEnd(_status(job, rank), 0) for rank in range(job.world)}
    else:
        trace = dumps.imported.trace
        trace.world = max(trace.world, job.world)
        trace.ends |= {rank: RankEnd(Status.STUCK, 0) for rank in range(len(trace.ends), job.world)}
    sure = cause.confidence.notice(cause.why)
    trace.notices = [sure] * bool(finding.culprits) + [*rows.notes_of(job), *notes]
    found = [finding, *(dumps.diagnosis.findings if dumps else ())]
    shown = [it for it in found if it.code not in silenced]
    diagnosis = Diagnosis(finding.verdict.value, finding.culprits, shown, [])
    scenario = (lambda: of_logs.write_scenario(job, finding)) if finding.culprits else None
    return Incident(_result(name, trace, diagnosis, cause.confidence), files, scenario)


def _status(job: JobLog, rank: int) -> Status:
    log = job.ranks.get(rank)
    if log is not None and (log.errors or log.timeout or (log.exit and log.exit.code > 0)):
        return Status.FAILED
    return Status.KILLED if log is not None and log.exit else Status.STUCK

"""Building a run's one `Result` from what its attempts, or its sets of spawned ranks, did."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from dryrank.inputs.trials import Trial
from dryrank.report.findings import public_finding
from dryrank.report.profile import profile_of
from dryrank.report.records import FaultResult, Firing, Location, RankError, RankResult
from dryrank.report.sentences import unmet_unless_ok
from dryrank.report.text import relative_path
from dryrank.result import Result, diagnosed_result
from dryrank.running.commands import result_of_jobs
from emulator.diagnosis.combining import diagnose_attempts, diagnose_generations
from emulator.diagnosis.diagnose import Diagnosis, diagnose
from emulator.launch.restarts import Execution
from emulator.model.trace.digest import Digest
from emulator.model.trace.injections import Injection
from emulator.model.trace.waits import PARENT, RankEnd
from emulator.model.units import to_seconds
from emulator.runtime.output import Output

_MAX_FIRINGS = 1000  # kept for each fault
_NO_CLUSTER = (
    "Communication is timed on nominal links. `--cluster dgx-h100` or the like times a real one."
)


def result_of(trial: Trial, execution: Execution) -> Result:
    if trial.loaded is not None:
        for each in (*execution.earlier, execution):
            trial.loaded.scope.mesh.label(each.trace)
    if trial.job.spawning:
        return result_of_generations(trial, execution)
    if trial.job.is_command:
        return _result_of_command(trial, execution)
    return _result_of_job(trial, execution)


def _result_of_job(trial: Trial, execution: Execution) -> Result:
    if execution.earlier:
        return _result_of_attempts(trial, [*execution.earlier, execution])
    return _result(trial, execution, diagnose(execution.trace, trial.silenced))


def _result_of_attempts(trial: Trial, executions: Sequence[Execution]) -> Result:
    diagnoses = [diagnose(execution.trace, trial.silenced) for execution in executions]
    overall = diagnose_attempts([execution.trace for execution in executions], diagnoses)
    attempts = [_attempt(trial, *pair) for pair in zip(executions, diagnoses, strict=True)]
    digest = Digest()
    digest.event(*(attempt.digest for attempt in attempts))
    return dataclasses.replace(
        attempts[-1],
        outcome=overall.outcome,
        culprits=list(overall.culprits),
        digest=digest.hex(),
        deterministic=all(attempt.deterministic for attempt in attempts),
        notices=list(dict.fromkeys(text for attempt in attempts for text in attempt.notices)),
        findings=[public_finding(finding) for finding in overall.findings],
        ranks=[_with_all_output(rank, attempts) for rank in attempts[-1].ranks],
        faults=_with_all_firings(attempts, overall),
        unmet=[],
        _attempts=tuple(attempts),
    )


def _attempt(trial: Trial, execution: Execution, diagnosis: Diagnosis) -> Result:
    """Leaves out expectations and unfired faults, which are judged over the whole run."""
    result = _result(trial, execution, diagnosis.without_unfired_faults())
    return dataclasses.replace(result, unmet=unmet_unless_ok(result.outcome))


def _result_of_command(trial: Trial, execution: Execution) -> Result:
    """Each set of ranks is the first attempt of a job, or a restart of the one before."""
    jobs: list[list[Execution]] = []
    for each in (*execution.earlier, execution):
        jobs += [] if each.trace.attempt else [[]]
        jobs[-1].append(each)
    results = [_result_of_job(trial, job[-1]._replace(earlier=tuple(job[:-1]))) for job in jobs]
    result, end = result_of_jobs(results), execution.trace.parent
    return dataclasses.replace(
        result,
        ranks=[_with_all_output(rank, results) for rank in result.ranks],
        parent=end and _rank(PARENT, end, Output(None)),
    )


def result_of_generations(trial: Trial, execution: Execution) -> Result:
    """A script may spawn several sets of ranks. The result has the failed set, or else the last."""
    executions = [*execution.earlier, execution]
    reported, diagnosis = diagnose_generations([each.trace for each in executions], trial.silenced)
    results = [_result(trial, each, diagnosis) for each in executions]
    end, output = execution.trace.parent, execution.parents_output
    return dataclasses.replace(
        results[reported],
        virtual_seconds=results[-1].virtual_seconds,
        digest=results[-1].digest,
        deterministic=results[-1].deterministic,
        ranks=[_with_all_output(rank, results) for rank in results[reported].ranks],
        faults=_with_all_firings(results, diagnosis),
        parent=_rank(PARENT, end, output) if end and output else None,
    )


def _with_all_output(rank: RankResult, results: Sequence[Result]) -> RankResult:
    same_rank = [result.ranks[rank.rank] for result in results if rank.rank < len(result.ranks)]
    peaks = (each.peak_gpu_bytes for each in same_rank if each.peak_gpu_bytes is not None)
    return dataclasses.replace(
        rank,
        peak_gpu_bytes=max(peaks, default=None),
        stdout="".join(each.stdout for each in same_rank),
        stderr="".join(each.stderr for each in same_rank),
    )


def _with_all_firings(results: Sequence[Result], diagnosis: Diagnosis) -> list[FaultResult]:
    return [
        dataclasses.replace(
            results[0].faults[index],
            fired=[firing for result in results for firing in result.faults[index].fired],
            why_not=why_not,
        )
        for index, why_not in enumerate(diagnosis.unfired)
    ]


def _result(trial: Trial, execution: Execution, diagnosis: Diagnosis) -> Result:
    trace, faults = execution.trace, []
    for fault, why_not in zip(trace.faults, diagnosis.unfired, strict=True):
        fired = [_firing(each, trace.attempt) for each in trace.firings(fault)[:_MAX_FIRINGS]]
        faults.append(FaultResult(fault.kind.value, fault.text, fired, why_not))
    shows_profile = trial.job.skips_large_tensors or trial.job.max_steps is not None
    if (
        shows_profile
        and trace.step_ends
        and trace.world > 1
        and not (trace.cluster or trace.is_real)
    ):
        trace.notices += [] if _NO_CLUSTER in trace.notices else [_NO_CLUSTER]
    peaks = None if trace.is_real or trace.is_without_data else trace.gpu_peaks()
    return diagnosed_result(
        trace,
        diagnosis,
        seed=int(trial.job.seed),
        ranks=[
            _rank(rank, trace.ends[rank], output, None if peaks is None else peaks[rank])
            for rank, output in enumerate(execution.outputs)
        ],
        values=execution.values,
        name=trial.name,
        mode="hardware" if trace.is_real else "emulated",
        faults=faults,
        profile=profile_of(trace) if trace.step_ends or trace.gpu_memory else None,
        _shows_profile=shows_profile,
    )


def _rank(rank: int, end: RankEnd, output: Output, peak: int | None = None) -> RankResult:
    error = None
    if end.error is not None:
        traceback = end.error.traceback.text if end.error.traceback else ""
        error = RankError(end.error.type, end.error.message, traceback)
    status = end.shown_status.value
    return RankResult(rank, status, error, output.text("stdout"), output.text("stderr"), peak)


def _firing(injection: Injection, attempt: int) -> Firing:
    location = None
    if injection.rank is not None and (frames := injection.site.frames):
        location = Location(injection.rank, relative_path(frames[0].file), frames[0].line)
    time, ranks = to_seconds(injection.time), list(injection.victims)
    return Firing(time, ranks, injection.trigger_text, location, attempt)

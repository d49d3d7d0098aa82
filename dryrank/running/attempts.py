"""From what a run's attempts did to its one result."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from dryrank.inputs.trials import Trial
from dryrank.report.text import unexpected
from dryrank.result import FaultResult, RankResult, Result, build_result, publish
from dryrank.running.generations import result_of_generations
from emulator.diagnosis.attempts import diagnose_attempts
from emulator.diagnosis.diagnose import Diagnosis, diagnose
from emulator.launch.restarts import Execution
from emulator.model.trace.digest import Digest


def result_of(trial: Trial, execution: Execution) -> Result:
    if trial.loaded is not None:
        for each in (*execution.earlier, execution):
            trial.loaded.scope.mesh.label(each.trace)
    if trial.job.spawning:
        return result_of_generations(trial, execution)
    if not execution.earlier:
        return build_result(trial, execution, diagnose(execution.trace, trial.silenced))
    executions = [*execution.earlier, execution]
    diagnoses = [diagnose(each.trace, trial.silenced) for each in executions]
    whole = diagnose_attempts([each.trace for each in executions], diagnoses)
    attempts = [_attempt(trial, *each) for each in zip(executions, diagnoses, strict=True)]
    digest = Digest()
    digest.event(*(each.digest for each in attempts))
    return dataclasses.replace(
        attempts[-1],
        outcome=whole.outcome,
        culprits=list(whole.culprits),
        digest=digest.hex(),
        deterministic=all(each.deterministic for each in attempts),
        notices=list(dict.fromkeys(text for each in attempts for text in each.notices)),
        findings=[publish(finding) for finding in whole.findings],
        ranks=[_rank(lives) for lives in zip(*(each.ranks for each in attempts), strict=True)],
        faults=[
            _fault([each.faults[index] for each in attempts], why_not)
            for index, why_not in enumerate(whole.unfired)
        ],
        unmet=[],
        _attempts=tuple(attempts),
    )


def _attempt(trial: Trial, execution: Execution, diagnosis: Diagnosis) -> Result:
    """Expectations, and whether a fault ever fired, are matters of the whole run."""
    result = build_result(trial, execution, diagnosis.without_the_unfired())
    unmet = [unexpected(result.outcome, "ok")] * (result.outcome != "ok")
    return dataclasses.replace(result, unmet=unmet)


def _rank(lives: Sequence[RankResult]) -> RankResult:
    return dataclasses.replace(
        lives[-1],
        stdout="".join(life.stdout for life in lives),
        stderr="".join(life.stderr for life in lives),
    )


def _fault(each: Sequence[FaultResult], why_not: str | None) -> FaultResult:
    fired = [firing for fault in each for firing in fault.fired]
    return dataclasses.replace(each[0], fired=fired, why_not=why_not)

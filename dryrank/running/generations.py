"""The result of a program that starts its own ranks."""

from __future__ import annotations

import dataclasses

from dryrank.inputs.trials import Trial
from dryrank.result import RankResult, Result, build_result, rank_result
from emulator.diagnosis.generations import diagnose_generations
from emulator.launch.restarts import Execution
from emulator.model.trace.records import PARENT


def result_of_generations(trial: Trial, execution: Execution) -> Result:
    """Its ranks are those of the set that failed, or else of the last, with all sets' output."""
    executions = [*execution.earlier, execution]
    telling, diagnosis = diagnose_generations([it.trace for it in executions], trial.silenced)
    each = [build_result(trial, it, diagnosis) for it in executions]
    end, output = execution.trace.parent, execution.parents_output
    return dataclasses.replace(
        each[telling],
        virtual_seconds=each[-1].virtual_seconds,
        digest=each[-1].digest,
        deterministic=each[-1].deterministic,
        ranks=[_with_all_output(rank, each) for rank in each[telling].ranks],
        faults=[
            dataclasses.replace(alike[0], fired=[it for fault in alike for it in fault.fired])
            for alike in zip(*(it.faults for it in each), strict=True)
        ],
        parent=rank_result(PARENT, end, output) if end and output else None,
    )


def _with_all_output(rank: RankResult, results: list[Result]) -> RankResult:
    lives = [it.ranks[rank.rank] for it in results if rank.rank < len(it.ranks)]
    stdout, stderr = ("".join(life[name] for life in lives) for name in ("stdout", "stderr"))
    return dataclasses.replace(rank, stdout=stdout, stderr=stderr)

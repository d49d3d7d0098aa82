"""The start of a search: running the plain schedule, and checking that it repeats."""

from __future__ import annotations

from dataclasses import dataclass
from time import monotonic

from dryrank.exploration.runs import schedule_diff
from dryrank.exploration.runs.failing_run import FailingRun
from dryrank.exploration.runs.races import RaceDetector
from dryrank.exploration.runs.run import ExploredRun, run_with
from dryrank.exploration.schedules.dpor import BacktrackSet, DporScheduler
from dryrank.exploration.schedules.shrinking import Case
from dryrank.exploration.search import side_effects
from dryrank.exploration.search.state import SearchState
from dryrank.report.text import relative_path
from dryrank.result import trace_of
from emulator.model.job import Instrumentation

ONE_AT_A_TIME = "so the runs were made one at a time"


@dataclass
class Baseline:
    """A run of the plain schedule."""

    run: ExploredRun
    seconds: float  # of real time that it took
    backtracks: BacktrackSet
    changed_path: str | None = None  # a file or folder that the program changes as it runs


def run_baseline(state: SearchState) -> Baseline | None:
    """Returns None, and sets `state.found`, if the plain schedule fails."""
    job = state.harness.trial.job
    before = side_effects.list_files(job) if state.config.checks_determinism else None
    baseline = _run_plain(state)
    state.plain = first = baseline.run
    if before is not None and not _has_failed(state, first):
        between, baseline = side_effects.list_files(job), _run_plain(state)
        after = side_effects.list_files(job)
        baseline.changed_path = side_effects.changed_path(before, between, after)
        _check_second_run(state, baseline.run, baseline.changed_path)
    latest = baseline.run
    if _has_failed(state, latest):
        state.found = FailingRun(latest, latest.result, number=1, repeats=latest is first)
        return None
    state.detector = RaceDetector(state.harness, latest)
    state.detector.learn_noise(first, latest)
    return baseline


def _run_plain(state: SearchState) -> Baseline:
    scheduler, began = DporScheduler(state.harness.lag, ()), monotonic()
    run = run_with(state.harness, scheduler, Case(), Instrumentation(), logs_events=True)
    return Baseline(run, monotonic() - began, scheduler.backtrack_set(trace_of(run.result)))


def _check_second_run(state: SearchState, second: ExploredRun, changed_path: str | None) -> None:
    if changed_path:
        check_still_passes(state, second, changed_path)
        state.is_serial = True
        state.notices.append(
            f"{relative_path(changed_path)} changed while the program ran, {ONE_AT_A_TIME}, "
            f"and each saw what the last had left. {side_effects.ADVICE}"
        )
    if difference := schedule_diff.describe_nondeterminism(state.plain, second):
        has_resumed = not (second.failure or side_effects.make_same_calls(state.plain, second))
        if has_resumed and (changed_path or state.config.templates):
            raise side_effects.leaked_state_error(changed_path, difference)
        state.is_deterministic = False
        state.notices.append(f"The program is not deterministic: {difference}")


def check_still_passes(state: SearchState, plain: ExploredRun, changed_path: str | None) -> None:
    """If the plain schedule passed and fails later, earlier runs have left state behind."""
    if _has_failed(state, plain):
        symptom = f"the plain schedule passed at first, and now fails:\n\n{plain.result}"
        raise side_effects.leaked_state_error(changed_path, symptom)


def _has_failed(state: SearchState, plain: ExploredRun) -> bool:
    """Where faults are drawn, the user's expectation may hold only after one has fired."""
    return bool(plain.failure) and not (state.config.templates and plain.result.outcome == "ok")

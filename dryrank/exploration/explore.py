"""The entry point of an exploration, for both `dryrank explore` and `dryrank.explore`."""

from __future__ import annotations

import dataclasses

from dryrank.exploration.result import Exploration
from dryrank.exploration.runs import schedule_diff
from dryrank.exploration.runs.harness import Harness
from dryrank.exploration.schedules.fault_points import check_templates
from dryrank.exploration.search.config import Progress, SearchConfig
from dryrank.exploration.search.driver import search
from dryrank.exploration.search.state import SweepOutcome
from dryrank.exploration.workers.on_ray import import_ray
from dryrank.report.records import Location, SweepPoint
from dryrank.report.text import relative_path
from emulator.scenario.base import Scope


def run_exploration(
    harness: Harness, config: SearchConfig, progress: Progress | None = None
) -> tuple[Exploration, bool]:
    """Returns the exploration, and whether Ctrl-C cut it short."""
    job = harness.trial.job
    check_templates(config.templates, Scope(job.world, job.nodes, job.cluster))
    if config.ray is not None:
        import_ray()  # fails before any run if Ray is missing
    state = search(harness, config, progress)
    found, plain = state.found, state.plain.result
    no_fault_fired = bool(state.swept) and not any(outcome.fired for outcome in state.swept)
    exploration = Exploration(
        passed=found is None and not no_fault_fired,
        result=found.result if found else dataclasses.replace(plain, unmet=[]),
        plain=plain,
        runs=state.runs,
        complete=state.is_complete,
        faults=list(found.run.case.faults) if found else [],
        departures=schedule_diff.departure_sentences(found.run) if found else [],
        points=[_sweep_point(outcome) for outcome in state.swept],
        notices=state.notices,
        _state=state,
    )
    return exploration, state.was_interrupted


def _sweep_point(outcome: SweepOutcome) -> SweepPoint:
    point = outcome.point
    lines = (
        Location(point.rank, relative_path(frame.file), frame.line) for frame in point.site.frames
    )
    survived = outcome.fired and outcome.failure is None
    return SweepPoint(point.fault, next(lines, None), outcome.fired, survived, outcome.failure)

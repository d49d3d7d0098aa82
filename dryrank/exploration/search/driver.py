"""The order of a search: the plain schedule, then faults or other schedules, then shrinking."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from time import monotonic

from dryrank.exploration.runs.failing_run import shrink_steps
from dryrank.exploration.runs.harness import Case, Harness
from dryrank.exploration.schedules.fault_points import check_templates, find_points
from dryrank.exploration.search import stages
from dryrank.exploration.search.baseline import ONE_AT_A_TIME, run_baseline
from dryrank.exploration.search.config import Progress, SearchConfig
from dryrank.exploration.search.dispatch import Dispatcher, RunsInterfere
from dryrank.exploration.search.state import SearchState, StopSearch
from dryrank.exploration.workers.on_ray import import_ray
from dryrank.result import traces_of
from emulator.errors import InputError
from emulator.hosts.process.servers.pool import keep_warm
from emulator.model.job import Instrumentation
from emulator.scenario.base import Scope

Stage = Callable[[SearchState, Dispatcher], None]


def search(harness: Harness, config: SearchConfig, progress: Progress | None = None) -> SearchState:
    """After Ctrl-C it returns what it has, provided that the plain schedule has been run."""
    job = harness.trial.job
    check_templates(config.templates, Scope(job.world, job.nodes, job.cluster))
    if config.ray is not None:
        import_ray()  # fails before any run if Ray is missing
    state = SearchState(harness, config, progress)
    if progress is not None:
        progress(0, config.runs, "starting")
    try:
        with keep_warm():
            run_baseline(state)
            if state.found is None:
                _explore(state)
                _shrink(state)
    except KeyboardInterrupt:
        if not hasattr(state, "plain"):
            raise
        state.was_interrupted = True
    return state


def _explore(state: SearchState) -> None:
    stage = _choose_stage(state)
    try:
        _run_stage(stage, state)
    except RunsInterfere:
        state.forget_worker_runs()
        state.is_serial = True
        state.notices.append(f"A run that failed beside others passed alone, {ONE_AT_A_TIME}.")
        _run_stage(stage, state)
    if state.detector.has_given_up:
        state.notices.append(
            "The comparison does not hold even between two runs of one schedule, so it could "
            "find no race. Have it leave out what changes from run to run."
        )


def _choose_stage(state: SearchState) -> Stage:
    if not (templates := state.config.templates):
        return functools.partial(stages.vary_schedules, stages.hash_seed_cases(state))
    listing = state.harness.run(Case(), Instrumentation(lists_calls=True))
    state.points = find_points(traces_of(listing.result), templates)
    if not state.points:
        kinds = ", ".join(template.kind.value for template in templates)
        raise InputError(f"the program makes no call that {kinds} could hit")
    return stages.sweep_faults if state.config.sweep else stages.draw_faults


def _run_stage(stage: Stage, state: SearchState) -> None:
    dispatcher = Dispatcher(state)
    with contextlib.closing(dispatcher), contextlib.suppress(StopSearch):
        stage(state, dispatcher)


def _shrink(state: SearchState) -> None:
    if (found := state.found) is None or not found.repeats or found.is_plain:
        return
    # Shrinking gets a quarter of the budget even if the search has used it all.
    deadline = max(state.deadline, monotonic() + (state.config.budget or 0) / 4)
    state.show_progress("shrinking")
    for smaller in shrink_steps(found, state.detector, deadline):
        state.found = smaller

"""Exploring a test's schedules, and following the one that a replay file holds."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Callable, Sequence
from pathlib import Path

import pytest
import xxhash

from dryrank.exploration import summary
from dryrank.exploration.replay import Replay, notes_on
from dryrank.exploration.replay_files import recording
from dryrank.exploration.replay_files.schema import SavedProgram
from dryrank.exploration.runs.harness import ExploredRun, Harness
from dryrank.exploration.schedules.departures import DEFAULT_LAG, ReplayScheduler
from dryrank.exploration.search import driver
from dryrank.exploration.search.config import SearchConfig
from dryrank.exploration.search.state import SearchState
from dryrank.inputs import options
from dryrank.inputs.trials import Trial
from dryrank.pytest_plugin.runner import SessionRunner
from dryrank.pytest_plugin.verdicts import PytestVerdict, judge
from dryrank.report import text
from dryrank.result import Result
from emulator.errors import InputError
from emulator.kernel.choices import Choices
from emulator.model.units import from_seconds

RunTest = Callable[[Trial, Choices | None], PytestVerdict]


def _harness(trial: Trial, run_test: RunTest, lag: int = DEFAULT_LAG) -> Harness:
    def execute(trial: Trial, choices: Choices) -> Result:
        """The run passes exactly when the test does."""
        verdict = run_test(trial, choices)
        unmet = [] if verdict.has_passed else verdict.result.unmet or ["the test failed"]
        return dataclasses.replace(verdict.result, unmet=unmet)

    return Harness(trial, lag=lag, execute=execute)


def explore(item: pytest.Item, trial: Trial, runs: int, run_test: RunTest) -> PytestVerdict:
    """Makes all runs from this process, since it holds the test's fixtures."""
    __tracebackhide__ = True
    config = SearchConfig(runs, workers=1, checks_determinism=False)
    with SessionRunner.of(item.config).session_context(is_real=False):
        state = driver.search(_harness(trial, run_test), config)
    notes = _save_to_cache(item, state)
    if state.was_interrupted:
        raise KeyboardInterrupt("\n\n".join(["interrupted", summary.render(state), *notes]))
    if (found := state.found) is None:
        findings = summary.findings_of_all_runs(state)
        return judge(trial, dataclasses.replace(state.plain.result, findings=findings))
    if found.is_plain and trial.job.seed == 0:  # so a test without seeds fails too
        return judge(trial, found.result)
    notes = [*summary.how_it_was_found(state, found), *notes]
    option = f"--dryrank-seeds={runs}"
    return _explained_verdict(found.run, found.result, state.harness.lag, notes, option)


def _save_to_cache(item: pytest.Item, state: SearchState) -> list[str]:
    cache, found = getattr(item.config, "cache", None), state.found
    if cache is None or found is None or found.is_plain:
        return []
    name = re.sub(r"\W+", "_", item.name)[:80].strip("_")
    name += f"_{xxhash.xxh32_hexdigest(item.nodeid.encode())[:4]}.replay.json"
    try:
        file = Path(cache.mkdir("dryrank"), name)
        notes = recording.save(
            file, state.harness, state.runs_to_save(), found.result, SavedProgram(test=item.nodeid)
        )
    except (InputError, OSError) as error:
        return [f"The run could not be saved: {error}"]
    return [
        "To keep it as a regression test, copy this among your tests: "
        f"{text.relative_path(str(file))}",
        *(f"note: {note}" for note in notes),
    ]


def open_replay(config: pytest.Config) -> Replay:
    return Replay(str(config.invocation_params.dir / config.getoption("dryrank_replay")))


def select_replayed_test(config: pytest.Config, items: list[pytest.Item]) -> None:
    try:
        test = (replay := open_replay(config)).content.program.test
    except InputError as error:
        raise pytest.UsageError(text.printable(str(error))) from None
    if config.getoption("dryrank_hardware") is not None:
        raise pytest.UsageError("real ranks cannot follow the schedule of --dryrank-replay")
    if not (chosen := [item for item in items if item.nodeid == test]):
        why = f"its test {test} was not collected" if test else "name it as a test, with no option"
        raise pytest.UsageError(text.printable(f"{text.relative_path(replay.file)}: {why}"))
    config.hook.pytest_deselected(items=[item for item in items if item not in chosen])
    items[:] = chosen


def follow_replay(replay: Replay, trial: Trial, run_test: RunTest) -> PytestVerdict:
    __tracebackhide__ = True
    saved = replay.content.options
    isolation = options.isolation_for(trial.job.program, saved.isolation)
    job = dataclasses.replace(
        trial.job.with_options(start_time=replay.start_time(trial.job.options.start_time)),
        seed=saved.seed or 0,
        gpus=saved.gpus or 0,
        isolation=isolation,
    )
    lag = from_seconds(saved.lag)
    replayed = replay.emulate(_harness(dataclasses.replace(trial, job=job), run_test, lag))
    option = f"--dryrank-replay={text.relative_path(replay.file)}"
    return _explained_verdict(replayed.runs[-1], replayed.result, lag, notes_on(replayed), option)


def _explained_verdict(
    run: ExploredRun, result: Result, lag: int, notes: Sequence[str], option: str
) -> PytestVerdict:
    """Adds the schedule to a failure's diagnosis, and the option that reproduces it."""
    verdict = judge(run.trial, result)
    if not verdict.has_failed:
        return verdict
    return dataclasses.replace(
        verdict,
        diagnosis=text.printable("\n\n".join(filter(None, [verdict.diagnosis, *notes]))),
        reproduce_options=(option,),
        make_scheduler=functools.partial(ReplayScheduler, lag, run.case.schedule),
    )

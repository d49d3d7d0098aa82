"""`dryrank explore`."""

from __future__ import annotations

import argparse
import functools
import shlex
from collections.abc import Callable
from pathlib import Path
from time import monotonic
from typing import Any

from dryrank.cli import outputs, run_options
from dryrank.cli.judgement import Judgement, ScenarioRun, exit_status
from dryrank.cli.progress_bars import exploration_bar
from dryrank.cli.terminal import ExitStatus, print_err
from dryrank.exploration.result import exploration_file, exploration_of, write_replay_file
from dryrank.exploration.runs.harness import Harness, make_harness
from dryrank.exploration.schedules.fault_points import split_faults
from dryrank.exploration.search.config import SearchConfig, make_config
from dryrank.exploration.search.driver import search
from dryrank.exploration.search.state import SearchState
from dryrank.files.outputs import files_read_by
from dryrank.inputs import options
from dryrank.inputs.targets import load_function
from emulator.errors import InputError
from emulator.scenario import document


def execute(args: argparse.Namespace) -> ExitStatus:
    config, harness, began = _config(args), _harness(args), monotonic()
    outputs.check_output_options(args, files_read_by(harness.trial))
    with exploration_bar(config.budget) as on_progress:
        state = search(harness, config, on_progress)
    exploration = exploration_of(state)
    text = f"interrupted\n\n{exploration}" if state.was_interrupted else str(exploration)
    print_err(text)
    summary = "ok" if exploration.passed else text.partition("\n")[0]
    build_file = functools.partial(exploration_file, exploration)
    judgement = Judgement(exploration.passed, summary, text, build_file, exploration.result)
    with outputs.renaming_taken_outputs(args):
        reproduce = _save_failing_run(state, args) if state.found else []
        run = ScenarioRun.judged(harness.trial.name, harness.trial.name, judgement, began)
        outputs.write_result_files(args, build_file, reproduce)
        outputs.write_junit(args, [run], "dryrank explore")
    return ExitStatus.INTERRUPTED if state.was_interrupted else exit_status(run.status)


def _save_failing_run(state: SearchState, args: argparse.Namespace) -> list[str]:
    """Returns the command that repeats the run."""
    if args.save is None:
        words = ["dryrank", "explore", "--save", "found.replay.json", *args.argv[1:]]
        print_err(f"\nReproduce and keep: {shlex.join(words)}")
        return words
    for notice in write_replay_file(state, args.save):
        print_err(f"\nnote: {notice}")
    words = ["dryrank", "replay", *(["--"] if args.save.startswith("-") else []), args.save]
    print_err(f"\nReproduce: {shlex.join(words)}")
    return words


def _config(args: argparse.Namespace) -> SearchConfig:
    given, templates = split_faults(args.faults, "--faults")
    if given:
        raise InputError(
            f"--faults takes kinds, as in crash,stall or 'stall: {{for: 2s}}', not {given[0]!r}; "
            "a fault that says whom it hits and when goes in --fault"
        )
    budget = options.parse_seconds("--budget", args.budget)
    return make_config(
        args.runs, budget, args.strategy, templates, args.sweep, args.workers, args.ray
    )


def _harness(args: argparse.Namespace) -> Harness:
    if args.hardware:
        raise InputError("only emulated runs can be steered; try `dryrank replay --hardware FILE`")
    trial = run_options.only_trial(args, run_options.settings_of(args))
    if trial is None:
        raise InputError("explore takes one script or scenario at a time")
    try:
        expect = args.expect and document.plain(document.parse(args.expect))
    except document.DocumentError as error:
        raise InputError(f"--expect: {error}") from None
    return make_harness(
        trial,
        expect,
        _load_function("--check", args.check),
        _load_function("--compare", args.compare),
        run_options.comma_separated(args.varies),
        options.parse_seconds("--lag", args.lag),
    )


def _load_function(flag: str, name: str | None) -> Callable[..., Any] | None:
    try:
        return None if name is None else load_function(name, Path())
    except InputError as error:
        raise InputError(f"{flag}: {error}") from None

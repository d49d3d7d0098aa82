"""`dryrank run`, `dryrank exec` and `dryrank compare`."""

from __future__ import annotations

import argparse
import functools
import shlex
from time import monotonic

from dryrank.cli import judgement, outputs, run_options, suite
from dryrank.cli.judgement import ScenarioRun, exit_status
from dryrank.cli.rank_output import echo_for, print_diagnosis
from dryrank.cli.terminal import ExitStatus, print_err, print_out
from dryrank.files.outputs import files_read_by
from dryrank.inputs import options
from dryrank.inputs.trials import RunSettings, Trial
from dryrank.report.records import ScenarioStatus
from emulator.errors import InputError
from emulator.runtime.output import Echo


def execute(args: argparse.Namespace) -> ExitStatus:
    settings = run_options.settings_of(args)
    trial = run_options.only_trial(args, settings)
    return _run_suite(args, settings) if trial is None else _run_one(args, trial)


def _run_one(args: argparse.Namespace, trial: Trial) -> ExitStatus:
    judge = _choose_judge(args, is_suite=False)
    outputs.check_output_options(args, files_read_by(trial))
    if args.dumps is not None:  # a dump numbers every call
        trial = trial.keeping_every_call()
    file, echo = args.scenarios[0] if args.scenarios else trial.name, echo_for(trial)
    run = judgement.run_and_judge(file, trial, judge, echo)
    try:
        _print_run(args, trial, run, echo)
    finally:
        with outputs.renaming_taken_outputs(args):
            if run.judgement is not None:
                reproduce = _reproduce(args, trial, run)
                outputs.write_result_files(args, run.judgement.build_file, reproduce)
                outputs.write_recorder_dumps(args, run.judgement.result)
            outputs.write_junit(args, [run], _title(args))
    return exit_status(run.status)


def _run_suite(args: argparse.Namespace, settings: RunSettings) -> ExitStatus:
    judge = _choose_judge(args, is_suite=True)
    if args.dumps is not None:
        raise InputError("--dumps takes one script or scenario at a time")
    loaded = suite.load_suite(args.scenarios, settings)
    trials = [trial for trial in loaded.values() if isinstance(trial, Trial)]
    outputs.check_output_options(args, [*loaded, *(f for t in trials for f in files_read_by(t))])
    runs: list[ScenarioRun] = []
    began = monotonic()
    try:
        suite.run_suite(loaded, judge, runs)
    finally:
        if runs:
            print_out(suite.render_totals(runs, monotonic() - began))
            with outputs.renaming_taken_outputs(args):
                outputs.write_result_files(args, lambda: suite.suite_file(runs))
                outputs.write_junit(args, runs, _title(args))
    return exit_status(*(run.status for run in runs))


def _choose_judge(args: argparse.Namespace, is_suite: bool) -> judgement.Judge:
    hardware = run_options.hardware_of(args)
    if args.command != "compare" and args.twice:
        if hardware is not None:
            raise InputError("a real run does not repeat, so --twice does not apply to it")
        return judgement.judge_two_runs
    if hardware is None and not is_suite:
        return judgement.judge_as_torchrun
    if hardware is None or args.command != "compare":
        return functools.partial(judgement.judge_one_run, hardware)
    from emulator.scenario.model import ASPECTS

    varies = options.some_of("aspect", run_options.comma_separated(args.varies), ASPECTS)
    return functools.partial(judgement.judge_both_modes, hardware, varies)


def _print_run(args: argparse.Namespace, trial: Trial, run: ScenarioRun, echo: Echo | None) -> None:
    if run.judgement is None:
        skipped = "skipped: " if run.status is ScenarioStatus.SKIPPED else ""
        print_err(f"dryrank: {skipped}{run.summary}")
    elif args.command == "compare":
        print_out(run.judgement.text)
    else:
        print_diagnosis(run.judgement.text, run.judgement.result, echo)
        if words := _reproduce(args, trial, run):
            print_err(f"\nReproduce: {shlex.join(words)}")
        elif trial.loaded and trial.loaded.scenario.expect:
            print_err(f"\npassed: {trial.name}")


def _reproduce(args: argparse.Namespace, trial: Trial, run: ScenarioRun) -> list[str]:
    """Returns the command that repeats a run that did not pass."""
    if run.status is ScenarioStatus.PASSED:
        return []
    seed = ["--seed", str(trial.job.seed)] if args.seed is None else []
    return ["dryrank", args.command, *seed, *args.argv[1:]]


def _title(args: argparse.Namespace) -> str:
    return f"dryrank {args.command} --hardware" if args.hardware else f"dryrank {args.command}"

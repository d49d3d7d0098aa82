"""`dryrank run` and `dryrank compare`."""

from __future__ import annotations

import argparse
import functools
import shlex
from collections.abc import Sequence
from time import monotonic

from dryrank.cli import judgement, junit, request, suite
from dryrank.cli.commands.report import write_result_files
from dryrank.cli.dumps import leave_dumps
from dryrank.cli.outputs import check_output_options, sparing_the_programs_files
from dryrank.cli.rank_output import echo_for, say_after_the_ranks
from dryrank.cli.suite import Entry, Standing
from dryrank.cli.terminal import ExitStatus, say, show
from dryrank.files.outputs import files_read_by
from dryrank.files.writing import write_for_the_user
from dryrank.inputs import options
from dryrank.inputs.trials import Trial
from emulator.errors import InputError
from emulator.runtime.output import Echo


def _judge(parsed: argparse.Namespace, is_single: bool) -> judgement.Judge:
    hardware = request.hardware_of(parsed)
    if parsed.command == "run" and parsed.twice:
        if hardware is not None:
            raise InputError("a real run does not repeat, so --twice does not apply to it")
        return judgement.by_running_twice
    if hardware is None and is_single:
        return judgement.as_a_launcher
    if hardware is None or parsed.command == "run":
        return functools.partial(judgement.by_its_expectations, hardware)
    from emulator.scenario.model import ASPECTS

    names = (name for each in parsed.varies for name in each.split(","))
    varies = frozenset(options.one_of("aspect", name, ASPECTS) for name in names)
    return functools.partial(judgement.by_comparing, hardware, varies)


def run(parsed: argparse.Namespace, argv: Sequence[str]) -> ExitStatus:
    trial = request.only_trial(parsed, settings := request.settings_of(parsed))
    judge = _judge(parsed, is_single=trial is not None)
    if trial is None and getattr(parsed, "dumps", None) is not None:
        raise InputError("--dumps takes one script or scenario at a time")
    loaded = suite.load_suite(parsed.scenarios, settings) if trial is None else {}
    trials = [it for it in (trial, *loaded.values()) if isinstance(it, Trial)]
    check_output_options(parsed, [*loaded, *(file for it in trials for file in files_read_by(it))])
    entries: list[Entry] = []
    began = monotonic()
    try:
        if trial is None:
            suite.run_suite(loaded, judge, entries)
        else:
            file = parsed.scenarios[0] if parsed.scenarios else trial.name
            if getattr(parsed, "dumps", None) is not None:  # which number every call
                trial = trial.keeping_every_call()
            entries.append(suite.judge_one(file, trial, judge, echo := echo_for(trial)))
            _report(parsed, argv, trial, entries[0], echo)
    finally:
        if entries and trial is None:
            show(suite.sum_up(entries, monotonic() - began))
        if entries:
            with sparing_the_programs_files(parsed):
                _save(parsed, entries, is_suite=trial is None)
    return suite.exit_status(*(entry.standing for entry in entries))


def _report(
    parsed: argparse.Namespace, argv: Sequence[str], trial: Trial, entry: Entry, echo: Echo | None
) -> None:
    if entry.judgement is None:
        say(f"dryrank: {'skipped: ' * (entry.standing is Standing.SKIPPED)}{entry.summary}")
        return
    if parsed.command == "compare":
        show(entry.judgement.text)
        return
    say_after_the_ranks(entry.judgement.text, entry.judgement.result, echo)
    if entry.standing is Standing.PASSED:
        if trial.loaded and trial.loaded.scenario.expect:
            say(f"\npassed: {trial.name}")
        return
    seed = ["--seed", str(trial.job.seed)] if parsed.seed is None else []
    say(f"\nReproduce: {shlex.join(['dryrank', 'run', *seed, *argv[1:]])}")


def _save(parsed: argparse.Namespace, entries: Sequence[Entry], is_suite: bool) -> None:
    if is_suite:
        write_result_files(parsed, lambda: suite.to_dict(entries))
    elif only := entries[0].judgement:
        write_result_files(parsed, only.to_dict)
        leave_dumps(parsed, only.result)
    if parsed.junit is not None:
        title = f"dryrank {parsed.command}{' --hardware' * parsed.hardware}"
        write_for_the_user(parsed.junit, junit.to_xml(entries, title))

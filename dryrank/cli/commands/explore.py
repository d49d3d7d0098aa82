"""`dryrank explore`."""

from __future__ import annotations

import argparse
import contextlib
import math
import os
import shlex
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from time import monotonic
from typing import Any

from dryrank.cli import junit, request
from dryrank.cli.commands.report import write_result_files
from dryrank.cli.judgement import Judgement
from dryrank.cli.outputs import check_output_options, sparing_the_programs_files
from dryrank.cli.suite import Entry, exit_status, standing_of
from dryrank.cli.terminal import ExitStatus, say, write
from dryrank.exploration.explore import run_exploration
from dryrank.exploration.replay_files import naming
from dryrank.exploration.result import Exploration, has_a_failing_run, write_replay_file
from dryrank.exploration.runs.harness import Harness, make_harness
from dryrank.exploration.schedules.fault_points import split_faults
from dryrank.exploration.search.config import Progress, SearchConfig, make_config
from dryrank.files.outputs import files_read_by
from dryrank.files.writing import write_for_the_user
from emulator.errors import InputError
from emulator.scenario import document

_BAR = 24
_REDRAW_EVERY = 0.1


def explore(parsed: argparse.Namespace, argv: Sequence[str]) -> ExitStatus:
    effort, subject, began = _effort(parsed), _subject(parsed), monotonic()
    check_output_options(parsed, files_read_by(subject.trial))
    with _progress_bar(effort.budget) as progress:
        exploration, was_interrupted = run_exploration(subject, effort, progress)
    say(text := "interrupted\n\n" * was_interrupted + str(exploration))
    summary = "ok" if exploration.passed else text.partition("\n")[0]
    judgement = Judgement(
        exploration.passed, summary, text, exploration.to_dict, exploration.result
    )
    with sparing_the_programs_files(parsed):
        if has_a_failing_run(exploration):
            _keep(exploration, parsed.save, argv)
        write_outputs(parsed, subject.trial.name, judgement, monotonic() - began)
    if was_interrupted:
        return ExitStatus.INTERRUPTED
    return exit_status(standing_of(exploration.passed, exploration.result))


def _keep(exploration: Exploration, file: str | None, argv: Sequence[str]) -> None:
    if file is None:
        command = ["explore", "--save", "found.replay.json", *argv[1:]]
        say(f"\nReproduce and keep: dryrank {shlex.join(command)}")
    else:
        for notice in write_replay_file(exploration, file):
            say(f"\nnote: {notice}")
        say(f"\nReproduce: dryrank replay {'-- ' * file.startswith('-')}{shlex.quote(file)}")


def write_outputs(parsed: argparse.Namespace, name: str, judgement: Judgement, took: float) -> None:
    write_result_files(parsed, judgement.to_dict)
    if parsed.junit is not None:
        standing = standing_of(judgement.passed, judgement.result)
        entry = Entry(name, name, standing, judgement.summary, took, judgement)
        write_for_the_user(parsed.junit, junit.to_xml([entry], f"dryrank {parsed.command}"))


def _effort(parsed: argparse.Namespace) -> SearchConfig:
    given, templates = split_faults(parsed.faults, "--faults")
    if given:
        raise InputError(
            f"--faults takes kinds, as in crash,stall or 'stall: {{for: 2s}}', not {given[0]!r}; "
            "a fault that says whom it hits and when goes in --fault"
        )
    budget = request.seconds("--budget", parsed.budget)
    return make_config(
        parsed.runs, budget, parsed.strategy, templates, parsed.sweep, parsed.workers, parsed.ray
    )


def _subject(parsed: argparse.Namespace) -> Harness:
    if parsed.hardware:
        raise InputError("only emulated runs can be steered; try `dryrank replay --hardware FILE`")
    trial = request.only_trial(parsed, request.settings_of(parsed))
    if trial is None:
        raise InputError("explore takes one script or scenario at a time")
    try:
        expect = parsed.expect and document.plain(document.parse(parsed.expect))
    except document.Unreadable as error:
        raise InputError(f"--expect: {error}") from None
    return make_harness(
        trial,
        expect,
        _function("--check", parsed.check),
        _function("--compare", parsed.compare),
        [name for each in parsed.varies for name in each.split(",")],
        request.seconds("--lag", parsed.lag),
    )


def _function(flag: str, text: str | None) -> Callable[..., Any] | None:
    try:
        return None if text is None else naming.load_function(text, Path())
    except InputError as error:
        raise InputError(f"{flag}: {error}") from None


@contextlib.contextmanager
def _progress_bar(budget: float | None) -> Iterator[Progress | None]:
    stream, began, drawn = sys.stderr, monotonic(), (-math.inf, "")
    if not stream.isatty():
        yield None
        return

    def draw(done: int, total: float, stage: str) -> None:
        nonlocal drawn
        if (now := monotonic()) < drawn[0] + _REDRAW_EVERY and stage == drawn[1]:
            return
        drawn = now, stage
        filled = round(_BAR * min(max(done / total, (now - began) / (budget or math.inf)), 1))
        runs = f"{done:,}" + f"/{total:,}" * (total < math.inf)
        line = f"[{'#' * filled:.<{_BAR}}] {runs} runs, {now - began:.0f} s, {stage}"
        write(
            stream, f"\r\x1b[K{line[: (os.get_terminal_size(stream.fileno()).columns or 80) - 1]}"
        )

    try:
        yield draw
    finally:
        write(stream, "\r\x1b[K")

"""The files that a command's options ask for: checking them beforehand, and writing them."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from dryrank.cli.reproduction import shareable_command
from dryrank.cli.terminal import print_err
from dryrank.files.kinds import FileKind
from dryrank.files.outputs import HTML, JSON, XML, YAML, OutputFile, check_outputs, free_name_beside
from dryrank.files.writing import write_output
from dryrank.report.json_output import render_json
from dryrank.report.junit import JUnitCase, render_junit
from dryrank.result import Result, trace_of
from emulator.diagnosis import wording
from emulator.errors import InputError

if TYPE_CHECKING:
    from dryrank.cli.judgement import ScenarioRun
    from dryrank.report.schema import AnyFile

_OPTIONS = {
    "json": (FileKind.REPORT, JSON),
    "html": (FileKind.REPORT, HTML),
    "perfetto": (FileKind.REPORT, JSON),
    "junit": (FileKind.REPORT, XML),
    "save": (FileKind.REPLAY, JSON),
}
_WRITTEN_BY_DASH_O = {"import": FileKind.SCENARIO, "fit": FileKind.CLUSTER}


def _outputs(args: argparse.Namespace) -> list[OutputFile]:
    return [
        OutputFile(f"--{name}", getattr(args, name), kind, suffixes)
        for name, (kind, suffixes) in _OPTIONS.items()
    ]


def check_output_options(args: argparse.Namespace, inputs: Iterable[str | Path]) -> None:
    """Raises if an output cannot be written or would destroy a file. Call it before the run."""
    outputs = _outputs(args)
    if args.command in _WRITTEN_BY_DASH_O:
        outputs.append(OutputFile("-o", args.output, _WRITTEN_BY_DASH_O[args.command], YAML))
    check_outputs(outputs, [*inputs, args.cluster or ""])
    if args.dumps is not None:
        from dryrank.files.dumps import check_folder, is_needed_for_dumps

        check_folder(args.dumps)
        for option, file, *_ in outputs:
            if file is not None and is_needed_for_dumps(os.fspath(file), args.dumps):
                raise InputError(f"{file}: --dumps would overwrite the file of {option}")


@contextlib.contextmanager
def renaming_taken_outputs(args: argparse.Namespace) -> Iterator[None]:
    """Wraps the writing after a run, during which the program may have taken an output's name.

    Such an output goes beside the program's file, and an error at the end says so.
    """
    moved = {}
    for output in _outputs(args):
        try:
            check_outputs([output])
        except InputError as error:
            if output.path is not None and os.path.isfile(output.path):
                other = free_name_beside(os.fspath(output.path))
                setattr(args, output.option.removeprefix("--"), other)
                moved[other] = f"{error}, left there during the run; it went to {other} instead"
    yield
    if errors := [text for file, text in moved.items() if os.path.exists(file)]:
        raise InputError("\n".join(errors))


def wants_result_files(args: argparse.Namespace) -> bool:
    return (args.json, args.html, args.perfetto) != (None, None, None)


def write_result_files(
    args: argparse.Namespace, build_file: Callable[[], AnyFile], reproduce: Sequence[str] = ()
) -> None:
    if not wants_result_files(args):
        return
    from dryrank.report.schema import ResultFile  # late, as few runs write a file

    file = build_file()
    if reproduce and isinstance(file, ResultFile):
        file = dataclasses.replace(file, reproduce=shareable_command(reproduce))
    if args.json is not None:
        write_output(args.json, render_json(file))
    if args.html is not None:
        from dryrank.report.page import render_page

        write_output(args.html, render_page(file))
    if args.perfetto is not None:
        from dryrank.report.perfetto import render_perfetto

        write_output(args.perfetto, render_perfetto(file))


def write_junit(args: argparse.Namespace, runs: Sequence[ScenarioRun], title: str) -> None:
    if args.junit is None:
        return
    cases = []
    for run in runs:
        judged = run.judgement
        text, ranks = (judged.text, judged.result.ranks) if judged else (run.summary, [])
        cases.append(
            JUnitCase(run.file, run.name, run.status, run.summary, run.seconds, text, ranks)
        )
    write_output(args.junit, render_junit(cases, title))


def write_recorder_dumps(args: argparse.Namespace, result: Result) -> None:
    if args.dumps is None:
        return
    from dryrank.files.dumps import write_dumps

    if crashed := write_dumps(trace_of(result), args.dumps):
        print_err(
            f"\nnote: {wording.ranks(crashed)} crashed, and so left no dump; torchfrtrace then "
            "needs --allow-incomplete-ranks"
        )

"""The files that a command line writes, and those that it reads."""

from __future__ import annotations

import argparse
import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from dryrank.files.kinds import Kind
from dryrank.files.outputs import HTML, JSON, XML, YAML, Output, check_outputs, free_name_beside
from emulator.errors import InputError

_OPTIONS = {
    "json": (Kind.REPORT, JSON),
    "html": (Kind.REPORT, HTML),
    "perfetto": (Kind.REPORT, JSON),
    "junit": (Kind.REPORT, XML),
    "save": (Kind.REPLAY, JSON),
}
_KINDS_OF_O = {"import": Kind.SCENARIO, "fit": Kind.CLUSTER}


def _outputs(parsed: argparse.Namespace) -> list[Output]:
    return [Output(f"--{name}", getattr(parsed, name, None), *it) for name, it in _OPTIONS.items()]


def check_output_options(parsed: argparse.Namespace, inputs: Iterable[str | Path]) -> None:
    """Before the run, so that neither its result nor any file is lost."""
    outputs = _outputs(parsed)
    if parsed.command in _KINDS_OF_O:
        outputs.append(Output("-o", parsed.output, _KINDS_OF_O[parsed.command], YAML))
    check_outputs(outputs, [*inputs, getattr(parsed, "cluster", None) or ""])
    if (folder := getattr(parsed, "dumps", None)) is not None:
        from dryrank.files.dumps import check_folder, is_needed_for_dumps

        check_folder(folder)
        for option, file, *_ in outputs:
            if file is not None and is_needed_for_dumps(os.fspath(file), folder):
                raise InputError(f"{file}: --dumps would overwrite the file of {option}")


@contextlib.contextmanager
def sparing_the_programs_files(parsed: argparse.Namespace) -> Iterator[None]:
    """Around the writing after a run, in which the program may have taken an output's name.

    Such an output goes beside that file, and an error at the end says so.
    """
    moved = {}
    for output in _outputs(parsed):
        try:
            check_outputs([output])
        except InputError as error:
            if output.path is not None and os.path.isfile(output.path):
                other = free_name_beside(os.fspath(output.path))
                setattr(parsed, output.option.removeprefix("--"), other)
                moved[other] = f"{error}, left there during the run; it went to {other} instead"
    yield
    if errors := [text for file, text in moved.items() if os.path.exists(file)]:
        raise InputError("\n".join(errors))

"""The files that a command line writes, and those that it reads."""

from __future__ import annotations

import argparse
import os
from collections.abc import Iterable
from pathlib import Path

from dryrank.outputs import Kind, Output, check_outputs
from emulator.errors import InputError

_KINDS = {
    **dict.fromkeys(("json", "html", "perfetto", "junit"), Kind.REPORT),
    "save": Kind.REPLAY,
}
_KINDS_OF_O = {"import": Kind.SCENARIO, "fit": Kind.CLUSTER}


def check_output_options(parsed: argparse.Namespace, inputs: Iterable[str | Path]) -> None:
    """Before the run, so that neither its result nor any file is lost."""
    outputs = [Output(f"--{name}", getattr(parsed, name, None), it) for name, it in _KINDS.items()]
    if parsed.command in _KINDS_OF_O:
        outputs.append(Output("-o", parsed.output, _KINDS_OF_O[parsed.command]))
    check_outputs(outputs, [*inputs, getattr(parsed, "cluster", None) or ""])
    if (folder := getattr(parsed, "dumps", None)) is not None:
        from dryrank.dumping import check_folder, is_needed_for_dumps

        check_folder(folder)
        for option, file, _ in outputs:
            if file is not None and is_needed_for_dumps(os.fspath(file), folder):
                raise InputError(f"{file}: --dumps would overwrite the file of {option}")

"""`dryrank report`."""

from __future__ import annotations

import argparse

from dryrank.cli import outputs
from dryrank.cli.terminal import ExitStatus, print_out
from dryrank.report.reading import read_result
from dryrank.report.saved_runs import render_text


def execute(args: argparse.Namespace) -> ExitStatus:
    outputs.check_output_options(args, [args.file])
    file = read_result(args.file)
    if outputs.wants_result_files(args):
        outputs.write_result_files(args, lambda: file)
    else:
        print_out(render_text(file))
    return ExitStatus.OK

"""`dryrank import`."""

from __future__ import annotations

import argparse
import shlex

from dryrank.cli.commands.report import write_result_files
from dryrank.cli.outputs import check_output_options
from dryrank.cli.suite import exit_status, standing_of
from dryrank.cli.terminal import ExitStatus, say, show
from dryrank.inputs import options
from dryrank.running.importing import diagnose_dumps


def import_dumps(parsed: argparse.Namespace) -> ExitStatus:
    check_output_options(parsed, parsed.paths)
    found = diagnose_dumps(parsed.paths, options.silenced_codes(parsed.ignore))
    check_output_options(parsed, found.files)  # only reading tells which in a folder are dumps
    show(str(found.result))
    write_result_files(parsed, found.result.to_dict)
    if parsed.output is not None:
        found.save_scenario(parsed.output)
        say(f"\nReproduce: {shlex.join(['dryrank', 'run', parsed.output])}")
    return exit_status(standing_of(found.result.passed, found.result))

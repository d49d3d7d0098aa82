"""`dryrank import`."""

from __future__ import annotations

import argparse
import shlex

from dryrank.cli import outputs, run_options
from dryrank.cli.judgement import exit_status, judgement_of
from dryrank.cli.progress_bars import reading_bar
from dryrank.cli.terminal import ExitStatus, print_err, print_out
from dryrank.inputs import options
from dryrank.running.incidents import diagnose_incident


def execute(args: argparse.Namespace) -> ExitStatus:
    outputs.check_output_options(args, args.paths)
    silenced = options.silenced_codes(run_options.comma_separated(args.ignore))
    with reading_bar() as show_progress:
        diagnosed = diagnose_incident(args.paths, silenced, show_progress)
    # Only reading a folder tells which of its files are dumps.
    outputs.check_output_options(args, diagnosed.files)
    judgement = judgement_of(diagnosed.result)
    print_out(judgement.text)
    is_repeated = args.output is not None and diagnosed.scenario is not None
    reproduce = ["dryrank", "run", args.output] if is_repeated else []
    outputs.write_result_files(args, judgement.build_file, reproduce)
    if is_repeated:
        diagnosed.save_scenario(args.output)
        print_err(f"\nReproduce: {shlex.join(reproduce)}")
    elif args.output is not None:
        print_err(f"\n{args.output} was not written, since there is no cause to repeat")
    return exit_status(judgement.status)

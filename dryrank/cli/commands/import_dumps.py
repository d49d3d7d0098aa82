"""`dryrank import`."""

from __future__ import annotations

import argparse
import shlex

from dryrank.cli import outputs, run_options
from dryrank.cli.judgement import exit_status, judgement_of
from dryrank.cli.terminal import ExitStatus, print_err, print_out
from dryrank.inputs import options
from dryrank.running.dump_import import diagnose_dumps


def execute(args: argparse.Namespace) -> ExitStatus:
    outputs.check_output_options(args, args.paths)
    silenced = options.silenced_codes(run_options.comma_separated(args.ignore))
    diagnosed = diagnose_dumps(args.paths, silenced)
    # Only reading a folder tells which of its files are dumps.
    outputs.check_output_options(args, diagnosed.files)
    judgement = judgement_of(diagnosed.result)
    print_out(judgement.text)
    outputs.write_result_files(args, judgement.build_file)
    if args.output is not None:
        diagnosed.save_scenario(args.output)
        print_err(f"\nReproduce: {shlex.join(['dryrank', 'run', args.output])}")
    return exit_status(judgement.status)

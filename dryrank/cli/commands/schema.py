"""`dryrank schema`."""

from __future__ import annotations

import argparse
import sys

from dryrank.cli.terminal import ExitStatus
from dryrank.files.streams import write
from dryrank.report import schema as result
from emulator.scenario import model as scenario


def execute(args: argparse.Namespace) -> ExitStatus:
    write(sys.stdout, result.json_schema() if args.kind == "result" else scenario.json_schema())
    return ExitStatus.OK

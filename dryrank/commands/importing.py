"""`dryrank import`."""

from __future__ import annotations

import argparse
import os
import shlex

from dryrank import options
from dryrank.commands.reporting import check_result_files, write_result_files
from dryrank.commands.terminal import ExitStatus, say, show
from dryrank.files import check_writable
from dryrank.importing import diagnose_dumps
from emulator.errors import InputError


def import_dumps(parsed: argparse.Namespace) -> ExitStatus:
    check_result_files(parsed)
    if parsed.output is not None:
        check_writable(parsed.output, "-o")
    found = diagnose_dumps(parsed.paths, options.silenced_codes(parsed.ignore))
    show(str(found.result))
    sources = set(map(os.path.realpath, found.imported.evidence.files))
    for file in (parsed.output, parsed.json, parsed.html, parsed.perfetto):
        if file is not None and os.path.realpath(file) in sources:
            raise InputError(f"{file}: is one of the dumps, and was not overwritten")
    write_result_files(parsed, found.result.to_dict)
    if parsed.output is not None:
        found.save_scenario(parsed.output)
        say(f"\nReproduce: {shlex.join(['dryrank', 'run', parsed.output])}")
    return ExitStatus.OK if found.result.passed else ExitStatus.FAILED

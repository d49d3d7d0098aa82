"""The `--dumps` of `run` and `replay`."""

from __future__ import annotations

import argparse

from dryrank.cli.terminal import say
from dryrank.result import Result, trace_of
from emulator.diagnosis import wording


def leave_dumps(parsed: argparse.Namespace, result: Result) -> None:
    if getattr(parsed, "dumps", None) is None:
        return
    from dryrank.files.dumps import write_dumps

    if dead := write_dumps(trace_of(result), parsed.dumps):
        say(
            f"\nnote: {wording.ranks(dead)} crashed, and so left no dump; torchfrtrace then needs "
            "--allow-incomplete-ranks"
        )

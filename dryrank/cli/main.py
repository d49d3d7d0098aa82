"""The `dryrank` command."""

from __future__ import annotations

import argparse
import contextlib
import faulthandler
import signal
import sys
from collections.abc import Sequence

from dryrank.cli import arguments, request
from dryrank.cli.terminal import ExitStatus, last_output, say, say_here, write
from dryrank.running.progress import showing_progress
from emulator.errors import InputError, MachineError
from hwmode.settings import torchrun_rank


def _obey(parsed: argparse.Namespace, argv: Sequence[str]) -> ExitStatus:
    # Each command's imports are its own, so that `--help` waits for none.
    if parsed.command == "schema":
        from emulator.scenario.model import json_schema

        write(sys.stdout, json_schema())
        return ExitStatus.OK
    if parsed.command == "scenarios":
        from dryrank.cli.commands.scenarios import list_or_copy

        return list_or_copy(parsed.names, parsed.copy)
    if parsed.command == "explore":
        from dryrank.cli.commands.explore import explore

        return explore(parsed, argv)
    if parsed.command == "replay":
        from dryrank.cli.commands.replay import replay

        return replay(parsed)
    if parsed.command == "import":
        from dryrank.cli.commands.import_dumps import import_dumps

        return import_dumps(parsed)
    if parsed.command == "fit":
        from dryrank.cli.commands.fit import fit

        return fit(parsed)
    if parsed.command == "report":
        from dryrank.cli.commands.report import report

        return report(parsed)
    from dryrank.cli.commands.run import run

    return run(parsed, argv)


def _without_tracebacks(parsed: argparse.Namespace, argv: Sequence[str]) -> ExitStatus:
    try:
        return _obey(parsed, argv)
    except (InputError, MachineError) as error:
        return _complain(error)


def _complain(error: InputError | MachineError) -> ExitStatus:
    say(f"dryrank: {error}")
    return ExitStatus.BAD_INPUT if isinstance(error, InputError) else ExitStatus.NO_VERDICT


def _as_a_worker(parsed: argparse.Namespace, argv: Sequence[str]) -> ExitStatus:
    """torchrun has started this command on every rank. Rank 0 carries it out; all exit alike."""
    from hwmode.launch.worker_pool import become_a_supervisor, keep_worker_pool

    if torchrun_rank() != 0:
        become_a_supervisor()
    with keep_worker_pool() as crew:
        crew.gather()
        crew.dismiss(status := _without_tracebacks(parsed, argv))
    return status


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)
    with contextlib.suppress(OSError, ValueError):
        faulthandler.enable()  # a segfault on a rank's thread takes this process with it
    try:
        parsed = arguments.parse(argv)
        if request.is_for_real(parsed) and torchrun_rank() is not None:
            return _as_a_worker(parsed, argv)
        with showing_progress(say_here(), last_output):
            return _obey(parsed, argv)
    except (InputError, MachineError) as error:
        return _complain(error)
    except KeyboardInterrupt as interrupt:
        say(f"\n{str(interrupt) or 'interrupted'}")
        return ExitStatus.INTERRUPTED

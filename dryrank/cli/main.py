"""The entry point of the `dryrank` command."""

from __future__ import annotations

import argparse
import contextlib
import faulthandler
import importlib
import signal
import sys
from collections.abc import Sequence

from dryrank.cli import arguments
from dryrank.cli.terminal import ExitStatus, print_err, stderr_printer
from dryrank.files.streams import last_output_time
from emulator.errors import InputError, MachineError
from hwmode.settings import torchrun_rank

# Any other subcommand has the module of its own name.
_MODULES = {"compare": "run", "exec": "run", "import": "import_dumps"}


def main(argv: Sequence[str] | None = None) -> int:
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)
    with contextlib.suppress(OSError, ValueError):
        faulthandler.enable()  # a segfault on a rank's thread takes this process with it
    try:
        args = arguments.parse(sys.argv[1:] if argv is None else argv)
        if arguments.is_on_hardware(args) and torchrun_rank() is not None:
            return _execute_under_torchrun(args)
        from dryrank.running.silent_runs import showing_progress  # late, for a quick `--help`

        with showing_progress(stderr_printer(), last_output_time):
            return _execute(args)
    except (InputError, MachineError) as error:
        return _report_error(error)
    except KeyboardInterrupt as interrupt:
        print_err(f"\n{str(interrupt) or 'interrupted'}")
        return ExitStatus.INTERRUPTED


def _execute(args: argparse.Namespace) -> ExitStatus:
    """Imports only the chosen subcommand, so that `--help` waits for none."""
    name = _MODULES.get(args.command, args.command)
    return ExitStatus(importlib.import_module(f"dryrank.cli.commands.{name}").execute(args))


def _execute_under_torchrun(args: argparse.Namespace) -> ExitStatus:
    """torchrun has started this command on every rank. Rank 0 carries it out; all exit alike."""
    from hwmode.launch.worker_pool import become_a_supervisor, keep_worker_pool

    if torchrun_rank() != 0:
        become_a_supervisor()
    with keep_worker_pool() as pool:
        pool.start()
        try:
            status = _execute(args)
        except (InputError, MachineError) as error:
            status = _report_error(error)
        pool.shut_down(status)
    return status


def _report_error(error: InputError | MachineError) -> ExitStatus:
    print_err(f"dryrank: {error}")
    return ExitStatus.BAD_INPUT if isinstance(error, InputError) else ExitStatus.NO_VERDICT

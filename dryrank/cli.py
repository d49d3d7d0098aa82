"""The `dryrank` command."""

from __future__ import annotations

import argparse
import contextlib
import enum
import faulthandler
import os
import shlex
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn, TextIO

from dryrank import options
from dryrank.api import run_job
from dryrank.report import printable
from dryrank.targets import find_module, find_script
from dryrank.torchrun_flags import add_torchrun_flags, node_count, ranks_per_node
from emulator.errors import InputError, MachineError
from emulator.job import DEFAULT_HASH_SEEDS, DEFAULT_WALL_LIMIT, Job


class ExitStatus(enum.IntEnum):
    OK = 0
    FAILED = 1
    BAD_INPUT = 2
    MACHINE_FALLS_SHORT = 3
    INTERRUPTED = 130


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see `{self.prog} --help`)")


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object) -> NoReturn:
        from importlib.metadata import version

        print(f"dryrank {version('dryrank')}")
        parser.exit()


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="dryrank", description="Run torch.distributed programs in virtual time.")
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    run = commands.add_parser(
        "run",
        help="run a script in place of torchrun, and diagnose it",
        usage="dryrank run [OPTIONS] TARGET [ARGS...]",
        description="Run a script on emulated ranks, and say why it hangs if it does.",
        epilog="Exit status: 0 ok; 1 the run failed; 2 bad input; 3 the machine falls short.",
    )
    run.add_argument(
        "target", nargs=argparse.REMAINDER, metavar="TARGET", help="script, and its ARGS"
    )
    run.add_argument("--seed", type=int, default=0, metavar="N", help="decides the schedule")
    run.add_argument("--backend", metavar="gloo", help="use this in place of the script's backend")
    run.add_argument("--isolation", metavar="thread|process", help="default: process")
    run.add_argument("--json", metavar="FILE", help="write the result to this file")
    run.add_argument(
        "--ignore",
        action="append",
        default=[],
        metavar="CODE",
        help="silence a finding; may repeat",
    )
    run.add_argument(
        "--wall-limit",
        type=float,
        default=DEFAULT_WALL_LIMIT,
        metavar="SECONDS",
        help="real time that a rank may run without communicating (default: %(default)g)",
    )
    run.add_argument(
        "--hash-seeds",
        type=int,
        default=DEFAULT_HASH_SEEDS,
        metavar="N",
        help="how many string-hash seeds the ranks share (default: %(default)s)",
    )
    add_torchrun_flags(run)
    return parser


def _job(parsed: argparse.Namespace) -> Job:
    words = parsed.target[1:] if parsed.target[:1] == ["--"] else parsed.target
    if not words:
        raise InputError("name a script to run, as in `dryrank run -n 4 train.py`")
    if parsed.no_python:
        raise InputError("--no-python cannot be emulated: the target must be a Python program")
    if not 0 < parsed.master_port < 1 << 16:
        raise InputError(f"--master-port must be from 1 to 65535, not {parsed.master_port}")
    script = (find_module if parsed.module else find_script)(words[0], words[1:])
    nodes = node_count(parsed.nnodes)
    job = Job(
        script,
        nodes * ranks_per_node(parsed.nproc_per_node),
        options.isolation_for(script, parsed.isolation),
        nodes=nodes,
        seed=parsed.seed,
        backend=parsed.backend,
        wall_limit=parsed.wall_limit,
        hash_seeds=parsed.hash_seeds,
        master_addr=parsed.master_addr,
        master_port=parsed.master_port,
        role=parsed.role,
        run_id=parsed.rdzv_id,
        max_restarts=parsed.max_restarts,
    )
    return options.check(job)


def _check_writable(file: str) -> None:
    """Before the run, so that its result is not lost."""
    path = Path(file)
    try:
        is_folder = path.is_dir()
    except OSError as error:
        raise InputError(f"{file}: {error.strerror}") from None
    if is_folder:
        raise InputError(f"{file}: is a folder; --json takes a file's name")
    if not path.parent.is_dir():
        raise InputError(f"{file}: there is no folder {path.parent}")
    if not os.access(path if path.exists() and not path.is_file() else path.parent, os.W_OK):
        raise InputError(f"{file}: permission denied")


def _write(stream: TextIO, text: str) -> None:
    encoding = stream.encoding or "utf-8"
    try:
        stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        stream.flush()
    except BrokenPipeError:  # as after `| head`; the run still ends with its verdict
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _run(parsed: argparse.Namespace, argv: Sequence[str]) -> ExitStatus:
    job = _job(parsed)
    silenced = options.silenced_codes(code for each in parsed.ignore for code in each.split(","))
    if parsed.json is not None:
        _check_writable(parsed.json)
    streams = {"stdout": sys.stdout, "stderr": sys.stderr}
    result = run_job(job, silenced, echo=lambda name, text: _write(streams[name], text))
    printed = any(rank.stdout or rank.stderr for rank in result.ranks)
    _write(sys.stderr, "\n" * printed + f"{result}\n")
    if result.outcome != "ok":
        if job.max_restarts:
            _write(sys.stderr, "\nnote: restarts are not emulated; this was the first attempt.\n")
        seed = [] if any(word.startswith("--seed") for word in argv) else ["--seed", str(job.seed)]
        command = shlex.join(["dryrank", "run", *seed, *argv[1:]])
        _write(sys.stderr, printable(f"\nReproduce: {command}\n"))
    if parsed.json is not None:
        try:
            result.save(parsed.json)
        except OSError as error:
            raise InputError(f"{parsed.json}: {error.strerror}") from None
    return ExitStatus.OK if result.outcome == "ok" else ExitStatus.FAILED


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)
    with contextlib.suppress(OSError, ValueError):
        faulthandler.enable()  # a segfault on a rank's thread takes this process with it
    try:
        return _run(_parser().parse_args(argv), argv)
    except (InputError, MachineError) as error:
        _write(sys.stderr, printable(f"dryrank: {error}\n"))
        is_input = isinstance(error, InputError)
        return ExitStatus.BAD_INPUT if is_input else ExitStatus.MACHINE_FALLS_SHORT
    except KeyboardInterrupt as interrupt:
        _write(sys.stderr, f"\n{str(interrupt) or 'interrupted'}\n")
        return ExitStatus.INTERRUPTED

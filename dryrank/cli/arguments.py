"""The subcommands and options of the command line."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from typing import Any, NoReturn

from dryrank.cli.torchrun_flags import add_torchrun_flags
from emulator.errors import InputError
from emulator.model.job import DEFAULT_HASH_SEEDS, DEFAULT_OUTSIDE_WAIT, DEFAULT_WALL_LIMIT
from hwmode.settings import DEFAULT_DEADLINE

_TARGETS = "script.py and its ARGS, scenario.yaml, or a folder of scenarios"
_REPEATABLE: dict[str, Any] = {"action": "append", "default": []}
# Options that only some subcommands have. For the others they read as not given.
_ALWAYS_SET = ("json", "html", "perfetto", "junit", "save", "dumps", "cluster", "master_port")


class _RaisingParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see `{self.prog} --help`)")


class _PrintVersion(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object) -> NoReturn:
        from importlib.metadata import version

        print(f"dryrank {version('dryrank')}")
        parser.exit()


def _add_run_options(parser: argparse.ArgumentParser, targets: str = _TARGETS) -> None:
    add = parser.add_argument
    add("target", nargs=argparse.REMAINDER, metavar="TARGET", help=targets)
    add("--seed", type=int, metavar="N", help="decides the schedule (default: 0)")
    add(
        "--backend",
        metavar="nccl|ucc|gloo",
        help="in place of the scenario's or the script's; also nccl2, nccl-lazy or nccl-legacy",
    )
    add("--gpus", type=int, metavar="N", help="virtual GPUs on each node (default: one a rank)")
    add("--gpu-memory", metavar="SIZE", help="of each, such as 16GiB (default: the cluster's)")
    add("--cluster", metavar="MACHINE|YAML", help="a preset such as dgx-h100, a file, or its keys")
    add(
        "--data",
        action=argparse.BooleanOptionalAction,
        help="without it, large tensors have only shapes, so that a job runs at full size",
    )
    add("--max-steps", type=int, metavar="N", help="end each rank after N optimizer steps")
    add("--isolation", metavar="thread|process", help="default: thread for steps, else process")
    add(
        "--fault", **_REPEATABLE, metavar="YAML", help="a fault as a scenario writes it; may repeat"
    )
    add("--timeout", metavar="DURATION", help="of the default group, and of groups given none")
    add(
        "--teardown",
        action=argparse.BooleanOptionalAction,
        help="whether one rank's failure ends the others (default: only for scripts)",
    )
    add(
        "--spawns",
        action=argparse.BooleanOptionalAction,
        help="whether the script starts its own ranks (default: judged from its source)",
    )
    _add_result_files(parser)
    add("--ignore", **_REPEATABLE, metavar="CODE", help="silence a finding; may repeat")
    add(
        "--wall-limit",
        type=float,
        default=DEFAULT_WALL_LIMIT,
        metavar="SECONDS",
        help="real time that a rank may run without communicating (default: %(default)g)",
    )
    add(
        "--outside-wait",
        type=float,
        default=DEFAULT_OUTSIDE_WAIT,
        metavar="SECONDS",
        help="real time for a rank that sleeps on a child, a path or a port (default: %(default)g)",
    )
    _add_start_time(parser)
    add(
        "--hash-seeds",
        type=int,
        default=DEFAULT_HASH_SEEDS,
        metavar="N",
        help="how many string-hash seeds the ranks share (default: %(default)s)",
    )
    add_torchrun_flags(parser)


def _add_start_time(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--start-time",
        metavar="DATE",
        help="when the clocks start, as in 2026-03-01T09:30:00Z (default: now)",
    )


def _add_result_files(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", metavar="FILE", help="write the result to this file")
    parser.add_argument("--junit", metavar="FILE", help="write JUnit XML to this file")
    _add_views(parser)


def _add_views(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--html", metavar="FILE", help="write the diagnosis and timeline as a page")
    parser.add_argument("--perfetto", metavar="FILE", help="write a trace for ui.perfetto.dev")


def _add_import(commands: Any) -> None:
    parser = commands.add_parser(
        "import",
        help="diagnose a real job from its logs or Flight Recorder dumps",
        description="Say why a job hung or failed, from its logs or dumps, and make it a scenario.",
        epilog="Exit status: 0 no fault; 1 a fault; 2 bad input; 3 the files do not tell.",
    )
    add = parser.add_argument
    add(
        "paths",
        nargs="+",
        metavar="FILE",
        help="logs, dumps with their rank in their name, or a folder",
    )
    add("-o", "--output", metavar="scenario.yaml", help="write a scenario that repeats the fault")
    add("--json", metavar="FILE", help="write the result to this file")
    _add_views(parser)
    add("--ignore", **_REPEATABLE, metavar="CODE", help="silence a finding; may repeat")


def _add_report(commands: Any) -> None:
    parser = commands.add_parser(
        "report",
        help="show a saved result as text, as a page or as a Perfetto trace",
        description="Show a result file. With no option, print its diagnosis.",
        epilog="Exit status: 0 it was shown, whatever the run's outcome; 2 bad input.",
    )
    parser.add_argument("file", metavar="RESULT.json", help="as written by --json")
    _add_views(parser)


def _add_fit(commands: Any) -> None:
    add = commands.add_parser(
        "fit",
        help="fit the cost model to your own cluster",
        description="Write a machine's file for --cluster, from measured times.",
        epilog="Exit status: 0 it was written; 2 bad input.",
    ).add_argument
    add("files", nargs="+", metavar="FILE", help="nccl-tests output, or a hardware run's --json")
    add("-o", "--output", metavar="FILE", help="default: print it")
    add("--cluster", metavar="MACHINE|YAML", help="what the files do not say, such as the NICs")
    add("--collective", metavar="NAME", help="what a log measures, if it does not say")


def _add_hardware_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("on real process groups").add_argument
    add("--hardware", action="store_true", help="run on real NCCL, UCC or Gloo")
    add(
        "--deadline",
        metavar="DURATION",
        help=f"real time after which a run is ended (default: {DEFAULT_DEADLINE:g}s)",
    )
    add("--time-scale", type=float, metavar="FACTOR", help="shorten timeouts and sleeps, as 0.01")
    add(
        "--share-gpus",
        action="store_true",
        help="put several ranks on a GPU where there are too few",
    )


def _add_explore(commands: Any) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = commands.add_parser(
        "explore",
        help="try many schedules and faults, and shrink the run that fails",
        usage="dryrank explore [OPTIONS] [--runs N] [--faults KIND,...] [--save FILE] "
        "TARGET [ARGS...]",
        description="Run a program under many schedules, and with faults, until a run fails.",
        epilog="Exit status: 0 no run failed; 1 one did; 2 bad input; 3 the machine falls short.",
    )
    _add_run_options(parser)
    parser.add_argument("--hardware", action="store_true", help=argparse.SUPPRESS)
    add = parser.add_argument_group("exploring").add_argument
    add("--runs", type=int, metavar="N", help="default: 100; no limit with --budget or --sweep")
    add("--budget", metavar="DURATION", help="real time after which no more runs are made")
    add("--save", metavar="FILE", help="write the failing run as a replay file")
    add("--strategy", default="mixed", metavar="NAME", help="mixed, pct, random or complete")
    add("--lag", metavar="DURATION", help="how far a rank may fall behind (default: 10ms)")
    add("--faults", **_REPEATABLE, metavar="KIND,...", help="draw faults of these kinds too")
    add("--sweep", action="store_true", help="try one fault at every operation of every rank")
    add("--expect", metavar="YAML", help="what every run must meet, as a scenario's `expect`")
    add("--check", metavar="MODULE:FUNCTION", help="says of each result whether it is good")
    add("--varies", **_REPEATABLE, metavar="ASPECT", help="values, stdout or stderr may differ")
    add("--compare", metavar="MODULE:FUNCTION", help="says of two results whether they agree")
    add("--workers", type=int, metavar="N", help="default: one for each core")
    add("--ray", metavar="ADDRESS", help="make the runs on this Ray cluster")
    return parser


def _add_replay(commands: Any) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = commands.add_parser(
        "replay",
        help="repeat a run that explore has saved",
        description="Make the run that a replay file holds, or say where the program leaves it.",
        epilog="Exit status: 0 the run passes; 1 it fails; 2 bad input; 3 the machine falls short.",
    )
    parser.add_argument("file", metavar="FILE", help="as written by `dryrank explore --save`")
    parser.add_argument("--save", metavar="FILE", help="record the run anew, as it goes today")
    _add_start_time(parser)
    _add_result_files(parser)
    return parser


def _parsers() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    """Returns the whole parser, and those of the subcommands that take a target."""
    parser = _RaisingParser(
        prog="dryrank", description="Run torch.distributed programs in virtual time."
    )
    parser.add_argument(
        "--version", action=_PrintVersion, nargs=0, help="show the version and exit"
    )
    parser.set_defaults(**dict.fromkeys(_ALWAYS_SET))
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    run = commands.add_parser(
        "run",
        help="run a script in place of torchrun, or scenarios, and diagnose them",
        usage="dryrank run [OPTIONS] TARGET [ARGS...]",
        description="Run a program on emulated ranks, and say why it hangs if it does.",
        epilog="Exit status: 0 as expected; 1 not so; 2 bad input; 3 the machine falls short.",
    )
    compare = commands.add_parser(
        "compare",
        help="run emulated and on hardware, and show the differences",
        usage="dryrank compare [OPTIONS] TARGET [ARGS...]",
        description="Run a program emulated and on real process groups, and compare rank by rank.",
        epilog="Exit status: 0 they agree; 1 they differ; 2 bad input; 3 the machine falls short.",
    )
    command = commands.add_parser(
        "exec",
        help="run any launcher or shell script, and emulate the ranks that it starts",
        usage="dryrank exec [OPTIONS] -- COMMAND...",
        description="Run a command for real, and emulate the ranks that it starts. The command "
        "decides their number; -n and --gpus set how many GPUs it sees.",
        epilog="Exit status: 0 as expected; 1 not so; 2 bad input, or no rank; 3 no verdict.",
    )
    _add_run_options(command, "the command and its arguments")
    each: argparse.ArgumentParser
    explore, replay = _add_explore(commands), _add_replay(commands)
    for each in (run, compare):
        _add_run_options(each)
    for each in (run, command, compare, replay):
        _add_hardware_options(each)
    for each in (run, command, replay):
        each.add_argument("--twice", action="store_true", help="fail unless two runs are the same")
        each.add_argument("--dumps", metavar="FOLDER", help="write Flight Recorder dumps there")
    compare.add_argument(
        "--varies",
        **_REPEATABLE,
        metavar="ASPECT",
        help="overlook stdout, values, error, status, operations or outcome; may repeat",
    )
    _add_import(commands)
    _add_report(commands)
    _add_fit(commands)
    scenarios = commands.add_parser(
        "scenarios",
        help="list the ready scenarios, or copy them",
        description="List the scenarios that come with dryrank, or copy them with their scripts.",
    )
    scenarios.add_argument(
        "names", nargs="*", metavar="NAME", help="a topic or a scenario; default: all"
    )
    scenarios.add_argument("--copy", metavar="FOLDER", help="copy them into this folder")
    commands.add_parser(
        "schema", help="print the JSON Schema of scenario files, for editors, or of result files"
    ).add_argument("kind", nargs="?", choices=["scenario", "result"], help="default: scenario")
    return parser, {"run": run, "compare": compare, "explore": explore}


def parse(argv: Sequence[str]) -> argparse.Namespace:
    """Words after a script or a module are its arguments. After a scenario, options still count."""
    parser, with_targets = _parsers()
    args = parser.parse_args(argv)
    args.argv = argv
    if args.command == "exec":
        args.scenarios, args.target = [], args.target[args.target[:1] == ["--"] :]
        if not args.target:
            raise InputError("name a command to run, as in `dryrank exec -- ./train.sh`")
    if args.command not in with_targets:
        return args
    from dryrank.inputs.targets import is_scenario_or_folder  # late, for a quick `--help`

    args.scenarios = []
    while True:
        words = args.target = args.target[1:] if args.target[:1] == ["--"] else args.target
        if not words or args.module or not is_scenario_or_folder(words[0]):
            break
        args.scenarios.append(words[0])
        with_targets[args.command].parse_args(words[1:], args)
    if args.scenarios and args.target:
        raise InputError(
            f"{args.target[0]}: expected a scenario or a folder; a script's arguments go in the "
            "scenario's `args`"
        )
    if not (args.scenarios or args.target):
        raise InputError(
            f"name a script or a scenario to run, as in `dryrank {args.command} -n 4 train.py`"
        )
    return args


def is_on_hardware(args: argparse.Namespace) -> bool:
    has_flag = args.command in ("run", "exec", "replay")
    return args.command == "compare" or (has_flag and bool(args.hardware))

"""torchrun's flags, so that `dryrank run` can take its place."""

from __future__ import annotations

import argparse
import os

from emulator.errors import InputError
from emulator.model.job import DEFAULT_MASTER_ADDR

# These say how real processes are started, found and logged, none of which happens here.
_IGNORED_OPTIONS = [
    "--rdzv-backend",
    "--rdzv-endpoint",
    "--rdzv-conf",
    "--monitor-interval",
    "--start-method",
    "--event-log-handler",
    "--log-dir",
    "--local-ranks-filter",
    "--duplicate-stdout-filters",
    "--duplicate-stderr-filters",
    "--node-rank",
    "--local-addr",
    "--logs-specs",
    "--numa-binding",
    "--signals-to-handle",
    "--shutdown-timeout",
    "--log-line-prefix-template",
    "--print-completion",
    "--exit-barrier-timeout",
]
_IGNORED_SWITCHES = ("--standalone", "--run-path", "--virtual-local-rank")


def _spellings(flag: str) -> list[str]:
    """torchrun takes each flag with hyphens or with underscores."""
    return list(dict.fromkeys([flag, "--" + flag[2:].replace("-", "_")]))


def add_torchrun_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("as torchrun", "Its other flags are accepted too.")
    hidden = argparse.SUPPRESS
    for flags, settings in (
        (["-n", "--nproc-per-node"], {"metavar": "N", "help": "ranks on each node"}),
        (["--nnodes"], {"metavar": "N", "help": "nodes, all of them emulated here"}),
        (["-m", "--module"], {"action": "store_true", "help": "TARGET is a module, as python -m"}),
        (["--master-addr"], {"default": DEFAULT_MASTER_ADDR, "help": hidden}),
        (["--master-port"], {"type": int, "help": hidden}),
        (
            ["--max-restarts"],
            {"metavar": "N", "type": int, "help": "start all ranks anew after a failure, N times"},
        ),
        (["--rdzv-id"], {"default": "none", "help": hidden}),
        (["--role"], {"default": "default", "help": hidden}),
        (["--no-python"], {"action": "store_true", "help": hidden}),
        (["-r", "--redirects"], {"help": hidden}),
        (["-t", "--tee"], {"help": hidden}),
        *(([flag], {"help": hidden}) for flag in _IGNORED_OPTIONS),
        *(([flag], {"action": "store_true", "help": hidden}) for flag in _IGNORED_SWITCHES),
    ):
        group.add_argument(*flags[:-1], *_spellings(flags[-1]), **settings)  # type: ignore[arg-type]


def ranks_per_node(text: str) -> int:
    if text in ("auto", "cpu"):
        return os.cpu_count() or 1
    if not (text.isdecimal() and int(text) > 0):
        raise InputError(f"--nproc-per-node takes a number from 1, 'cpu' or 'auto', not {text!r}")
    return int(text)


def node_count(text: str) -> int:
    """For an elastic range such as 1:4, returns the maximum."""
    bounds = text.split(":")
    numbers = [int(bound) for bound in bounds if bound.isdecimal()]
    if not len(bounds) == len(numbers) <= 2 or not 0 < numbers[0] <= numbers[-1]:
        raise InputError(f"--nnodes takes a number from 1 or a range such as 1:4, not {text!r}")
    return numbers[-1]

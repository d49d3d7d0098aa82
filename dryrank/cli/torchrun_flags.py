"""torchrun's flags, so that `dryrank run` can take its place."""

from __future__ import annotations

import argparse
import os
from collections.abc import Callable
from typing import Any

from emulator.errors import InputError
from emulator.model.active_nodes import NodeRange
from emulator.model.job import JobOptions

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


def add_torchrun_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("as torchrun", "Its other flags are accepted too.")

    def add(*flags: str, help: str = argparse.SUPPRESS, **settings: Any) -> None:
        """torchrun takes each long flag with hyphens or with underscores."""
        underscored = "--" + flags[-1][2:].replace("-", "_")
        group.add_argument(*dict.fromkeys([*flags, underscored]), help=help, **settings)

    add("-n", "--nproc-per-node", metavar="N", help="ranks on each node")
    add("--nnodes", metavar="N", help="nodes, all emulated here; MIN:MAX for an elastic job")
    add("-m", "--module", action="store_true", help="TARGET is a module, as python -m")
    add("--master-addr", default=JobOptions.master_addr)
    add("--master-port", type=int)
    add(
        "--max-restarts",
        metavar="N",
        type=int,
        help="start all ranks anew after a failure, N times",
    )
    add("--rdzv-id", default=JobOptions.run_id)
    add("--role", default=JobOptions.role)
    add("--no-python", action="store_true")
    add("-r", "--redirects")
    add("-t", "--tee")
    for flag in _IGNORED_OPTIONS:
        add(flag)
    for flag in _IGNORED_SWITCHES:
        add(flag, action="store_true")


def ranks_per_node(text: str, count_gpus: Callable[[], int]) -> int:
    if text in ("auto", "gpu") and (gpus := count_gpus()):
        return gpus
    if text == "gpu":
        raise InputError("--nproc-per-node gpu needs virtual GPUs: say how many, with --gpus")
    if text in ("auto", "cpu"):
        return os.cpu_count() or 1
    if not (text.isdecimal() and int(text) > 0):
        choices = "a number from 1, 'gpu', 'cpu' or 'auto'"
        raise InputError(f"--nproc-per-node takes {choices}, not {text!r}")
    return int(text)


def node_range(text: str) -> NodeRange:
    if (nodes := NodeRange.read(text)) is None:
        raise InputError(f"--nnodes takes a number from 1 or a range such as 1:4, not {text!r}")
    return nodes

"""From the parsed options to settings and trials."""

from __future__ import annotations

import argparse
import os

from dryrank.cli.torchrun_flags import node_count, ranks_per_node
from dryrank.inputs import options, trials
from dryrank.inputs.targets import find_module, find_script
from emulator.errors import InputError
from emulator.model.dates import read_start_time
from emulator.model.job import DEFAULT_MASTER_PORT
from emulator.model.units import to_seconds
from hwmode.settings import DEFAULT_DEADLINE, Hardware, torchrun_rank


def seconds(flag: str, text: str | None) -> float | None:
    if text is None:
        return None
    from emulator.scenario.values import duration

    try:
        return to_seconds(duration(text))
    except ValueError as error:
        raise InputError(f"{flag}: {error}") from None


def is_for_real(parsed: argparse.Namespace) -> bool:
    return parsed.command == "compare" or (
        parsed.command in ("run", "replay") and bool(parsed.hardware)
    )


def hardware_of(parsed: argparse.Namespace) -> Hardware | None:
    """The options for hardware are checked either way, so that one command line suits both."""
    deadline = seconds("--deadline", parsed.deadline)
    hardware = options.check_hardware(
        Hardware(
            DEFAULT_DEADLINE if deadline is None else deadline,
            parsed.time_scale,
            parsed.share_gpus,
            getattr(parsed, "master_port", None) or 0,
        )
    )
    return hardware if is_for_real(parsed) else None


def settings_of(parsed: argparse.Namespace) -> trials.Settings:
    if parsed.no_python:
        raise InputError("--no-python cannot be emulated: the target must be a Python program")
    if parsed.master_port is not None and not 0 < parsed.master_port < 1 << 16:
        raise InputError(f"--master-port must be from 1 to 65535, not {parsed.master_port}")
    nodes = None if parsed.nnodes is None else node_count(parsed.nnodes)
    world, cluster = None, None
    if parsed.cluster is not None:
        from emulator.scenario.cluster import read_cluster, shape

        cluster = read_cluster(parsed.cluster, "--cluster")
        nodes = nodes or (shape(cluster, 1)[0] if cluster.get("nodes") else None)
    if parsed.nproc_per_node is not None:
        world = (nodes or 1) * ranks_per_node(parsed.nproc_per_node)
    elif not parsed.scenarios and is_for_real(parsed) and torchrun_rank() is not None:
        world, nodes = (int(os.environ[name]) for name in ("WORLD_SIZE", "GROUP_WORLD_SIZE"))
    elif not parsed.scenarios and cluster is None:
        world = nodes or 1
    return trials.Settings(
        world=world,
        nodes=nodes,
        cluster=cluster,
        gpus=parsed.gpus,
        backend=parsed.backend and options.backend_named(parsed.backend),
        seed=parsed.seed,
        isolation=parsed.isolation,
        timeout=seconds("--timeout", parsed.timeout),
        teardown=parsed.teardown,
        spawns=parsed.spawns,
        max_restarts=parsed.max_restarts,
        faults=parsed.fault,
        fault_flag="--fault",
        silenced=options.silenced_codes(code for each in parsed.ignore for code in each.split(",")),
        of_the_job={
            "wall_limit": parsed.wall_limit,
            "outside_wait": parsed.outside_wait,
            "start_time": read_start_time(parsed.start_time),
            "hash_seeds": parsed.hash_seeds,
            "master_addr": parsed.master_addr,
            "master_port": parsed.master_port or DEFAULT_MASTER_PORT,
            "role": parsed.role,
            "run_id": parsed.rdzv_id,
        },
    )


def only_trial(parsed: argparse.Namespace, settings: trials.Settings) -> trials.Trial | None:
    """None where the targets make a suite."""
    if parsed.target:
        first, *args = parsed.target
        return trials.of_program(
            (find_module if parsed.module else find_script)(first, args), settings
        )
    if len(parsed.scenarios) > 1 or os.path.isdir(parsed.scenarios[0]):
        return None
    return trials.of_scenario(parsed.scenarios[0], settings)

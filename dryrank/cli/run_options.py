"""Turning the parsed command line into settings and trials."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING

from dryrank.cli.arguments import is_on_hardware
from dryrank.cli.torchrun_flags import node_range, ranks_per_node
from dryrank.inputs import options, trials
from dryrank.inputs.targets import find_command, find_module, find_script
from emulator.errors import InputError, MachineError
from emulator.model.dates import read_start_time
from emulator.model.job import DEFAULT_MASTER_PORT, JobOptions
from hwmode.settings import DEFAULT_DEADLINE, Hardware, torchrun_rank

if TYPE_CHECKING:
    from emulator.scenario.cluster import ClusterKeys


def comma_separated(values: Iterable[str]) -> list[str]:
    """Takes the values of an option that may repeat, each of which may be a list."""
    return [item for value in values for item in value.split(",")]


def hardware_of(args: argparse.Namespace) -> Hardware | None:
    """The options for hardware are checked either way, so that one command line suits both."""
    deadline = options.parse_seconds("--deadline", args.deadline)
    hardware = options.check_hardware(
        Hardware(
            DEFAULT_DEADLINE if deadline is None else deadline,
            args.time_scale,
            args.share_gpus,
            args.master_port or 0,
        )
    )
    return hardware if is_on_hardware(args) else None


def settings_of(args: argparse.Namespace) -> trials.RunSettings:
    if args.no_python and args.command != "exec":
        raise InputError("--no-python cannot be emulated: the target must be a Python program")
    if args.master_port is not None and not 0 < args.master_port < 1 << 16:
        raise InputError(f"--master-port must be from 1 to 65535, not {args.master_port}")
    min_nodes, nodes = (None, None) if args.nnodes is None else node_range(args.nnodes)
    world, cluster = None, None
    if args.cluster is not None:
        from emulator.scenario.cluster import read_cluster, shape

        cluster = read_cluster(args.cluster, "--cluster")
        nodes = nodes or (shape(cluster, 1)[0] if cluster.get("nodes") else None)
    if args.nproc_per_node is not None:
        per_node = ranks_per_node(args.nproc_per_node, lambda: _gpus_per_node(args, cluster))
        world = (nodes or 1) * per_node
    elif not args.scenarios and is_on_hardware(args) and torchrun_rank() is not None:
        world, nodes = (int(os.environ[name]) for name in ("WORLD_SIZE", "GROUP_WORLD_SIZE"))
    elif not args.scenarios and cluster is None and args.command != "exec":
        world = nodes or 1
    return trials.RunSettings(
        world=world,
        nodes=nodes,
        min_nodes=min_nodes,
        cluster=cluster,
        gpus=args.gpus,
        gpu_memory=options.parse_memory("--gpu-memory", args.gpu_memory),
        backend=args.backend and options.backend_named(args.backend),
        seed=args.seed,
        isolation=args.isolation,
        timeout=options.parse_seconds("--timeout", args.timeout),
        teardown=args.teardown,
        spawns=args.spawns,
        max_restarts=args.max_restarts,
        data=args.data,
        max_steps=args.max_steps,
        faults=args.fault,
        fault_flag="--fault",
        silenced=options.silenced_codes(comma_separated(args.ignore)),
        job_options=JobOptions(
            wall_limit=args.wall_limit,
            outside_wait=args.outside_wait,
            start_time=read_start_time(args.start_time),
            hash_seeds=args.hash_seeds,
            master_addr=args.master_addr,
            master_port=args.master_port or DEFAULT_MASTER_PORT,
            role=args.role,
            run_id=args.rdzv_id,
        ),
    )


def _gpus_per_node(args: argparse.Namespace, cluster: ClusterKeys | None) -> int:
    """Returns this machine's on hardware, and otherwise the virtual ones that were asked for."""
    if is_on_hardware(args):
        from hwmode.launch.worker_pool import count_gpus_here

        if not (gpus := count_gpus_here()) and args.nproc_per_node == "gpu":
            raise MachineError("--nproc-per-node gpu needs a GPU, and this machine has none")
        return gpus
    if args.gpus is not None:
        options.check_gpus(args.gpus)
        return int(args.gpus)
    from emulator.scenario.cluster import shape

    return shape(cluster, 1)[1] if cluster else 0


def only_trial(args: argparse.Namespace, settings: trials.RunSettings) -> trials.Trial | None:
    """Returns None if the targets make a suite."""
    if args.command == "exec":
        words = [sys.executable, "-m", *args.target] if args.module else args.target
        return trials.trial_of_command(find_command(words), settings)
    if args.target:
        find = find_module if args.module else find_script
        return trials.trial_of_program(find(args.target[0], args.target[1:]), settings)
    if len(args.scenarios) > 1 or os.path.isdir(args.scenarios[0]):
        return None
    return trials.trial_of_scenario(args.scenarios[0], settings)

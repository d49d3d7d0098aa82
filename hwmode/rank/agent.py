"""torch's own elastic agent, for a run that may restart. It serves the run's store."""

from __future__ import annotations

import logging
import os
import traceback
from collections.abc import Callable
from typing import NoReturn

import torch.distributed as dist
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
from torch.distributed.launcher.api import LaunchConfig, elastic_launch
from torch.numa.binding import AffinityMode, NumaOptions

from emulator.hosts.process.child import die_with_parent
from emulator.model.job import MONITOR_INTERVAL
from emulator.model.units import to_seconds
from hwmode import protocol


def launch_config(spec: protocol.AgentSpec, endpoint: str) -> LaunchConfig:
    config = LaunchConfig(
        min_nodes=1,
        max_nodes=1,
        nproc_per_node=spec.world,
        logs_specs=DefaultLogsSpecs(os.devnull),
        run_id=spec.run_id,
        rdzv_backend="static",
        rdzv_endpoint=endpoint,
        rdzv_configs={"rank": 0},
        max_restarts=spec.max_restarts,
        monitor_interval=to_seconds(MONITOR_INTERVAL),
        start_method="fork",
        # To choose a default, torch would initialise CUDA, which no fork could then use.
        numa_options=NumaOptions(AffinityMode.NODE),
    )
    config.numa_options = None
    return config


def run_agent(
    spec: protocol.AgentSpec, host: str, port: int, fd: int, work: Callable[[str], None]
) -> NoReturn:
    """Acts as torchrun with its default rendezvous, but forks the workers, which saves seconds."""

    def worker() -> None:
        logging.disable(logging.NOTSET)
        work(spec.coordinator)

    try:
        die_with_parent()
        logging.disable()  # nobody reads the log, and torch's formatter takes seconds to import
        # The agent's store shares this server, which listens on `host` alone.
        server = dist.TCPStore(host, port, None, True, multi_tenant=True, master_listen_fd=fd)
        elastic_launch(launch_config(spec, f"{host}:{server.port}"), worker)()
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(0)

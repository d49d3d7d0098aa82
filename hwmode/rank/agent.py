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

from emulator.hosts.process.child import die_with_parent
from emulator.model.job import MONITOR_INTERVAL
from emulator.model.units import to_seconds
from hwmode import protocol


def be_the_agent(
    plan: protocol.AgentSpec, host: str, port: int, fd: int, work: Callable[[str], None]
) -> NoReturn:
    """As torchrun with its default rendezvous, but it forks its workers, which saves seconds."""

    def worker() -> None:
        logging.disable(logging.NOTSET)
        work(plan.coordinator)

    try:
        die_with_parent()
        logging.disable()  # nobody reads it, and torch's formatter takes seconds to import
        # The agent's store shares this server, which listens on `host` alone.
        server = dist.TCPStore(host, port, None, True, multi_tenant=True, master_listen_fd=fd)
        config = LaunchConfig(
            min_nodes=1,
            max_nodes=1,
            nproc_per_node=plan.world,
            logs_specs=DefaultLogsSpecs(os.devnull),
            run_id=plan.run_id,
            rdzv_backend="static",
            rdzv_endpoint=f"{host}:{server.port}",
            rdzv_configs={"rank": 0},
            max_restarts=plan.max_restarts,
            monitor_interval=to_seconds(MONITOR_INTERVAL),
            start_method="fork",
        )
        elastic_launch(config, worker)()
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(0)

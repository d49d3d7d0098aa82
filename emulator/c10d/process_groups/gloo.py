"""The stand-in for `ProcessGroupGloo`."""

from __future__ import annotations

from datetime import timedelta
from typing import Any, ClassVar

import torch
import torch.distributed as dist

from emulator.backends.gloo.caller import POLICY
from emulator.c10d.process_groups.generic import CpuBackend
from emulator.runtime.current_rank import own_rank


class ProcessGroupGloo(CpuBackend):
    real: ClassVar[Any] = torch._C._distributed_c10d.ProcessGroupGloo
    policy = POLICY
    _Options = real._Options
    supports_splitting = True

    def __init__(
        self,
        store: dist.Store,
        rank: int,
        size: int,
        timeout: Any = dist.default_pg_timeout,
        options: Any = None,
        enable_reconfigure: bool = False,
        **newer_options: object,
    ) -> None:
        """The fourth argument is a timeout, or options that hold one."""
        if enable_reconfigure:
            own_rank("creating a process group").refuse("a group with enable_reconfigure")
        if not isinstance(options or timeout, timedelta):
            options = options or timeout
            timeout = options._timeout
        if not 0 <= rank < size:
            raise RuntimeError(f"rank < size. {rank} vs {size}")
        super().__init__(self.policy, store, rank, size, timeout)
        self.options._threads = getattr(options, "_threads", self.options._threads)

    @staticmethod
    def create_device(*args: object, **kwargs: object) -> Any:
        """Options take nothing but a real device. No connection is made through it."""
        return ProcessGroupGloo.real.create_device(hostname="127.0.0.1")

    create_default_device = create_device

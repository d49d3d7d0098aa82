"""The stand-in for `ProcessGroupUCC`."""

from __future__ import annotations

import torch
import torch.distributed as dist

from emulator.backends.ucc.caller import POLICY
from emulator.c10d.backend_interface import WithoutOptionalMethods
from emulator.c10d.process_groups.generic import StreamBackend
from emulator.c10d.timeouts import Timeout, as_timedelta


class ProcessGroupUCC(WithoutOptionalMethods, StreamBackend):
    real = getattr(torch._C._distributed_c10d, "ProcessGroupUCC", None)
    policy = POLICY

    def __init__(
        self, store: dist.Store, rank: int, size: int, timeout: Timeout = dist.default_pg_timeout
    ) -> None:
        super().__init__(self.policy, store, rank, size, as_timedelta(timeout))

"""The stand-in for `ProcessGroupUCC`."""

from __future__ import annotations

from datetime import timedelta

import torch
import torch.distributed as dist

from emulator.backends.ucc.caller import POLICY
from emulator.c10d.process_groups.generic import StreamBackend


class ProcessGroupUCC(StreamBackend):
    real = getattr(torch._C._distributed_c10d, "ProcessGroupUCC", None)
    policy = POLICY

    def __init__(
        self, store: dist.Store, rank: int, size: int, timeout: timedelta = dist.default_pg_timeout
    ) -> None:
        super().__init__(self.policy, store, rank, size, timeout)

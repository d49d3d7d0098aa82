"""The settings that only a run on hardware has."""

from __future__ import annotations

import os
from dataclasses import dataclass

DEFAULT_DEADLINE = 600.0
LOOPBACK = "127.0.0.1"
LOOPBACK_INTERFACE = "lo0" if os.uname().sysname == "Darwin" else "lo"


@dataclass(frozen=True)
class Hardware:
    deadline: float = DEFAULT_DEADLINE  # in real seconds, from when all ranks are ready
    time_scale: float | None = None  # None leaves it to the scenario
    share_gpus: bool = False
    port: int = 0  # for MASTER_PORT; 0 takes a free one

    @property
    def scale(self) -> float:
        return self.time_scale or 1


def torchrun_rank() -> int | None:
    """This process's rank, if torchrun started it."""
    rank = os.environ.get("RANK", "")
    return int(rank) if rank.isdecimal() and "TORCHELASTIC_RUN_ID" in os.environ else None

"""The factor of PREMUL_SUM, which is noted on its way in because a kernel cannot read it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from emulator.runtime.current_rank import driving
from emulator.runtime.patches import Patches
from emulator.runtime.rank import Rank

_REDUCING_METHODS = [
    name
    for name in vars(dist.ProcessGroup)
    if name.startswith(("allreduce", "reduce", "_reduce_scatter_base"))
]


class PremulFactor:
    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self.op: Any = None  # the ReduceOp of the latest call from Python

    def read(self) -> float | torch.Tensor:
        if self.op is None:
            self._rank.refuse("PREMUL_SUM from C++, whose factor is out of reach")
        factor: float | torch.Tensor = self.op.__getstate__()[1]
        return factor.detach().reshape(()) if isinstance(factor, torch.Tensor) else factor


def _note_the_op(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if (rank := driving()) and rank.job.gpus:
        ops = (
            getattr(value, "reduceOp", value)
            for value in (*args, *kwargs.values())
            if not isinstance(value, torch.Tensor)
        )
        rank.part(PremulFactor).op = next((op for op in ops if type(op) is dist.ReduceOp), None)
    return method(*args, **kwargs)


def install(patches: Patches) -> None:
    for name in _REDUCING_METHODS:
        patches.wrap(dist.ProcessGroup, name, _note_the_op)

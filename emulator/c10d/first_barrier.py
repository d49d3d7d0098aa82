"""The GPU of a barrier that is a group's first call, where dryrank has made the default group.

NCCL would guess it from the rank's number, and a function cannot pass that group a `device_id`.
Nor does dryrank pass one: it would connect at once, make `new_group` split the default group, put
messages on the group's communicator, and refuse tensors on other GPUs.
"""

from __future__ import annotations

import dataclasses

import torch.distributed as dist

from emulator.c10d import torch_groups
from emulator.model.calls import CallSpec
from emulator.runtime.rank_base import RankBase, any_rank


class AssignedGpu:
    """The GPU that dryrank made current before it called the rank's function."""

    def __init__(self, rank: RankBase) -> None:
        self.index: int | None = None


def on_the_assigned_gpu(barrier: CallSpec, group: dist.ProcessGroup) -> CallSpec:
    """Replaces only NCCL's last resort. A group that has been used stays on its GPU."""
    rank, state = any_rank(), torch_groups.state_of(group)
    if rank is None or state is None or (gpu := rank.part(AssignedGpu).index) is None:
        return barrier
    if barrier.device_ids or group.bound_device_id or state.collectives or state.messages:
        return barrier
    return dataclasses.replace(barrier, device_ids=(gpu,))

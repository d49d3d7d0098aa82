"""Rank 0 builds the dataset index (a sleep stands in for the work) while the
others wait; then the index is shared and each rank takes its slice.
"""

import os
import time
from datetime import timedelta

import torch
import torch.distributed as dist

FIXED = os.environ.get("FIXED") == "1"
TIMEOUT = timedelta(seconds=float(os.environ.get("CASE_TIMEOUT", "600")))
PREP_SECONDS = 1.5 * TIMEOUT.total_seconds()


def build_index():
    time.sleep(PREP_SECONDS)
    return torch.arange(12)


dist.init_process_group("gloo", timeout=TIMEOUT)
rank, world = dist.get_rank(), dist.get_world_size()
waiting_room = dist.new_group(timeout=10 * TIMEOUT) if FIXED else None

index = build_index() if rank == 0 else torch.zeros(12, dtype=torch.int64)
dist.barrier(group=waiting_room)
dist.broadcast(index, src=0)
print(f"rank {rank}: slice={index[rank::world].tolist()}")
dist.destroy_process_group()

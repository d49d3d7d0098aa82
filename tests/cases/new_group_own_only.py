"""Rank 0 picks a pairing of the four ranks and shares it.
Each pair then sums a value inside a process group of its own.
"""

import os
from datetime import timedelta

import torch
import torch.distributed as dist

FIXED = os.environ.get("FIXED") == "1"
TIMEOUT = timedelta(seconds=float(os.environ.get("CASE_TIMEOUT", "600")))

dist.init_process_group("gloo", timeout=TIMEOUT)
rank, world = dist.get_rank(), dist.get_world_size()

pairing = torch.zeros(2, 2, dtype=torch.int64)
if rank == 0:
    pairing = torch.tensor([[0, 2], [1, 3]])
dist.broadcast(pairing, src=0)

for members in pairing.tolist():
    if FIXED or rank in members:
        group = dist.new_group(members, timeout=TIMEOUT)
        if rank in members:
            my_group = group

value = torch.tensor([10.0**rank])
dist.all_reduce(value, group=my_group)
dist.barrier()
print(f"rank {rank}: pair_sum={int(value)}")
dist.destroy_process_group()

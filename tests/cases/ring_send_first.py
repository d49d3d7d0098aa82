"""Passes blocks of data around a ring of ranks with point-to-point calls,
until every rank has added up the blocks of all the others.
"""

import os
from datetime import timedelta

import torch
import torch.distributed as dist

FIXED = os.environ.get("FIXED") == "1"
TIMEOUT = timedelta(seconds=float(os.environ.get("CASE_TIMEOUT", "600")))

dist.init_process_group("gloo", timeout=TIMEOUT)
rank, world = dist.get_rank(), dist.get_world_size()
right, left = (rank + 1) % world, (rank - 1) % world

block = torch.full((1 << 22,), rank + 1.0)
total = block.clone()
for _ in range(world - 1):
    incoming = torch.empty_like(block)
    if FIXED and rank == 0:
        dist.recv(incoming, src=left)
        dist.send(block, dst=right)
    else:
        dist.send(block, dst=right)
        dist.recv(incoming, src=left)
    total += incoming
    block = incoming

dist.barrier()
print(f"rank {rank}: total={total[0].item()}")
dist.destroy_process_group()

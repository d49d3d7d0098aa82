"""Data-parallel gradient descent written by hand: gradients go into one flat
buffer, are summed asynchronously, averaged and applied.
"""

import os
from datetime import timedelta

import torch
import torch.distributed as dist

FIXED = os.environ.get("FIXED") == "1"
TIMEOUT = timedelta(seconds=float(os.environ.get("CASE_TIMEOUT", "600")))

dist.init_process_group("gloo", timeout=TIMEOUT)
rank, world = dist.get_rank(), dist.get_world_size()
weights = torch.zeros(1024)
target = torch.full((1024,), 2.0 + 4 * rank)

for _ in range(4):
    flat = weights - target
    work = dist.all_reduce(flat, async_op=True)
    if FIXED:
        work.wait()
    flat /= world
    weights -= 0.5 * flat

dist.barrier()
print(f"rank {rank}: weight={weights.mean().item():.4f}")
dist.destroy_process_group()

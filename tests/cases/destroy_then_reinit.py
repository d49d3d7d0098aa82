"""Uses a short-lived process group to count the samples in the dataset,
tears it down, and starts a second one for the training phase.
"""

import os
from datetime import timedelta

import torch
import torch.distributed as dist

FIXED = os.environ.get("FIXED") == "1"
TIMEOUT = timedelta(seconds=float(os.environ.get("CASE_TIMEOUT", "600")))


def start(phase):
    if FIXED:
        store, rank, world = next(dist.rendezvous("env://", timeout=TIMEOUT))
        store = dist.PrefixStore(phase, store)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=world, timeout=TIMEOUT)
    else:
        dist.init_process_group("gloo", timeout=TIMEOUT)
    return dist.get_rank()


rank = start("count")
samples = torch.tensor([100 + rank])
dist.all_reduce(samples)
dist.destroy_process_group()

rank = start("train")
loss = torch.tensor([rank + 0.5])
dist.all_reduce(loss)
print(f"rank {rank}: samples={samples.item()} loss_sum={loss.item()}")
dist.destroy_process_group()

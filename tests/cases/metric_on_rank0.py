"""Averages a parameter over the ranks, then rank 0 scores a held-out set
with a small accuracy class that can pool its counts across processes.
"""

import os
from datetime import timedelta

import torch
import torch.distributed as dist

FIXED = os.environ.get("FIXED") == "1"
TIMEOUT = timedelta(seconds=float(os.environ.get("CASE_TIMEOUT", "600")))


class HitRate:
    def __init__(self, pooled):
        self.pooled = pooled
        self.counts = torch.zeros(2)

    def add(self, guess, truth):
        self.counts += torch.tensor([(guess == truth).sum().item(), truth.numel()])

    def result(self):
        parts = [self.counts]
        if self.pooled:
            parts = [torch.zeros(2) for _ in range(dist.get_world_size())]
            dist.all_gather(parts, self.counts)
        hits, seen = torch.stack(parts).sum(0).tolist()
        return hits / seen


dist.init_process_group("gloo", timeout=TIMEOUT)
rank, world = dist.get_rank(), dist.get_world_size()
cutoff = torch.tensor([rank + 2.0])
dist.all_reduce(cutoff)
cutoff /= world

score = None
if rank == 0:
    metric = HitRate(pooled=not FIXED)
    samples = torch.arange(8.0)
    metric.add(samples > cutoff, samples > 4)
    score = metric.result()
print(f"rank {rank}: cutoff={cutoff.item()} score={score}")
dist.destroy_process_group()

"""Collects several running statistics of different sizes on each rank,
notes which ones have changed, and sums those over the ranks.
"""

import os
from datetime import timedelta

import torch
import torch.distributed as dist

FIXED = os.environ.get("FIXED") == "1"
TIMEOUT = timedelta(seconds=float(os.environ.get("CASE_TIMEOUT", "600")))

dist.init_process_group("gloo", timeout=TIMEOUT)
rank, world = dist.get_rank(), dist.get_world_size()

names = ["count", "mean", "variance", "minima", "maxima", "histogram", "covariance", "spectrum"]
stats = {name: torch.zeros(4 * (i + 1)) for i, name in enumerate(names)}
changed = set()
for i, name in enumerate(names):
    stats[name] += (i + 1) * (rank + 1)
    changed.add(name)

for name in sorted(changed) if FIXED else changed:
    dist.all_reduce(stats[name])

print(f"rank {rank}: sums={[int(stats[name][0]) for name in names]}")
dist.destroy_process_group()

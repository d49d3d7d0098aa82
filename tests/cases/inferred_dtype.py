"""Each rank scores the labelled samples in its shard.
Sums and counts are then reduced to give the mean score over all ranks.
"""

import os
from datetime import timedelta

import torch
import torch.distributed as dist

FIXED = os.environ.get("FIXED") == "1"
TIMEOUT = timedelta(seconds=float(os.environ.get("CASE_TIMEOUT", "600")))

dist.init_process_group("gloo", timeout=TIMEOUT)
rank, world = dist.get_rank(), dist.get_world_size()

shards = [
    [("a", 0.5), ("b", 1.0)],
    [("c", 0.25), (None, 0.0), ("d", 0.75)],
    [(None, 0.0), (None, 0.0)],
]
scores = [score for label, score in shards[rank % 3] if label is not None]

tally = torch.tensor([sum(scores), len(scores)], dtype=torch.float32 if FIXED else None)
dist.all_reduce(tally)
print(f"rank {rank}: mean={(tally[0] / tally[1]).item():.3f}")
dist.destroy_process_group()

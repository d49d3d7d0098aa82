"""Sets up one process per accelerator on a four-accelerator host (the count is
simulated), then averages one number over the processes.
"""

import os
from datetime import timedelta

import torch
import torch.distributed as dist

FIXED = os.environ.get("FIXED") == "1"
TIMEOUT = timedelta(seconds=float(os.environ.get("CASE_TIMEOUT", "600")))


def devices_on_host():
    return 4


rank = int(os.environ["LOCAL_RANK"])
world = int(os.environ["WORLD_SIZE"]) if FIXED else devices_on_host()
dist.init_process_group("gloo", rank=rank, world_size=world, timeout=TIMEOUT)

loss = torch.tensor([rank + 1.0])
dist.all_reduce(loss)
print(f"rank {rank}: mean_loss={loss.item() / world}")
dist.destroy_process_group()

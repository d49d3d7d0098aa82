"""Workers send one figure per round to rank 0, which takes the messages
as they come and adds up a total for each round.
"""

import os
from datetime import timedelta

import torch
import torch.distributed as dist

FIXED = os.environ.get("FIXED") == "1"
TIMEOUT = timedelta(seconds=float(os.environ.get("CASE_TIMEOUT", "600")))
ROUNDS = 3

dist.init_process_group("gloo", timeout=TIMEOUT)
rank, world = dist.get_rank(), dist.get_world_size()

figures = []
for round_number in range(ROUNDS):
    if rank == 0:
        total, message = 0, torch.zeros(1)
        for worker in range(1, world):
            dist.recv(message, src=worker if FIXED else None)
            total += int(message)
        figures.append(total)
    else:
        figures.append((round_number + 1) * 10**rank)
        dist.send(torch.tensor([float(figures[-1])]), dst=0)

dist.barrier()
print(f"rank {rank}: figures={figures}")
dist.destroy_process_group()

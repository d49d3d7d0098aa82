"""Trains with DDP and gradient accumulation over three micro-batches,
using no_sync() so that there is one gradient exchange per optimizer step.
"""

import contextlib
import os
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

FIXED = os.environ.get("FIXED") == "1"
TIMEOUT = timedelta(seconds=float(os.environ.get("CASE_TIMEOUT", "600")))
WINDOW = 3

dist.init_process_group("gloo", timeout=TIMEOUT)
rank, world = dist.get_rank(), dist.get_world_size()
net = nn.Linear(1, 1, bias=False)
nn.init.zeros_(net.weight)
model = DistributedDataParallel(net)
opt = torch.optim.SGD(model.parameters(), lr=0.125)
x, target = torch.ones(2, 1), torch.full((2, 1), 1.0 + 2 * rank)

for index in range(2 * WINDOW):
    position = index % WINDOW
    exchange = position == (WINDOW - 1 if FIXED else 0)
    with contextlib.nullcontext() if exchange else model.no_sync():
        nn.functional.mse_loss(model(x), target).backward()
    if position == WINDOW - 1:
        opt.step()
        opt.zero_grad()

dist.barrier()
print(f"rank {rank}: weight={net.weight.item():.4f}")
dist.destroy_process_group()

"""Fits a linear model with DDP for one epoch.
Ten batches are dealt out to the ranks in turn.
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

dist.init_process_group("gloo", timeout=TIMEOUT)
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
model = DistributedDataParallel(nn.Linear(4, 1))
opt = torch.optim.SGD(model.parameters(), lr=0.05)
batches = [(torch.randn(8, 4), torch.randn(8, 1)) for _ in range(10)]
mine = batches[rank::world]

with model.join() if FIXED else contextlib.nullcontext():
    for x, y in mine:
        opt.zero_grad()
        loss = nn.functional.mse_loss(model(x), y)
        loss.backward()
        opt.step()

dist.barrier()
print(f"rank {rank}: batches={len(mine)} weight_sum={model.module.weight.sum().item():.3f}")
dist.destroy_process_group()

"""A DDP script that spends most of its time in forward and backward passes, unless `--small`."""

import sys

import torch
import torch.distributed as dist
from torch import nn

STEPS, BATCH, LENGTH, WIDTH = (5, 2, 8, 16) if "--small" in sys.argv else (30, 8, 128, 256)

dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
layer = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0, batch_first=True)
model = nn.parallel.DistributedDataParallel(nn.TransformerEncoder(layer, 4))
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(STEPS):
    inputs = torch.randn(BATCH, LENGTH, WIDTH)
    loss = (model(inputs) - inputs.flip(1)).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"loss {loss.item():.4f}")
print("total", sum(parameter.sum().item() for parameter in model.parameters()))
dist.destroy_process_group()

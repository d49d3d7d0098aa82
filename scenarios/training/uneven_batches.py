"""One epoch of DDP that hangs: 15 batches do not divide among 4 ranks."""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()

torch.manual_seed(0)
model = DistributedDataParallel(nn.Linear(8, 8))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
batches = torch.randn(15, 32, 8)

for batch in batches[rank::world]:
    optimizer.zero_grad()
    loss = nn.functional.mse_loss(model(batch), batch)
    loss.backward()
    optimizer.step()

print(f"rank {rank}: loss {loss.item():.3f}")
dist.destroy_process_group()

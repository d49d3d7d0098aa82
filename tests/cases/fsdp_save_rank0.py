"""Trains a fully sharded two-layer model for two steps.
Rank 0 then serialises a complete, unsharded checkpoint.
"""

import io
import os
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

FIXED = os.environ.get("FIXED") == "1"
TIMEOUT = timedelta(seconds=float(os.environ.get("CASE_TIMEOUT", "600")))

dist.init_process_group("gloo", timeout=TIMEOUT)
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
mesh = init_device_mesh("cpu", (world,))
model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 2))
for part in (model[0], model[1], model):
    fully_shard(part, mesh=mesh)
opt = torch.optim.SGD(model.parameters(), lr=0.05)

for x in torch.randn(world, 2, 8, 4)[rank]:
    opt.zero_grad()
    loss = model(x).square().mean()
    loss.backward()
    opt.step()

saved = 0
if rank == 0 or FIXED:
    state = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    if rank == 0:
        torch.save(state, io.BytesIO())
        saved = sum(t.numel() for t in state.values())
dist.barrier()
print(f"rank {rank}: loss={loss.item():.3f} saved_values={saved}")
dist.destroy_process_group()

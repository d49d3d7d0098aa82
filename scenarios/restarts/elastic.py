"""A small DDP job whose steps do not depend on how many ranks share them."""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

BATCH = 12  # of all ranks together

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=4)
parser.add_argument("--folder", type=Path, default=os.environ.get("DRYRANK_SCRATCH", "."))
options = parser.parse_args()
checkpoint = options.folder / "checkpoint.pt"

# With TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1, each attempt has a store with no old keys.
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
device = f"cuda:{os.environ['LOCAL_RANK']}" if dist.get_backend() == "nccl" else "cpu"

torch.manual_seed(0)
model = DistributedDataParallel(torch.nn.Linear(3, 1, bias=False).to(device))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
first = 0
if checkpoint.exists():
    saved = torch.load(checkpoint, map_location="cpu")
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    first = saved["step"]

print(f"rank {rank} of {world} starts at step {first}")
for step in range(first, options.steps):
    torch.manual_seed(step)
    inputs = torch.randn(BATCH, 3)[rank::world].to(device)
    optimizer.zero_grad()
    loss = (model(inputs) - inputs.sum(1, keepdim=True)).square().sum() / BATCH
    (loss * world).backward()  # DDP divides by the number of ranks
    optimizer.step()
    if rank == 0:
        state = {"step": step + 1, "model": model.state_dict(), "optimizer": optimizer.state_dict()}
        torch.save(state, draft := checkpoint.with_suffix(".draft"))
        draft.replace(checkpoint)
    dist.barrier()
print("weights:", *(f"{weight:.3f}" for weight in model.module.weight.flatten().tolist()))
dist.destroy_process_group()

"""A small DDP job that saves a checkpoint after each step, and resumes from it."""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=5)
parser.add_argument("--folder", type=Path, default=os.environ.get("DRYRANK_SCRATCH", "."))
parser.add_argument("--in-two-parts", action="store_true", help="save in a way that can tear")
options = parser.parse_args()
first_file, second_file = options.folder / "checkpoint.pt", options.folder / "optimizer.pt"


def save(file, **parts):
    if rank == 0:
        torch.save(parts, draft := file.with_suffix(".draft"))
        draft.replace(file)
    dist.barrier()


def load(file):
    return torch.load(file, map_location="cpu") if file.exists() else {}


# torchrun's store outlives a restart, so each attempt needs keys of its own.
store, rank, world = next(dist.rendezvous("env://"))
store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
dist.init_process_group("gloo", store=store, rank=rank, world_size=world)
device = f"cuda:{os.environ['LOCAL_RANK']}" if dist.get_backend() == "nccl" else "cpu"

torch.manual_seed(0)
model = DistributedDataParallel(torch.nn.Linear(3, 1, bias=False).to(device))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
saved = load(first_file) | load(second_file)
for name, part in {"model": model, "optimizer": optimizer}.items():
    if name in saved:
        part.load_state_dict(saved[name])

print(f"rank {rank} starts at step {saved.get('step', 0)}")
for step in range(saved.get("step", 0), options.steps):
    torch.manual_seed(step * world + rank)
    inputs = torch.randn(16, 3).to(device)
    optimizer.zero_grad()
    (model(inputs) - inputs.sum(1, keepdim=True)).square().mean().backward()
    optimizer.step()
    if options.in_two_parts:
        save(first_file, step=step + 1, model=model.state_dict())
        save(second_file, optimizer=optimizer.state_dict())
    else:
        save(first_file, step=step + 1, model=model.state_dict(), optimizer=optimizer.state_dict())
print("weights:", *model.module.weight.flatten().tolist())
dist.destroy_process_group()

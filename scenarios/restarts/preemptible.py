"""A small DDP job that saves a checkpoint only when it is told that it is about to be killed."""

import argparse
import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=4)
parser.add_argument("--folder", type=Path, default=os.environ.get("DRYRANK_SCRATCH", "."))
parser.add_argument("--tell-nobody", action="store_true", help="leave without the other ranks")
options = parser.parse_args()
checkpoint, signals = options.folder / "checkpoint.pt", []
signal.signal(signal.SIGTERM, lambda number, frame: signals.append(number))


def is_time_to_leave():
    """Only one rank may have got the signal, and all must stop at the same step."""
    votes = torch.tensor([len(signals)], device=device)
    if not options.tell_nobody:
        dist.all_reduce(votes)
    return bool(votes)


def save_and_leave(step):
    if rank == 0:
        draft = checkpoint.with_suffix(".draft")
        torch.save({"step": step, "model": model.state_dict()}, draft)
        draft.replace(checkpoint)
    dist.barrier()
    sys.exit(128 + signal.SIGTERM)  # torchrun restarts only ranks that fail


# torchrun's store outlives a restart, so each attempt needs keys of its own.
store, rank, world = next(dist.rendezvous("env://"))
store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
dist.init_process_group("gloo", store=store, rank=rank, world_size=world)
device = f"cuda:{os.environ['LOCAL_RANK']}" if dist.get_backend() == "nccl" else "cpu"

torch.manual_seed(0)
model = DistributedDataParallel(torch.nn.Linear(3, 1, bias=False).to(device))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
first = 0
if checkpoint.exists():
    saved = torch.load(checkpoint, map_location="cpu")
    model.load_state_dict(saved["model"])
    first = saved["step"]

for step in range(first, options.steps):
    if is_time_to_leave():
        save_and_leave(step)
    torch.manual_seed(step * world + rank)
    inputs = torch.randn(16, 3).to(device)
    optimizer.zero_grad()
    (model(inputs) - inputs.sum(1, keepdim=True)).square().mean().backward()
    optimizer.step()
    print("step", step)
print("weights:", *model.module.weight.flatten().tolist())
dist.destroy_process_group()

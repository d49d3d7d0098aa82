"""Trains under nvidia-resiliency-ext's in-process restart, and resumes from a checkpoint."""

import json
import os
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from nvidia_resiliency_ext import inprocess

STEPS = 6

folder, first_rank = Path(sys.argv[1]), int(os.environ["RANK"])
checkpoint = folder / "checkpoint.pt"


@inprocess.Wrapper(store_kwargs={"host_name": "127.0.0.1", "port": 29700})
def train(call: inprocess.CallWrapper = None):
    rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    store = dist.TCPStore("127.0.0.1", 29701 + call.iteration, world, is_master=rank == 0)
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=world, timeout=timedelta(seconds=10)
    )
    first, weights = torch.load(checkpoint) if checkpoint.exists() else (0, torch.zeros(1))
    for step in range(first, STEPS):
        if "fail" in sys.argv and (step, rank, call.iteration) == (3, 1, 0):
            raise RuntimeError("a fault of the program's own, for real Gloo")
        dist.all_reduce(gradient := weights - (rank + 1))
        weights -= 0.1 * gradient
        if rank == 0:
            with call.atomic():
                torch.save((step + 1, weights), checkpoint)
    dist.destroy_process_group()
    return {"restarts": call.iteration, "first": first, "world": world, "weights": weights.item()}


(folder / f"rank{first_rank}.json").write_text(json.dumps(train()))

"""Rank 1 looks for a key that rank 0 sets at about the same time."""

import os

import torch
import torch.distributed as dist

torch.cuda.set_device(rank := int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
store = dist.distributed_c10d._get_default_store()
for _ in range(3):
    dist.all_reduce(total := torch.ones(1).cuda())
    total.item()
if rank == 0:
    store.set("ready", "1")
else:
    assert store.check(["ready"])
dist.barrier()

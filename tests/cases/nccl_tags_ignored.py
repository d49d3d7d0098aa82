"""Rank 0 hands a key cache and a value cache to rank 1 with non-blocking
point-to-point calls, using a different tag for each tensor.
"""

import os
from datetime import timedelta

import torch
import torch.distributed as dist

FIXED = os.environ.get("FIXED") == "1"
TIMEOUT = timedelta(seconds=float(os.environ.get("CASE_TIMEOUT", "600")))
BACKEND = os.environ.get("CASE_BACKEND", "nccl")
TAGS = {"keys": 11, "values": 12}

device = torch.device("cpu")
if BACKEND == "nccl":
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
dist.init_process_group(BACKEND, timeout=TIMEOUT)
rank = dist.get_rank()
cache = {name: torch.zeros(64, 16, device=device) for name in TAGS}

if rank == 0:
    cache["keys"] += 3
    cache["values"] += 7
    works = [dist.isend(cache[name], dst=1, tag=TAGS[name]) for name in ("keys", "values")]
else:
    order = ("keys", "values") if FIXED else ("values", "keys")
    works = [dist.irecv(cache[name], src=0, tag=TAGS[name]) for name in order]
for work in works:
    work.wait()

dist.barrier()
print(f"rank {rank}: keys={cache['keys'].mean().item()} values={cache['values'].mean().item()}")
dist.destroy_process_group()

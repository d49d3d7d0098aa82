"""Reduces gradients on a side stream through two buckets that take turns,
so that one can be filled while the other is on the wire.
"""

import os

import torch
import torch.distributed as dist

FIXED = os.environ.get("FIXED") == "1"

device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
torch.cuda.set_device(device)
dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()

main, reducer = torch.cuda.current_stream(), torch.cuda.Stream()
buckets = [torch.zeros(1024, device=device) for _ in range(2)]
reduced = torch.zeros(6, 1024, device=device)
for layer in range(6):
    bucket = buckets[layer % 2]
    bucket.copy_(torch.full((1024,), float(layer + rank), device=device))
    if FIXED:
        main.wait_stream(reducer)
    reducer.wait_stream(main)
    with torch.cuda.stream(reducer):
        dist.all_reduce(bucket)
        reduced[layer].copy_(bucket)

main.wait_stream(reducer)
print(f"rank {rank}: sums={reduced[:, 0].tolist()}")
dist.destroy_process_group()

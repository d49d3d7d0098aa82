"""Exchanges the next batch of features on a side stream while the main
stream is still working on the last one.
"""

import os

import torch
import torch.distributed as dist

FIXED = os.environ.get("FIXED") == "1"

device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
torch.cuda.set_device(device)
dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()
main, side = torch.cuda.current_stream(), torch.cuda.Stream()


def fetch(step):
    with torch.cuda.stream(side):
        outgoing = torch.full((world * 32, 64), float(step + rank), device=device)
        incoming = torch.empty_like(outgoing)
        dist.all_to_all_single(incoming, outgoing)
    return incoming


mixer = torch.eye(64, device=device)
total = torch.zeros((), device=device)
upcoming = fetch(0)
for step in range(1, 7):
    main.wait_stream(side)
    batch = upcoming
    if FIXED:
        batch.record_stream(main)
    upcoming = fetch(step)
    for _ in range(20):
        total += (batch @ mixer).mean()

torch.cuda.synchronize()
print(f"rank {rank}: total={total.item()}")
dist.destroy_process_group()

"""Captures a step with an all-reduce in a CUDA graph, replays it, and shuts
the process group down.
"""

import os

import torch
import torch.distributed as dist

FIXED = os.environ.get("FIXED") == "1"

device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
torch.cuda.set_device(device)
dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()

value = torch.ones(4, device=device)
warm_up = torch.cuda.Stream()
warm_up.wait_stream(torch.cuda.current_stream())
with torch.cuda.stream(warm_up):
    for _ in range(3):
        dist.all_reduce(value)
torch.cuda.synchronize()

graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    dist.all_reduce(value)
for _ in range(2):
    graph.replay()
torch.cuda.synchronize()

print(f"rank {rank}: value={value[0].item()}")
if FIXED:
    graph.reset()
dist.destroy_process_group()

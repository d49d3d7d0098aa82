"""The first of two stages posts the receive for its gradient early, on a
group of its own, and times its forward pass with a device-wide sync.
"""

import os

import torch
import torch.distributed as dist

FIXED = os.environ.get("FIXED") == "1"

device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
torch.cuda.set_device(device)
dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()
forward, backward = dist.new_group(), dist.new_group()

activation, grad = torch.zeros(8, device=device), torch.zeros(8, device=device)
for step in range(3):
    profiled = step == 2
    if rank == 0:
        early = dist.irecv(grad, src=1, group=backward) if profiled and not FIXED else None
        activation.fill_(step + 1.0)
        if profiled:
            torch.cuda.synchronize()
        dist.send(activation, dst=1, group=forward)
        (early or dist.irecv(grad, src=1, group=backward)).wait()
    else:
        dist.recv(activation, src=0, group=forward)
        torch.mul(activation, 2, out=grad)
        dist.send(grad, dst=0, group=backward)

print(f"rank {rank}: grad={grad[0].item()}")
dist.destroy_process_group()

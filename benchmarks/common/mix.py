"""The small collectives that the benchmarks time."""

import torch
import torch.distributed as dist

# torch 2.13 renamed these two, and warns of the old names.
all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def collectives(rank, count, device="cpu"):
    """All-reduce, broadcast and all-gather of 16 floats, in turn."""
    world = dist.get_world_size()
    own, gathered = torch.full([16], float(rank), device=device), torch.empty(16 * world).to(device)
    for _ in range(count // 3):
        dist.all_reduce(own, dist.ReduceOp.MAX)
        dist.broadcast(own, 0)
        all_gather(gathered, own)
    assert gathered.min().item() == world - 1

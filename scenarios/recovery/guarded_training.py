"""Training that leaves out any step whose reduced gradient is not finite."""

import torch
import torch.distributed as dist


def train(rank, steps):
    device = "cuda" if dist.get_backend() == "nccl" else "cpu"
    weights, skipped = torch.zeros(4, device=device), []
    for step in range(steps):
        gradient = weights - (rank + 1)
        dist.all_reduce(gradient)
        if gradient.isfinite().all():
            weights -= 0.1 * gradient / dist.get_world_size()
        else:
            skipped.append(step)
    return {"skipped": skipped, "finite": bool(weights.isfinite().all())}

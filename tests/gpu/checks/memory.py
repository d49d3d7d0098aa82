"""How much memory the allocator counts."""

import gc
import time

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from tests.gpu.check import Worth, check

MIB = 1 << 20
SLACK = 0.1  # the real allocator leaves up to 1 MiB unsplit in a block, and kernels have scratch


def peak_of(action):
    """Counts from what is allocated already, which on a real GPU includes cuBLAS's workspace."""
    torch.cuda.synchronize()
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    action()
    torch.cuda.synchronize()
    return torch.cuda.max_memory_allocated() - before


@check(world=1, worth=Worth.HIGH, needs_a_gpu=True)
def allocations(me):
    def make(size):
        return torch.zeros(size, dtype=torch.uint8, device=me.device)

    actions = {
        "1 byte": lambda: make(1),
        "513 bytes": lambda: make(513),
        "a view": lambda: make(4096).view(64, 64).t()[1:],
        "one after another": lambda: [make(4096).numel() for _ in range(3)],
        "temporaries": lambda: (make(4096) + 1) * 2,
        "in place": lambda: make(4096).add_(1),
        "a storage that is emptied and filled": lambda: (
            make(4096).untyped_storage().resize_(0).resize_(8192)
        ),
    }
    for name, action in actions.items():
        me.see(name, lambda action=action: peak_of(action))
    torch.cuda.set_per_process_memory_fraction(64 * MIB / torch.cuda.mem_get_info()[1])
    me.see("past the limit", lambda: make(128 * MIB).numel())
    me.see("within the limit", lambda: make(16 * MIB).numel())


@check(name="peak_of_ddp", args=("ddp",), tolerance=SLACK, needs_a_gpu=True)
@check(
    name="peak_with_checkpoints", args=("checkpoint",), world=1, tolerance=SLACK, needs_a_gpu=True
)
@check(args=("plain",), world=1, worth=Worth.HIGH, tolerance=SLACK, needs_a_gpu=True)
def peak_of_training(me, how):
    def train(steps):
        layers = [torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.GELU()) for _ in range(6)]
        model = torch.nn.Sequential(*layers).to(me.device)
        optimizer = torch.optim.Adam(model.parameters())
        if how == "ddp":
            model = DistributedDataParallel(model, device_ids=[0])
        for _ in range(steps):
            batch = torch.ones(512, 256, device=me.device)
            if how == "checkpoint":
                for layer in layers:
                    batch = checkpoint(layer, batch, use_reentrant=False)
            else:
                batch = model(batch)
            batch.square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

    if how == "ddp":
        me.connect()
    train(1)
    if how == "ddp":  # the backend holds the last bucket until a later call
        time.sleep(1)
        me.total()
    gc.collect()
    me.see("peak", lambda: peak_of(lambda: train(3)))

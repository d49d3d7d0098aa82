"""Trains with Accelerate or DeepSpeed. With the argument `bug`, only rank 0 reduces its loss."""

import sys

import torch
import torch.distributed as dist


def with_accelerate(model):
    from accelerate import Accelerator

    accelerator = Accelerator()
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))

    def step(loss):
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()

    return model, accelerator.device, step


def with_deepspeed(model):
    import deepspeed

    config = {"train_micro_batch_size_per_gpu": 4, "zero_optimization": {"stage": 1}}
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)

    def step(loss):
        engine.backward(loss)
        engine.step()

    return engine, engine.device, step


torch.manual_seed(0)
set_up = with_deepspeed if "deepspeed" in sys.argv else with_accelerate
model, device, step = set_up(torch.nn.Linear(4, 1))
batch = torch.full((4, 4), dist.get_rank() + 1.0, device=device) / 10
for _ in range(3):
    loss = (model(batch) - 1).square().mean()
    step(loss)
total = loss.detach()
if "bug" not in sys.argv or dist.get_rank() == 0:
    dist.all_reduce(total)
    print("loss", total.item(), "on", device)
dist.destroy_process_group()

"""A run without data has the operations, times and memory of the same run with data."""

import collections
import random

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from tests.running import run

HEADS = 2


class Block(nn.Module):
    def __init__(self, width, draw):
        super().__init__()
        self.norm = draw.choice([nn.LayerNorm, nn.RMSNorm, nn.Identity])(width)
        self.up = nn.Linear(width, hidden := width * draw.choice([1, 2]), draw.random() < 0.5)
        self.down = nn.Linear(hidden, width)
        self.activation = draw.choice([F.gelu, F.relu, F.silu, F.dropout])
        self.attends, self.is_recomputed = draw.random() < 0.5, draw.random() < 0.3

    def compute(self, x):
        if self.attends:
            heads = x.unflatten(-1, (HEADS, -1)).transpose(1, 2)
            mixed = F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
            x = x + mixed.transpose(1, 2).flatten(2)
        return x + self.down(self.activation(self.up(self.norm(x))))

    def forward(self, x):
        return (
            checkpoint(self.compute, x, use_reentrant=False)
            if self.is_recomputed
            else self.compute(x)
        )


def backward_of(model):
    return lambda batch: F.mse_loss(model(batch), batch).backward()


def with_ddp(model, draw):
    options = {
        "bucket_cap_mb": draw.choice([0.1, 25]),
        "gradient_as_bucket_view": draw.random() < 0.5,
    }
    return backward_of(DistributedDataParallel(model, **options))


def with_fsdp2(model, draw):
    for part in (*model, model):
        fully_shard(
            part, mesh=init_device_mesh("cuda", (2,)), reshard_after_forward=draw.random() < 0.5
        )
    return backward_of(model)


def with_tp(model, draw):
    plan = {"*.up": ColwiseParallel(), "*.down": RowwiseParallel()}
    return backward_of(parallelize_module(model, init_device_mesh("cuda", (2,)), plan))


def with_pp(model, draw):
    stage = PipelineStage(model, rank := dist.get_rank(), 2, torch.device("cuda", rank))
    schedule = draw.choice([Schedule1F1B, ScheduleGPipe])(stage, 2, F.mse_loss)
    return lambda batch: schedule.step(target=batch) if rank else schedule.step(batch)


def train(rank, parallelize, seed):
    draw = random.Random(seed)
    width = draw.choice([96, 160, 256])  # so that some tensors are large and others are small
    model = nn.Sequential(*(Block(width, draw) for _ in range(draw.randint(1, 3)))).cuda()
    backward = parallelize(model, draw)
    kind = draw.choice([torch.optim.AdamW, torch.optim.SGD])
    optimizer = kind(
        model.parameters(), lr=0.01, foreach=parallelize is not with_tp and draw.random() < 0.5
    )
    shape, uses_autocast = (4, draw.choice([8, 64]), width), draw.random() < 0.5
    for _ in range(2):
        with torch.autocast(
            "cuda", torch.bfloat16, enabled=uses_autocast and parallelize is not with_pp
        ):
            backward(torch.randn(shape).cuda())
        optimizer.step()
        optimizer.zero_grad()
    torch.cuda.synchronize()


def observed(result):
    assert (result.outcome, result.findings) == ("ok", []), str(result)
    trace, profile, operators = result.trace, result.profile, collections.Counter()
    for work in trace["compute"]:
        operators[work["rank"], work["stream"]] += work["operators"]
    peaks = [(it.ranks, it.peak, it.parameters, it.optimizer_state) for it in profile.memory]
    assert trace["calls"]
    assert peaks
    return trace["calls"], operators, result.virtual_seconds, profile.steps, peaks


SEEDS = [*range(3), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 50))]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("parallelize", [with_ddp, with_fsdp2, with_tp, with_pp])
def test_a_random_model(parallelize, seed):
    options = {"backend": "nccl", "isolation": "process", "args": (parallelize, seed)}
    with_data, without = (observed(run(train, data=data, **options)) for data in (True, False))
    assert without == with_data

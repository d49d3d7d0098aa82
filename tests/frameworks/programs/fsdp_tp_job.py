"""Trains a tiny Llama-like model with FSDP2 over tensor and sequence parallelism, on 2 x 2 GPUs.

Usage: fsdp_tp_job.py [bug]. With `bug`, only the first rank gathers a weight to print its norm.
"""

import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

WIDTH, HEAD, VOCABULARY = 32, 8, 16


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))

    def forward(self, x):
        # These stay DTensors that are sharded by head.
        heads = (to(x).unflatten(-1, (-1, HEAD)).transpose(1, 2) for to in (self.q, self.k, self.v))
        mixed = F.scaled_dot_product_attention(*heads, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)
        self.attention = Attention()
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 64), nn.SiLU(), nn.Linear(64, WIDTH))

    def forward(self, x):
        x = x + self.attention(self.attention_norm(x))
        return x + self.mlp(self.mlp_norm(x))


def build():
    torch.manual_seed(0)
    layers = nn.Embedding(VOCABULARY, WIDTH), Block(), Block(), nn.RMSNorm(WIDTH)
    return nn.Sequential(*layers, nn.Linear(WIDTH, VOCABULARY)).cuda()


def train(model, batches):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, foreach=True)

    def step(tokens):
        loss = F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return map(step, batches)


mesh = init_device_mesh("cuda", (2, 2), mesh_dim_names=("dp", "tp"))
model, gather = (
    build(),
    PrepareModuleInput(input_layouts=Shard(1), desired_input_layouts=Replicate()),
)
plan = {
    "0": RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
    "[12].*_norm": SequenceParallel(),
    "[12].attention": gather,
    "[12].attention.[qkv]": ColwiseParallel(use_local_output=False),
    "[12].attention.out": RowwiseParallel(output_layouts=Shard(1)),
    "[12].mlp": gather,
    "[12].mlp.0": ColwiseParallel(),
    "[12].mlp.2": RowwiseParallel(output_layouts=Shard(1)),
    "3": SequenceParallel(),
    "4": ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate()),
}
fully_shard(parallelize_module(model, mesh["tp"], plan), mesh=mesh["dp"])

batches = ((torch.randint(4, (3, 4, 1)) + torch.arange(9)) % VOCABULARY).cuda()
own_halves = batches.chunk(2, dim=1)[mesh.get_local_rank("dp")]
for loss, unsharded in zip(train(model, own_halves), train(build(), batches), strict=True):
    dist.all_reduce(loss, dist.ReduceOp.AVG)
    torch.testing.assert_close(loss, unsharded, rtol=1e-4, atol=0)
    print("loss", loss.item())
if "bug" not in sys.argv or dist.get_rank() == 0:
    print("norm", model[0].weight.full_tensor().norm().item())
dist.barrier()
dist.destroy_process_group()

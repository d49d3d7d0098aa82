"""Trains a Llama or an MPT with FSDP2 on random tokens. It takes a row of measurements as JSON.

A model with `kv_heads` is a Llama: RMSNorm, rotary positions and a gated MLP. Any other is an MPT:
LayerNorm, one matrix for queries, keys and values, GELU, and tied embeddings.
"""

import functools
import itertools
import json
import os
import sys
from types import SimpleNamespace

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import create_selective_checkpoint_contexts

Linear = functools.partial(nn.Linear, bias=False)


def rotate(heads, turns):
    pairs = torch.view_as_complex(heads.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * turns).flatten(3).type_as(heads)


def attend(*parts):
    mixed = F.scaled_dot_product_attention(*(it.transpose(1, 2) for it in parts), is_causal=True)
    return mixed.transpose(1, 2).flatten(2)


class LlamaBlock(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.head, self.repeats = size.width // size.heads, size.heads // size.kv_heads
        self.norms = nn.ModuleList(nn.RMSNorm(size.width) for _ in range(2))
        self.query, self.out = (Linear(size.width, size.width) for _ in range(2))
        self.key, self.value = (Linear(size.width, size.kv_heads * self.head) for _ in range(2))
        self.gate, self.up = (Linear(size.width, size.mlp) for _ in range(2))
        self.down = Linear(size.mlp, size.width)

    def forward(self, x, turns):
        normed, layers = self.norms[0](x), (self.query, self.key, self.value)
        query, key, value = (layer(normed).unflatten(-1, (-1, self.head)) for layer in layers)
        key, value = (it.repeat_interleave(self.repeats, 2) for it in (rotate(key, turns), value))
        x = x + self.out(attend(rotate(query, turns), key, value))
        normed = self.norms[1](x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


class MptBlock(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.heads = size.heads
        self.norms = nn.ModuleList(nn.LayerNorm(size.width, bias=False) for _ in range(2))
        self.inputs, self.out = Linear(size.width, 3 * size.width), Linear(size.width, size.width)
        self.up, self.down = Linear(size.width, size.mlp), Linear(size.mlp, size.width)

    def forward(self, x, turns):
        parts = self.inputs(self.norms[0](x)).chunk(3, -1)
        x = x + self.out(attend(*(it.unflatten(-1, (self.heads, -1)) for it in parts)))
        return x + self.down(F.gelu(self.up(self.norms[1](x))))


class Model(nn.Module):
    def __init__(self, size):
        super().__init__()
        block, norm = (LlamaBlock, nn.RMSNorm) if size.kv_heads else (MptBlock, nn.LayerNorm)
        self.embedding = nn.Embedding(size.vocabulary, size.width)
        self.blocks = nn.ModuleList(recomputed(block(size), at, size) for at in range(size.layers))
        self.norm, self.head = norm(size.width), Linear(size.width, size.vocabulary)
        if not size.kv_heads:
            self.head.weight = self.embedding.weight

    def forward(self, tokens, turns):
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x, turns)
        return self.head(self.norm(x))


def keep_attention_and_half_the_products():
    passes = {False: itertools.cycle((True, False)), True: itertools.cycle((True, False))}

    def is_kept(context, operator, *args, **kwargs):
        if operator is torch.ops.aten.mm.default:
            return next(passes[context.is_recompute])
        return "attention" in operator.name()

    return create_selective_checkpoint_contexts(is_kept)


def recomputed(block, index, size):
    if size.recompute == "selective":
        return checkpoint_wrapper(block, context_fn=keep_attention_and_half_the_products)
    is_recomputed = size.recompute == "full" or (size.recompute == "selective layer" and index % 2)
    return checkpoint_wrapper(block) if is_recomputed else block


def steps(size, mesh):
    """Makes a step each time that it is advanced."""
    with torch.device("meta"):
        model = Model(size)
    device = mesh.device_type
    reduced_in = torch.float32 if size.kv_heads else torch.bfloat16
    for part in (*model.blocks, model):
        fully_shard(part, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, reduced_in))
    model.to_empty(device=device)
    optimizer = torch.optim.AdamW(model.parameters(), foreach=size.foreach)
    angles = torch.rand(size.sequence, 1, size.width // size.heads // 2, device=device)
    turns = torch.polar(torch.ones_like(angles), angles)
    while True:
        for _ in range(size.accumulation):
            tokens = torch.randint(size.vocabulary, (size.microbatch, size.sequence), device=device)
            F.cross_entropy(model(tokens, turns).flatten(0, 1).float(), tokens.flatten()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=size.foreach)
        optimizer.step()
        optimizer.zero_grad()
        yield


def size_of(row):
    row = {"foreach": False} | row  # the first foreach step of DTensors takes each rank seconds
    row = row | {"heads": row["heads"] or int(row["width"]) // 128}  # the usual size of a head
    return SimpleNamespace(
        **{key: int(it) if str(it).isdecimal() else it for key, it in row.items()}
    )


if __name__ == "__main__":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    everyone = dist.init_device_mesh("cuda", (dist.get_world_size(),))
    for _ in steps(size_of(json.loads(sys.argv[1])), everyone):
        pass

"""How often FSDP communicates, and that it trains as DDP does."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as Fsdp
from torch.distributed.fsdp import ShardingStrategy
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.nn.parallel import DistributedDataParallel

import dryrank
from tests.behaviours.calls import debug_detail, device_for, no_findings, own_gpu, seeded

pytestmark = [pytest.mark.ranks(2, backend="nccl"), no_findings]

FULL_SHARD, SHARD_GRAD_OP = ShardingStrategy.FULL_SHARD, ShardingStrategy.SHARD_GRAD_OP


class Block(nn.Sequential):
    pass


def nested():
    inner = Block(Block(nn.Linear(4, 4), nn.Tanh()), nn.Linear(4, 4))
    return nn.Sequential(nn.Embedding(6, 4), inner, Block(nn.Linear(4, 4)), nn.Linear(4, 6))


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(6, 4), nn.Linear(4, 6)
        self.head.weight = self.embedding.weight
        self.core = nn.Transformer(4, 2, 1, 1, 8, dropout=0.0, batch_first=True)

    def forward(self, tokens):
        embedded = self.embedding(tokens)
        return self.head(self.core(embedded, embedded))


UNITS = ModuleWrapPolicy({Block, nn.TransformerEncoderLayer, nn.TransformerDecoderLayer})
# With the number of wrapped modules, the root among them.
MODELS = [(nested, 4), (Transformer, 3)]
# Whether each iteration is inside no_sync().
SCHEDULES = {"always in step": [False] * 3, "no_sync first": [True, True, False, False]}


def tokens(rank, step, device):
    return (torch.arange(6, device=device).view(2, 3) * (step + 1) + rank) % 6


def counts(rank, build, strategy, schedule):
    """For each iteration: all-gathers forward, all-gathers backward, and reduce-scatters."""
    device = device_for("cuda" if dist.get_backend() == "nccl" else "cpu", rank)
    with debug_detail():  # at which FSDP checks the order of execution
        model = Fsdp(seeded(0, build), None, strategy, auto_wrap_policy=UNITS, device_id=device)
    seen = []
    for step, is_apart in enumerate(schedule):
        with model.no_sync() if is_apart else contextlib.nullcontext():
            with dryrank.mark("forward") as forward:
                loss = model(tokens(rank, step, device)).sum()
            with dryrank.mark("backward") as backward:
                loss.backward()
        scatters = forward.count("reduce_scatter") + backward.count("reduce_scatter")
        seen.append((forward.count("all_gather"), backward.count("all_gather"), scatters))
    return len(Fsdp.fsdp_modules(model)), seen


def expected_counts(n, strategy, schedule):
    seen = []
    for step, is_apart in enumerate(schedule):
        is_still_whole = strategy is SHARD_GRAD_OP and step > 0 and schedule[step - 1]
        # At first, two more for each module compare the ranks' orders of execution.
        forward = 3 * n if step == 0 else 0 if is_still_whole else n
        seen.append((forward, n - 1 if strategy is FULL_SHARD else 0, 0 if is_apart else n))
    return n, seen


@pytest.mark.parametrize("schedule", SCHEDULES.values(), ids=SCHEDULES)
@pytest.mark.parametrize("strategy", [FULL_SHARD, SHARD_GRAD_OP], ids=lambda it: it.name)
@pytest.mark.parametrize(("build", "n"), MODELS)
def test_all_gathers_and_reduce_scatters_in_each_iteration(rank, build, n, strategy, schedule):
    assert counts(rank, build, strategy, schedule) == expected_counts(n, strategy, schedule)


class Prefetching(nn.Module):
    """Starts to gather each block's weights while it computes the block before."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(6, 4)
        self.blocks = nn.ModuleList(Block(nn.Linear(4, 4), nn.Tanh()) for _ in range(3))

    def forward(self, tokens):
        def unshard(block):
            return block._unshard(async_op=True) if isinstance(block, Fsdp) else None

        handle, hidden = unshard(self.blocks[0]), self.embedding(tokens)
        for block, following in zip(self.blocks, [*self.blocks[1:], None], strict=True):
            if handle is not None:
                handle.wait()
            handle = unshard(following)
            hidden = block(hidden)
        return hidden


@pytest.mark.only_on("nccl")
@pytest.mark.parametrize("use_orig_params", [False, True])
def test_explicit_asynchronous_unsharding_trains_as_ddp_does(rank, use_orig_params):
    def losses(model):
        optimizer, seen = torch.optim.Adam(model.parameters(), lr=0.05), []
        for step in range(5):
            optimizer.zero_grad()
            (loss := model(tokens(rank, step, gpu)).square().mean()).backward()
            optimizer.step()
            seen.append(loss.item())
        return seen

    gpu = own_gpu(rank)
    whole = DistributedDataParallel(seeded(0, Prefetching).to(gpu), [rank])
    settings = {"auto_wrap_policy": UNITS, "use_orig_params": use_orig_params}
    sharded = Fsdp(seeded(0, Prefetching), device_id=gpu, **settings)
    with dryrank.mark("sharded") as mark:
        seen = losses(sharded)
    expected = losses(whole)
    assert seen == pytest.approx(expected, rel=1e-5)
    assert expected[-1] < expected[0] / 2
    assert mark.count("reduce_scatter") == 5 * 4

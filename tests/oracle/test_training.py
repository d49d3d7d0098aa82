"""torch's parallel training code reaches the same losses as on real Gloo."""

import contextlib
import copy
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.utils.checkpoint
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel as DDP

from tests.running import error_of, run, survivors, values

WORLD = 4


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8))


def train(model, data_seed, steps=4, optimizer=None, window=1):
    optimizer = optimizer or torch.optim.Adam(model.parameters(), lr=0.05)
    data = torch.randn(steps * window, 6, 8, generator=torch.Generator().manual_seed(data_seed))
    losses = []
    for index, batch in enumerate(data, start=1):
        with model.no_sync() if index % window else contextlib.nullcontext():
            loss = (model(batch) - batch).square().mean()
            loss.backward()
        if index % window == 0:
            optimizer.step()
            optimizer.zero_grad()
        losses.append(loss.item())
    return losses


class Branching(nn.Module):
    def __init__(self, branch):
        super().__init__()
        self.trunk, self.branch = network(), branch
        self.heads = nn.ModuleList(nn.Linear(8, 8) for _ in range(3))

    def forward(self, batch):
        return self.heads[self.branch](self.trunk(batch))


def ddp(rank):
    return train(DDP(network(), bucket_cap_mb=0.0002, gradient_as_bucket_view=True), rank)


def ddp_with_buffers_and_accumulation(rank):
    return train(DDP(network().append(nn.BatchNorm1d(8))), rank, window=3)


def ddp_unused_parameters(rank):
    return train(DDP(Branching(rank % 2), find_unused_parameters=True), rank)


def ddp_static_graph(rank):
    return train(DDP(Branching(0), static_graph=True, bucket_cap_mb=0.0002), rank)


def ddp_static_graph_in_a_reentrant_checkpoint(rank):
    model = DDP(network(), static_graph=True)

    def checkpointed(batch):
        return torch.utils.checkpoint.checkpoint(model, batch.requires_grad_(), use_reentrant=True)

    return train(checkpointed, rank, optimizer=torch.optim.Adam(model.parameters(), lr=0.05))


def ddp_own_hook(rank):
    def hook(state, bucket):
        future = dist.all_reduce(bucket.buffer(), async_op=True).get_future()
        return future.then(lambda done: done.value()[0] / WORLD)

    model = DDP(network(), bucket_cap_mb=0.0002)
    model.register_comm_hook(None, hook)
    return train(model, rank)


def ddp_fp16_hook(rank):
    model = DDP(network())
    model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    return train(model, rank)


def ddp_built_in_fp16_hook(rank):
    model = DDP(network())
    model._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)
    return train(model, rank)


def ddp_power_sgd(rank):
    model = DDP(network())
    state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=0.5)
    model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    return train(model, rank, steps=5)


def ddp_join(rank):
    model = DDP(Branching(rank % 2), find_unused_parameters=True)
    with model.join(divide_by_initial_world_size=False):
        losses = train(model, rank, steps=2 + rank)
    return losses, model.module.trunk[0].weight.sum().item()


def ddp_sparse_gradients(rank):
    torch.manual_seed(0)
    model = DDP(nn.Embedding(10, 4, sparse=True))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(3):
        optimizer.zero_grad()
        model(torch.tensor([rank, step])).square().sum().backward()
        optimizer.step()
    return model.module.weight.tolist()


def ddp_zero(rank):
    model = DDP(network())
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.05)
    return train(model, rank, optimizer=optimizer)


def fsdp(rank):
    model, cpu = network(), torch.device("cpu")
    model[0] = FullyShardedDataParallel(model[0], device_id=cpu)
    return train(FullyShardedDataParallel(model, device_id=cpu), rank)


def sharded(model, mesh):
    for part in (model[0], model[2], model):
        fully_shard(part, mesh=mesh)
    return model


def fsdp2(rank):
    return train(sharded(network(), init_device_mesh("cpu", (WORLD,))), rank)


def split_in_two(mesh):
    return parallelize_module(network(), mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})


def tensor_parallel(rank):
    return train(split_in_two(init_device_mesh("cpu", (WORLD,))), 0)


def fsdp2_with_tensor_parallel(rank):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    return train(sharded(split_in_two(mesh["tp"]), mesh["dp"]), mesh["dp"].get_local_rank())


def pipeline_1f1b(rank):
    part = network()
    stage = PipelineStage(part, rank, WORLD, torch.device("cpu"))
    schedule = Schedule1F1B(stage, n_microbatches=4, loss_fn=nn.functional.mse_loss)
    optimizer = torch.optim.SGD(part.parameters(), lr=0.1)
    losses = []
    for batch in torch.randn(3, 8, 8):
        optimizer.zero_grad()
        step_losses = []
        schedule.step(*[batch][: rank == 0], target=batch, losses=step_losses)
        optimizer.step()
        losses += [loss.item() for loss in step_losses]
    return losses, part[0].weight.sum().item()


def checkpoint(rank, folder):
    mesh = init_device_mesh("cpu", (WORLD,))
    models = [sharded(copy.deepcopy(network()), mesh) for _ in range(2)]
    optimizers = [torch.optim.Adam(model.parameters(), lr=0.05) for model in models]
    before = train(models[0], rank, optimizer=optimizers[0])
    saved, loaded = (
        dict(zip("mo", get_state_dict(*pair), strict=True))
        for pair in zip(models, optimizers, strict=True)
    )
    dcp.save(saved, checkpoint_id=folder)
    dcp.load(loaded, checkpoint_id=folder)
    set_state_dict(
        models[1], optimizers[1], model_state_dict=loaded["m"], optim_state_dict=loaded["o"]
    )
    after = [train(m, 9, optimizer=o) for m, o in zip(models, optimizers, strict=True)]
    assert after[0] == after[1]
    return before, after


@pytest.mark.filterwarnings("ignore:FSDP2-wrapped module")
@pytest.mark.parametrize(
    "program",
    [
        ddp,
        ddp_with_buffers_and_accumulation,
        ddp_unused_parameters,
        ddp_static_graph,
        ddp_static_graph_in_a_reentrant_checkpoint,
        ddp_own_hook,
        ddp_fp16_hook,
        ddp_built_in_fp16_hook,
        ddp_power_sgd,
        ddp_join,
        ddp_sparse_gradients,
        ddp_zero,
        fsdp,
        fsdp2,
        tensor_parallel,
        pytest.param(fsdp2_with_tensor_parallel, marks=pytest.mark.slow),
        pipeline_1f1b,
        checkpoint,
    ],
)
def test_losses_equal_real_gloos(real_gloo, program, tmp_path):
    def arguments(name):
        return (tmp_path / name,) if program is checkpoint else ()

    real = real_gloo(WORLD).call(program, *arguments("real"))
    digests = set()
    for isolation, seed in (("thread", 0), ("process", 0), ("thread", 5)):
        options = {"isolation": isolation, "seed": seed, "args": arguments(f"{isolation}{seed}")}
        result = run(program, WORLD, **options)
        assert (result.outcome, result.findings) == ("ok", []), str(result)
        assert result.values == real
        assert result.deterministic
        digests.add((seed, result.digest))
    assert len(digests) == 2


def logging_data(rank):
    variables = {"MASTER_ADDR": "here", "MASTER_PORT": str(rank), "GLOO_SOCKET_IFNAME": "lo"}
    with mock.patch.dict(os.environ, variables):
        model = DDP(network())
        model._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)
        return model._get_ddp_logging_data()


def complaint_of_unused_parameters(rank):
    dist.set_debug_level(dist.DebugLevel.INFO if rank else dist.DebugLevel.OFF)
    model = DDP(Branching(0))
    dist.set_debug_level(dist.DebugLevel.OFF)
    return error_of(train, model, rank)


def test_ddp_logs_what_it_does_on_real_gloo(real_gloo, isolation):
    assert values(logging_data, WORLD, isolation=isolation) == real_gloo(WORLD).call(logging_data)


def test_ddp_names_unused_parameters_at_each_ranks_own_debug_level(real_gloo):
    seen = survivors(complaint_of_unused_parameters, WORLD)
    real = real_gloo(WORLD).call(complaint_of_unused_parameters)
    assert seen == real
    assert ["heads.1.weight" in error for error in seen] == [False, True, True, True]

"""Training on virtual GPUs reaches the losses of one process on the whole batch."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import checkpoint
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    loss_parallel,
    parallelize_module,
)
from torch.nn.parallel import DistributedDataParallel

from emulator.c10d.process_groups.generic import CpuBackend
from emulator.runtime.current_rank import current
from tests import running
from tests.torch_versions import NCCL_IS_NCCL2

STEPS = 3
BATCH = 8


@pytest.fixture(params=["gloo", "nccl"])
def values(request):
    return functools.partial(running.values, backend=request.param)


def network(norm=nn.Identity):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 8), norm(8), nn.Tanh(), nn.Linear(8, 4))


def train(model, device="cpu", part=0, parts=1, **options):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05, **options)
    data, losses = torch.Generator().manual_seed(1), []
    for _ in range(STEPS):
        batch = torch.randn(BATCH, 10, generator=data).chunk(parts)[part].to(device)
        output = model(batch[:, :6])
        loss = (output - batch[:, 6:].to(output.device)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        assert all(p.grad.device == p.device for p in model.parameters())
        optimizer.step()
        assert loss.device.type == torch.device(device).type
        losses.append(loss.item())
    return losses


def matches(losses, expected, tolerance=1e-5):
    means = [sum(step) / len(step) for step in zip(*losses, strict=True)]
    return means == pytest.approx(expected, rel=tolerance)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"gradient_as_bucket_view": True},
        {"find_unused_parameters": True},
        {"static_graph": True},
    ],
    ids=str,
)
def test_ddp_with_device_ids_equals_one_process(values, options):
    def program(rank):
        model = DistributedDataParallel(network().cuda(rank), device_ids=[rank], **options)
        return train(model, f"cuda:{rank}", rank, 2)

    assert matches(values(program, gpus=2), train(network()))


def test_ddp_with_a_fused_optimizer_equals_one_process_on_either_host(values, isolation):
    def program(rank):
        device = torch.device(rank)
        model = DistributedDataParallel(network().to(rank), device_ids=[device])
        return train(model, device, rank, 2, fused=True)

    expected = train(network())
    assert matches(values(program, gpus=2, isolation=isolation), expected)


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_ddp_takes_a_module_over_several_gpus_except_on_nccl2(backend):
    class Split(nn.Module):
        def __init__(self, first, second):
            super().__init__()
            whole = network()
            self.front, self.back = whole[:3].cuda(first), whole[3].cuda(second)

        def forward(self, x):
            return self.back(self.front(x).to(self.back.weight.device))

    def program(rank):
        module = copy.deepcopy(Split(2 * rank, 2 * rank + 1))  # which leaves work on both GPUs
        model = DistributedDataParallel(module)
        return train(model, f"cuda:{2 * rank}", rank, 2)

    if backend == "nccl" and NCCL_IS_NCCL2:
        error = running.run(program, backend=backend, gpus=4).ranks[1].error
        assert error.message == "Expected tensor on cuda:1 but found tensor on cuda:2"
    else:
        assert matches(running.values(program, backend=backend, gpus=4), train(network()))


def test_a_comm_hook_gets_buckets_on_the_gpu(values):
    def program(rank):
        seen = set()

        def hook(state, bucket):
            def average(future):
                total = future.value()[0]
                seen.add(str(total.device))
                return total / torch.full((1,), 2.0, device=rank)

            seen.add(str(bucket.buffer().device))
            return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(average)

        model = DistributedDataParallel(network().cuda(rank), device_ids=[rank])
        model.register_comm_hook(None, hook)
        return train(model, f"cuda:{rank}", rank, 2), seen

    losses, seen = zip(*values(program, gpus=2), strict=True)
    assert matches(losses, train(network()))
    assert seen == ({"cuda:0"}, {"cuda:1"})


def test_sync_batch_norm_equals_batch_norm_on_the_whole_batch(values):
    def program(rank):
        model = nn.SyncBatchNorm.convert_sync_batchnorm(network(nn.BatchNorm1d)).cuda(rank)
        losses = train(DistributedDataParallel(model, device_ids=[rank]), f"cuda:{rank}", rank, 2)
        return losses, model[1].running_var.tolist()

    whole = network(nn.BatchNorm1d)
    losses, variances = zip(*values(program, gpus=2), strict=True)
    assert matches(losses, train(whole))
    assert variances[1] == pytest.approx(whole[1].running_var.tolist(), rel=1e-4)


@pytest.mark.parametrize("use_orig_params", [False, True])
def test_fsdp_equals_one_process(values, use_orig_params):
    def program(rank):
        torch.cuda.set_device(rank)
        model = FullyShardedDataParallel(
            network(), device_id=rank, sync_module_states=True, use_orig_params=use_orig_params
        )
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        return descend(model, optimizer, "cuda", rank, 2)

    whole = network()
    expected = descend(whole, torch.optim.SGD(whole.parameters(), lr=0.1), "cpu", 0, 1)
    assert matches(values(program, gpus=2), expected)


def descend(model, optimizer, device, part, parts):
    batch = torch.linspace(-1, 1, BATCH * 6).view(BATCH, 6).chunk(parts)[part].to(device)
    losses = []
    for _ in range(STEPS):
        loss = model(batch).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.02)])
def test_fsdp2_equals_one_process_as_nearly_as_its_precision_allows(values, dtype, tolerance):
    def program(rank):
        torch.cuda.set_device(rank)
        model, policy = network(), MixedPrecisionPolicy(dtype, torch.float32)
        for module in (model[0], model[3], model):
            fully_shard(module, mp_policy=policy)
        assert model[0].weight.device == torch.device("cuda", rank)
        return train(model, "cuda", rank, 2)

    assert matches(values(program, gpus=2), train(network()), tolerance)


@pytest.mark.slow
def test_fsdp2_with_tensor_parallel_on_a_2d_mesh_equals_one_process(values, isolation):
    def program(rank):
        mesh = init_device_mesh("cuda", (2, 2), mesh_dim_names=("dp", "tp"))
        plan = {"0": ColwiseParallel(), "3": RowwiseParallel()}
        model = parallelize_module(network().cuda(), mesh["tp"], plan)
        fully_shard(model, mesh=mesh["dp"])
        assert model[0].weight.to_local().device == torch.device("cuda", rank)
        return train(model, "cuda", rank // 2, 2)

    expected = train(network())
    assert matches(values(program, 4, gpus=4, isolation=isolation), expected)


def test_a_sharded_model_draws_other_numbers_on_each_rank_and_survives_a_checkpoint(
    values, tmp_path
):
    def program(rank):
        torch.cuda.set_device(rank)
        torch.manual_seed(0)
        with torch.device("meta"):
            saved, loaded = (fully_shard(nn.Linear(4, 4)) for _ in range(2))
        for model in (saved, loaded):
            model.to_empty(device="cuda").reset_parameters()
        assert not loaded.weight.full_tensor().equal(saved.weight.full_tensor())
        checkpoint.save(saved.state_dict(), checkpoint_id=tmp_path)
        checkpoint.load(loaded.state_dict(), checkpoint_id=tmp_path)
        whole = loaded.weight.full_tensor()
        return (
            whole.equal(saved.weight.full_tensor()),
            whole[:2].equal(whole[2:]),
            whole.get_device(),
        )

    assert values(program, gpus=2) == [(True, False, 0), (True, False, 1)]


def test_a_collectives_kernel_knows_the_gpu_of_tensors_that_cpp_made(monkeypatch):
    seen = set()

    def spy(backend, call, gpu):
        tensors = *call.spec.sources, *call.spec.targets
        seen.update((current().index, tensor.gpu) for tensor in tensors)
        return issue(backend, call, gpu)

    issue = CpuBackend.issue
    monkeypatch.setattr(CpuBackend, "issue", spy)

    def program(rank):
        torch.cuda.set_device(rank)
        for options in ({"find_unused_parameters": True}, {"static_graph": True}):
            model = DistributedDataParallel(network(nn.BatchNorm1d).cuda(), **options)
            with model.join():
                for _ in range(1 + rank):
                    model(torch.ones(2, 6).cuda()).sum().backward()
        plan = {"0": ColwiseParallel(), "3": RowwiseParallel()}
        model = parallelize_module(network().cuda(), init_device_mesh("cuda", (2,)), plan)
        model(torch.ones(2, 6, device="cuda", requires_grad=True)).sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)

    running.values(program, gpus=2)
    assert seen == {(0, 0), (1, 1)}


def test_a_loss_over_sharded_classes_equals_the_whole_loss(values):
    logits, target = torch.linspace(0, 1, 8).view(2, 4), torch.tensor([0, 3])

    def program(rank):
        sharded = distribute_tensor(logits, init_device_mesh("cuda", (2,)), [Shard(1)])
        with loss_parallel():
            loss = nn.functional.cross_entropy(sharded.requires_grad_(), target.cuda())
            loss.backward()
        return loss.item(), sharded.grad.get_device()

    whole = pytest.approx(nn.functional.cross_entropy(logits, target).item())
    # loss_parallel keeps its state in a global, which threads would share.
    assert values(program, gpus=2, isolation="process") == [(whole, 0), (whole, 1)]


def test_a_cpu_mesh_uses_the_default_group_as_it_does_without_gpus():
    def program(rank):
        return init_device_mesh("cpu", (2,)).get_group() is dist.group.WORLD

    assert running.values(program, gpus=2) == running.values(program, gpus=0) == [True, True]


@pytest.mark.usefixtures("warm")
@pytest.mark.slow
def test_a_script_trains_on_the_gpus_that_it_gets_by_default(script):
    path = script("""
        import os
        import torch
        import torch.distributed as dist

        device = torch.device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("gloo")
        model = torch.nn.Linear(2, 1).to(device)
        model = torch.nn.parallel.DistributedDataParallel(model, [device])
        model(torch.ones(2)).backward()
        assert model.module.bias.grad.device == device
        assert torch.cuda.device_count() == 2
    """)
    assert running.values(path, backend=None) == [None, None]

"""Collectives that torch answers without a backend."""

import functools

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.fx.experimental.proxy_tensor import make_fx

from tests import running
from tests.running import verdict

# torch 2.11 crashes once a thread that has entered FakeTensorMode has ended.
run = functools.partial(running.run, isolation="process")
values = functools.partial(running.values, isolation="process")

OPERATORS = torch.ops._c10d_functional


def name():
    return dist.group.WORLD.group_name


CALLS = {
    "all_reduce": lambda rank, tensor: dist.all_reduce(tensor),
    "message": lambda rank, tensor: (dist.recv if rank else dist.send)(tensor, 1 - rank),
    "functional": lambda rank, tensor: functional.all_reduce(tensor, "sum", dist.group.WORLD),
    "operator": lambda rank, tensor: OPERATORS.all_reduce(tensor, "sum", name()),
    "overload": lambda rank, tensor: OPERATORS.all_reduce_coalesced.default(
        [tensor], "sum", name()
    ),
    "under apply": lambda rank, tensor: nn.Identity().apply(lambda _: dist.broadcast(tensor, 0)),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
@pytest.mark.parametrize("without_data", [lambda: torch.device("meta"), FakeTensorMode])
def test_a_call_without_data_is_undecided(call, without_data):
    def program(rank):
        with without_data():
            call(rank, torch.empty(2**30 * (rank + 1)))

    assert verdict(run(program)) == ("undecided", "no-data", [])


WITHOUT_A_KERNEL = {
    "batch": lambda rank, tensor: dist.batch_isend_irecv(
        [dist.P2POp(dist.isend, tensor, 1 - rank)]
    ),
    "coalesced": lambda rank, tensor: dist.all_reduce_coalesced([tensor]),
}


@pytest.mark.parametrize("call", WITHOUT_A_KERNEL.values(), ids=WITHOUT_A_KERNEL)
@pytest.mark.parametrize("without_data", [lambda: torch.device("meta"), FakeTensorMode])
def test_a_call_that_torch_cannot_make_without_data_is_no_crash(call, without_data):
    def program(rank):
        with without_data():
            call(rank, torch.empty(4))

    assert run(program).outcome == "undecided"


def test_a_later_fault_keeps_its_outcome():
    def program(rank):
        dist.all_reduce(torch.empty(4, device="meta"))
        if rank != 1:
            dist.barrier()

    assert verdict(run(program, 3)) == ("hang", "left-early", [1])


class Synchronised(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        dist.broadcast(self.weight.data, 0)


def sharded_on_meta():
    mesh = init_device_mesh("cpu", (2,))
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(4, 4), Synchronised())
    return parallelize_module(model, mesh, {"0": ColwiseParallel(), "1": RowwiseParallel()}), mesh


def test_building_a_model_on_the_meta_device_is_fine():
    def program(rank):
        model, mesh = sharded_on_meta()
        meta = torch.empty(4, 4, device="meta")
        distribute_tensor(meta, mesh, [Replicate()])
        DTensor.from_local(meta, mesh, [Replicate()])
        nn.init.trunc_normal_(model[0].weight)
        model.apply(lambda it: [weight.detach().normal_() for weight in it.parameters()])
        fully_shard(nn.Linear(4, 4, device="meta"), mesh=mesh)
        model.to_empty(device="cpu")(torch.ones(2, 4)).sum().backward()
        return distribute_tensor(torch.ones(4, 4), mesh, [Shard(0)]).sum().full_tensor().item()

    assert values(program) == [16, 16]


def test_running_such_a_model_on_it_is_not():
    result = run(lambda rank: sharded_on_meta()[0](torch.empty(2, 4, device="meta")).shape)
    assert verdict(result) == ("undecided", "no-data", [])


def test_tracing_is_fine():
    def step(tensor):
        return functional.all_reduce(tensor, "sum", dist.group.WORLD) + 1

    def program(rank):
        return make_fx(step, tracing_mode="fake")(torch.ones(1))(torch.ones(1)).item()

    assert values(program) == [3, 3]


def test_exporting_is_fine():
    class Summed(nn.Module):
        def forward(self, tensor):
            return functional.all_reduce(tensor, "sum", dist.group.WORLD) + 1

    def program(rank):
        exported = torch.export.export(Summed(), (torch.ones(1),)).module()
        return exported(torch.ones(1)).item(), torch.compile(Summed())(torch.ones(1)).item()

    assert values(program) == [(3, 3)] * 2


def test_a_traced_graph_is_not_taken_for_its_tracing():
    def program(rank):
        graph = torch.fx.symbolic_trace(nn.Sequential(nn.Identity()))
        graph.get_submodule("0").register_forward_hook(lambda _, __, out: dist.all_reduce(out))
        graph(torch.empty(1, device="meta"))

    assert verdict(run(program)) == ("undecided", "no-data", [])

"""UCC on CPU and GPU tensors, and DDP over it."""

import functools
import logging
import math
import operator
import time
import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch.distributed import ReduceOp
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.parallel import DistributedDataParallel

from tests.behaviours.calls import device_for, no_findings, options, seeded, store_for
from tests.running import error_of

pytestmark = [pytest.mark.ranks(2, backend="ucc", gpus=0), no_findings]
only_ucc = pytest.mark.only_on("ucc")  # the others hold for Gloo too


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.ranks(gpus=None))])
def device(request, rank):
    return device_for(request.param, rank)


def direct():
    return dist.ProcessGroupUCC(store_for("direct"), dist.get_rank(), dist.get_world_size())


def outcome(work):
    future = work.get_future()
    future.wait()
    return [tensor.tolist() for tensor in future.value()]


@only_ucc
@pytest.mark.ranks(backend=None)
def test_rendezvous_leaves_the_logging_handlers_alone(rank):
    before = list(logging.root.handlers)
    dist.init_process_group("ucc", init_method="env://")
    seen = dist.get_backend(), dist.get_rank(), logging.root.handlers == before
    dist.destroy_process_group()
    assert seen == ("ucc", rank, True)


@only_ucc
@pytest.mark.ranks(1, backend=None)
@pytest.mark.earns("missing-rank")
def test_a_missing_rank_makes_the_default_store_time_out(rank):
    patience = timedelta(seconds=1)
    assert error_of(dist.init_process_group, "ucc", "env://", patience, world_size=2, rank=0) == (
        "DistStoreError: Timed out after 2 seconds waiting for clients. 1/2 clients joined."
    )


@only_ucc
@pytest.mark.ranks(backend=None)
def test_the_backend_can_be_built_directly_and_answers_through_futures(rank, tmp_path):
    store = dist.FileStore(str(tmp_path / "store"), 2)
    backend = dist.ProcessGroupUCC(store, rank, 2, timeout=timedelta(seconds=50))
    total = torch.tensor([rank + 1.0])
    future = backend.allreduce([total]).get_future()
    assert [future.wait()[0].item(), future.value()[0].item(), total.item()] == [3, 3, 3]
    assert future.done()
    assert (backend.name(), backend.rank(), backend.size()) == ("ucc", rank, 2)


@only_ucc
def test_empty_tensors_pass_through(rank, device):
    assert outcome(direct().broadcast([torch.empty(0, device=device)])) == [[]]


@only_ucc
@pytest.mark.ranks(3)
def test_broadcast_by_options_and_by_root(rank, device):
    backend, seen = direct(), []
    for root in range(3):
        first, second = (torch.tensor([base + rank], device=device) for base in (0, 10))
        chosen = options(dist.BroadcastOptions, rootRank=root, rootTensor=0)
        seen += outcome(backend.broadcast([first], chosen))
        seen += outcome(backend.broadcast(second, root=root))
    assert seen == [[0], [10], [1], [11], [2], [12]]


@only_ucc
@pytest.mark.ranks(3)
def test_all_gather_into_a_list_and_into_one_tensor(rank, device):
    backend, own = direct(), torch.tensor([rank + 1.0], device=device)
    shares, whole = [torch.zeros_like(own) for _ in range(3)], own.new_zeros(3)
    listed = outcome(backend.allgather([shares], [own]))
    assert (listed, torch.cat(shares).tolist(), outcome(backend._allgather_base(whole, own))) == (
        [[1], [2], [3]],
        [1, 2, 3],
        [[1, 2, 3]],
    )


@only_ucc
def test_a_call_takes_one_tensor(rank, device):
    backend, two = direct(), [torch.ones(1, device=device) for _ in range(2)]
    assert {error_of(call, two) for call in (backend.broadcast, backend.allreduce)} == {
        "ValueError: ProcessGroupUCC takes 1 tensor. Got 2. "
    }


@only_ucc
@pytest.mark.ranks(3)
def test_all_reduce_and_reduce_with_each_op(rank, device):
    inputs = [0b0111, 0b1101, 0b10101]
    expected = {"SUM": sum(inputs), "PRODUCT": math.prod(inputs), "MIN": 7, "MAX": 21}
    for name, op in (("BAND", operator.and_), ("BOR", operator.or_), ("BXOR", operator.xor)):
        expected[name] = functools.reduce(op, inputs)

    backend, everywhere, at_root = direct(), {}, {}
    own = torch.tensor(inputs[rank], dtype=torch.int32, device=device)
    for name in expected:
        op = getattr(ReduceOp, name)
        chosen = options(dist.AllreduceOptions, reduceOp=op)
        (everywhere[name],) = outcome(backend.allreduce([own.clone()], chosen))
        each = (options(dist.ReduceOptions, reduceOp=op, rootRank=root) for root in range(3))
        (at_root[name],) = [outcome(backend.reduce([own.clone()], it)) for it in each][rank]
    assert everywhere == at_root == expected
    assert outcome(backend.allreduce(own)) == [sum(inputs)]


@only_ucc
@pytest.mark.ranks(3)
def test_everyone_sends_to_everyone(rank, device):
    backend, peers = direct(), [peer for peer in range(3) if peer != rank]
    sent = {peer: torch.tensor([10 * rank + peer], device=device) for peer in peers}
    received = {peer: torch.tensor([-1], device=device) for peer in peers}
    works = [backend.send([sent[peer]], peer, 0) for peer in peers]
    works += [backend.recv([received[peer]], peer, 0) for peer in peers]
    for work in works:
        work.wait()
    if device.type == "cuda":
        torch.cuda.synchronize()  # there, wait() only orders the streams
    assert [work.is_completed() for work in works] == [True] * 4
    assert [it.item() for it in received.values()] == [10 * peer + rank for peer in peers]


@only_ucc
@pytest.mark.ranks(gpus=2)
def test_barrier_takes_device_ids(rank):
    """Older releases of torch refused them in Python, with "device_ids not supported"."""

    store = store_for("arrivals")
    time.sleep(rank / 2)
    store.add("count", 1)
    dist.barrier(device_ids=[rank])
    assert store.add("count", 0) == 2


class TwoLayers(nn.Module):
    def __init__(self, first, second):
        super().__init__()
        self.first, self.second = nn.Linear(3, 4).to(first), nn.Linear(4, 2).to(second)

    def forward(self, batch):
        hidden = self.first(batch.to(self.first.weight.device)).tanh()
        return self.second(hidden.to(self.second.weight.device))


def weights(model):
    return torch.cat([weight.detach().cpu().flatten() for weight in model.parameters()])


def train(model, rows, loss_of=lambda output: output.square().mean()):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for batch in torch.linspace(-1, 2, 36).view(3, 4, 3):
        optimizer.zero_grad()
        loss_of(model(batch[rows])).backward()
        optimizer.step()
    return weights(model)


def own_rows(rank):
    return slice(2 * rank, 2 * rank + 2)


@pytest.mark.parametrize("as_view", [False, True], ids=["copied", "bucket view"])
@pytest.mark.parametrize(
    "layout",
    [
        pytest.param(layout, marks=pytest.mark.ranks(gpus=gpus))
        for layout, gpus in [
            ("cpu", 0),
            ("integer ids", 2),
            ("device ids", 2),
            ("two gpus each", 4),
        ]
    ],
)
def test_ddp_equals_one_process_on_the_whole_batch(rank, layout, as_view):
    devices, ids = {
        "cpu": (["cpu"] * 2, None),
        "integer ids": ([rank] * 2, [rank]),
        "device ids": ([rank] * 2, [torch.device("cuda", rank)]),
        "two gpus each": ([2 * rank, 2 * rank + 1], None),
    }[layout]
    # The ranks start apart, so that DDP has to hand out rank 0's weights.
    model = seeded(rank, TwoLayers, *devices)
    model = DistributedDataParallel(model, ids, gradient_as_bucket_view=as_view)
    expected = train(seeded(0, TwoLayers, "cpu", "cpu"), slice(None))
    torch.testing.assert_close(train(model, own_rows(rank)), expected)


class Branches(nn.Module):
    """The gradient of each weight that is used is the input."""

    def __init__(self, device):
        super().__init__()
        self.each = nn.ParameterList(torch.ones((), device=device) for _ in range(3))

    def forward(self, value, used):
        return [self.each[index] * value for index in used]


def branches(device, **settings):
    return DistributedDataParallel(Branches(device), **settings)


def gradients(model):
    return [None if it.grad is None else it.grad.item() for it in model.parameters()]


@pytest.mark.parametrize("as_view", [False, True], ids=["copied", "bucket view"])
@pytest.mark.parametrize("setting", ["find_unused_parameters", "static_graph"])
def test_ddp_with_locally_and_globally_unused_parameters(rank, device, setting, as_view):
    model, seen = branches(device, gradient_as_bucket_view=as_view, **{setting: True}), []
    for step in (1, 2, 3):
        model.zero_grad()
        sum(model(step * (rank + 1.0), used=range(rank + 1))).backward()
        seen.append(gradients(model))
    assert seen == [[1.5 * step, step, None] for step in (1, 2, 3)]


@pytest.mark.parametrize("used", [3, 2], ids=["all used", "one unused"])
def test_ddp_lets_an_output_be_ignored(rank, device, used):
    model, seen = branches(device, find_unused_parameters=used < 3), []
    for _ in range(2):
        model(100.0, range(used))
        model.zero_grad()
        sum(model(rank + 1.0, range(used))).backward()
        seen.append(gradients(model))
    assert seen == [[1.5] * used + [None] * (3 - used)] * 2


@only_ucc
def test_ddp_fails_on_sparse_gradients(rank, device):
    model = DistributedDataParallel(nn.EmbeddingBag(5, 2, sparse=True).to(device))
    error = error_of(model(torch.tensor([[rank, 4]], device=device)).sum().backward)
    assert error.endswith("ProcessGroupUCC input tensor has to be dense")


def test_a_communication_hook_can_chain_futures(rank, device):
    def hook(group, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        summed = group.allreduce([bucket.buffer()]).get_future()
        return summed.then(lambda it: it.value()[0] * 10).then(lambda it: it.value() + 1)

    def local_hook(_, bucket):
        (future := torch.futures.Future()).set_result(torch.ones_like(bucket.buffer()))
        return future.then(lambda it: it.value() + 1)

    seen = []
    for each in (hook, local_hook):
        model = branches(device)
        model.register_comm_hook(dist.group.WORLD, each)
        sum(model(rank + 1.0, range(3))).backward()
        seen.append(gradients(model))
    assert seen == [[31] * 3, [2] * 3]


def test_bad_communication_hooks_are_refused(rank, device):
    def wrong_bucket(state, bucket: int) -> torch.futures.Future[torch.Tensor]: ...
    def wrong_return(state, bucket: dist.GradBucket) -> int: ...
    def returns_a_number(state, bucket):
        return 1

    model = branches(device)
    with pytest.raises(TypeError, match="Communication hook must be callable"):
        model.register_comm_hook(None, 1)
    with pytest.raises(ValueError, match=r"bucket annotation should be dist\.GradBucket"):
        model.register_comm_hook(None, wrong_bucket)
    with pytest.raises(ValueError, match=r"return annotation should be torch\.futures\.Future"):
        model.register_comm_hook(None, wrong_return)
    model.register_comm_hook(None, returns_a_number)
    assert error_of(model.register_comm_hook, None, returns_a_number) == (
        "RuntimeError: register_comm_hook or register_builtin_comm_hook can only be called once."
    )
    with pytest.raises(RuntimeError, match=r"must return a torch\.futures\.Future object, but got"):
        sum(model(1.0, range(3))).backward()


@pytest.mark.ranks(3)
def test_sequence_numbers_advance_alike_on_all_members(rank, device):
    groups = {"default": dist.group.WORLD, "new": dist.new_group()}
    if (subgroup := dist.new_group([0, 2])) != dist.GroupMember.NON_GROUP_MEMBER:
        groups["sub"] = subgroup
    seen = {name: [group._get_sequence_number_for_group()] for name, group in groups.items()}
    for name, group in groups.items():
        for _ in range(3):
            dist.all_reduce(torch.ones(1, device=device), group=group)
            seen[name].append(group._get_sequence_number_for_group())
    outside = {"default": [0, 1, 2, 3], "new": [0, 1, 2, 3]}
    inside = outside | {"sub": [0, 1, 2, 3]}
    assert seen == [inside, outside, inside][rank]


@pytest.mark.ranks(3)
def test_a_rank_outside_a_group_is_warned(rank, device):
    group, own = dist.new_group([0, 2]), torch.tensor([rank + 1], device=device)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if rank == 1:
            dist.all_gather([own.clone(), own.clone()], own, group)
            dist.all_reduce(own, group=group)
            dist.barrier(group)
            dist.broadcast(own, 0, group)
    if rank != 1:
        dist.all_reduce(own, group=group)
    texts = [
        f"Running {name} on global rank 1 which does not belong to the given group."
        for name in ("all_gather", "all_reduce", "barrier", "broadcast")
    ]
    assert own.item() == (2 if rank == 1 else 4)
    assert [str(warning.message) for warning in caught] == (texts if rank == 1 else [])


@pytest.mark.ranks(3)
def test_group_and_global_ranks_translate_both_ways(rank):
    group = dist.new_group([1, 2])
    if rank == 0:
        assert (dist.get_rank(group), dist.get_world_size(group)) == (-1, -1)
        return
    with pytest.raises(ValueError, match="Global rank 0 is not part of group"):
        dist.get_group_rank(group, 0)
    with pytest.raises(ValueError, match="Group rank 2 is not part of group"):
        dist.get_global_rank(group, 2)
    assert dist.get_group_rank(group, rank) == rank - 1
    assert dist.get_global_rank(group, rank - 1) == rank
    assert dist.get_process_group_ranks(group) == [1, 2]


def test_mixed_dtypes_in_a_list_are_refused(rank, device):
    own = torch.ones(2, device=device)
    alike, mixed = [own.clone(), own.clone()], [own.double(), own.clone()]
    errors = [
        error_of(dist.all_gather, mixed, own),
        error_of(dist.all_gather, alike, own.double()),
        error_of(dist.reduce_scatter, own, mixed),
        error_of(dist.all_to_all, mixed, alike),
        error_of(dist.all_to_all, alike, mixed),
        error_of(dist.scatter, own, mixed, rank),
    ]
    starts = {error.partition("Found")[0] for error in errors}
    assert starts == {"ValueError: Invalid usage of tensors with different dtypes"}


def test_complex_tensors_work(rank, device):
    own = torch.tensor([rank + 1j], device=device)
    # A complex tensor counts as pairs of floats, so the two mix.
    shares = [torch.zeros_like(own), torch.zeros(1, 2, device=device)]
    dist.all_gather(shares, own)
    dist.all_reduce(own)
    assert ([share.tolist() for share in shares], own.item()) == ([[1j], [[1, 1]]], 1 + 2j)


def reduced(tensor):
    dist.all_reduce(tensor := tensor + 0, async_op=True).wait()
    return tensor * 2


def gathered(tensor):
    shares = [torch.empty_like(tensor) for _ in range(2)]
    dist.all_gather(shares, tensor, async_op=True).wait()
    return torch.cat(shares) * 2


def broadcast(tensor):
    dist.broadcast(tensor := tensor + 0, 1, async_op=True).wait()
    return tensor * 2


def collectives_in(graph):
    return [str(it.target).split(".")[1] for it in graph.graph.nodes if "c10d" in str(it.target)]


def traced(function, tensor):
    """The collectives in a function's graph, and what the function gave while it was traced."""
    answers = []
    graph = make_fx(lambda own: answers.append(function(own)))(tensor)
    return collectives_in(graph), answers[0].tolist()


def test_make_fx_traces_collectives(rank, device):
    functions = reduced, gathered, broadcast, lambda tensor: gathered(reduced(tensor))
    expected = [
        (["allreduce_"], [6]),
        (["allgather_"], [2, 4]),
        (["broadcast_"], [4]),
        (["allreduce_", "allgather_"], [12, 12]),
    ]
    assert [traced(it, torch.tensor([rank + 1.0], device=device)) for it in functions] == expected


def test_make_fx_traces_collectives_with_their_waits(rank, device):
    group = dist.group.WORLD

    def reduce(tensor):
        return functional.all_reduce(tensor, "sum", group)

    def gather(tensor):
        # The form without `out` is a coalesced call, which UCC lacks.
        start = torch.ops._c10d_functional.all_gather_into_tensor_out
        whole = start(tensor, 2, group.group_name, out=tensor.new_empty(2))
        return functional.wait_tensor(whole)

    functions = [
        lambda tensor: reduce(tensor) * 2,
        lambda tensor: gather(tensor) * 2,
        lambda tensor: functional.broadcast(tensor, 1, group) * 2,
        lambda tensor: reduce(reduce(tensor)) * 2,
        lambda tensor: reduce(tensor) + reduce(tensor * 10),
    ]
    graphs = [make_fx(function)(torch.zeros(1, device=device)) for function in functions]
    own = torch.tensor([rank + 1.0], device=device)
    expected = [
        (["all_reduce", "wait_tensor"], [6]),
        (["all_gather_into_tensor_out", "wait_tensor"], [2, 4]),
        (["broadcast", "wait_tensor"], [4]),
        (["all_reduce", "wait_tensor"] * 2, [12]),
        (["all_reduce", "wait_tensor"] * 2, [33]),
    ]
    assert [(collectives_in(graph), graph(own).tolist()) for graph in graphs] == expected


@pytest.fixture
def modules_are_left_alone():
    before = nn.Module.__call__
    yield
    assert nn.Module.__call__ is before


@pytest.mark.usefixtures("modules_are_left_alone")
def test_tracing_on_one_rank_leaves_the_others_modules_alone(rank):
    if rank == 0:
        graph = traced(lambda tensor: reduced(reduced(tensor)), torch.ones(1))
        assert graph == (["allreduce_"] * 2, [16])
    else:
        assert reduced(nn.ReLU()(reduced(torch.ones(1)))).tolist() == [16]


def test_every_collective_dispatches(rank, device):
    seen = {}

    def check(call):
        own = torch.tensor([1.0, 2.0], device=device) + 10 * rank
        output = torch.zeros(4, device=device)
        call(own, output)
        return own.tolist(), output.tolist()

    def at_root(shares):
        return list(shares) if rank == 0 else None

    calls = {
        "broadcast": lambda own, out: dist.broadcast(own, 1),
        "all_reduce": lambda own, out: dist.all_reduce(own),
        "reduce": lambda own, out: dist.reduce(own, 0),
        "all_gather": lambda own, out: dist.all_gather(list(out.split(2)), own),
        "all_gather_tensor": lambda own, out: dist.all_gather_into_tensor(out, own),
        "gather": lambda own, out: dist.gather(own, at_root(out.split(2)), 0),
        "scatter": lambda own, out: dist.scatter(out[:1], at_root(own.split(1)), 0),
        "reduce_scatter": lambda own, out: dist.reduce_scatter(out[:1], list(own.split(1))),
        "reduce_scatter_tensor": lambda own, out: dist.reduce_scatter_tensor(out[:1], own),
        "all_to_all": lambda own, out: dist.all_to_all([out[:1], out[1:2]], [*own.split(1)]),
        "all_to_all_single": lambda own, out: dist.all_to_all_single(out[:2], own),
    }
    for name, call in calls.items():
        own, output = check(call)
        is_in_place = name in ("broadcast", "all_reduce", "reduce")
        seen[name] = own if is_in_place else [value for value in output if value]
    dist.barrier()
    if rank != 0:
        del seen["reduce"]  # UCC does not say what the others are left with
    assert seen == {
        **({"reduce": [12, 14]} if rank == 0 else {}),
        "broadcast": [11, 12],
        "all_reduce": [12, 14],
        "all_gather": [1, 2, 11, 12],
        "all_gather_tensor": [1, 2, 11, 12],
        "gather": [1, 2, 11, 12] if rank == 0 else [],
        "scatter": [1 + rank],
        "reduce_scatter": [12 + 2 * rank],
        "reduce_scatter_tensor": [12 + 2 * rank],
        "all_to_all": [1 + rank, 11 + rank],
        "all_to_all_single": [1 + rank, 11 + rank],
    }

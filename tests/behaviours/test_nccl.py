"""NCCL's operations on GPU tensors, through the group's own methods."""

import os
import time
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

from tests.behaviours.calls import no_findings, options, own_gpu, store_for
from tests.running import error_of
from tests.torch_versions import by_nccl

pytestmark = [pytest.mark.ranks(2, backend="nccl"), pytest.mark.only_on("nccl"), no_findings]

FLOATS = (torch.half, torch.float, torch.double)
AllgatherOptions = torch._C._distributed_c10d.AllgatherOptions


def seat(rank):
    return dist.group.WORLD, own_gpu(rank)


def premul_sums(gpu):
    """Each multiplies by 3."""
    for dtype in FLOATS:
        for factor in (3.0, torch.tensor([3.0], dtype=dtype, device=gpu)):
            yield dtype, dist._make_nccl_premul_sum(factor)


def test_empty_tensors_pass_through(rank):
    group, gpu = seat(rank)
    own, shares = torch.empty(0, device=gpu), [torch.empty(0, device=gpu) for _ in range(2)]
    waits = [
        group.broadcast([own]).wait(),
        group.allreduce([own]).wait(),
        group.reduce([own]).wait(),
        group.allgather([shares], [own]).wait(),
        group.reduce_scatter([own], [shares]).wait(),
    ]
    assert (waits, [tensor.tolist() for tensor in (own, *shares)]) == ([True] * 5, [[], [], []])


@pytest.mark.ranks(3)
def test_broadcast_from_every_root(rank):
    group, gpu = seat(rank)
    tensors = [torch.tensor([rank, 10 + rank], device=gpu) for _ in range(3)]
    for root, tensor in enumerate(tensors):
        chosen = options(dist.BroadcastOptions, rootRank=root, rootTensor=0)
        group.broadcast([tensor], chosen).wait()
    assert [tensor.tolist() for tensor in tensors] == [[0, 10], [1, 11], [2, 12]]


@pytest.mark.ranks(4)
def test_all_reduce_with_each_arithmetic_op(rank):
    expected = {"SUM": 14, "AVG": 3.5, "PRODUCT": 120, "MIN": 2, "MAX": 5}

    group, gpu = seat(rank)
    totals = {name: torch.tensor([rank + 2.0], device=gpu) for name in expected}
    for name, total in totals.items():
        chosen = options(dist.AllreduceOptions, reduceOp=getattr(ReduceOp, name))
        group.allreduce([total], chosen).wait()
    assert {name: total.item() for name, total in totals.items()} == expected


def test_all_reduce_premultiplies_by_a_number_or_a_tensor(rank):
    group, gpu = seat(rank)
    seen = []
    for dtype, op in premul_sums(gpu):
        total = torch.tensor([rank + 1.0], dtype=dtype, device=gpu)
        group.allreduce([total], options(dist.AllreduceOptions, reduceOp=op)).wait()
        seen.append((total.dtype, total.item()))
    assert seen == [(dtype, 9) for dtype in FLOATS for _ in range(2)]


@pytest.mark.parametrize("name", ["BAND", "BOR", "BXOR"])
def test_bitwise_reductions_are_refused(rank, name):
    group, gpu = seat(rank)
    bits, op = torch.tensor([rank + 1], device=gpu), getattr(ReduceOp, name)
    errors = [
        error_of(group.allreduce, [bits], options(dist.AllreduceOptions, reduceOp=op)),
        error_of(group.reduce, [bits], options(dist.ReduceOptions, reduceOp=op)),
    ]
    group.allreduce([bits]).wait()
    refusal = f"ValueError: Cannot use ReduceOp.{name} with NCCL"
    assert (errors, bits.item()) == ([refusal] * 2, 3)


def test_sparse_all_reduce_is_refused(rank):
    group, gpu = seat(rank)
    refusal = (
        "RuntimeError: NCCL does not support all_reduce with sparse tensors. "
        "Please use dense tensors instead."
    )
    assert error_of(group.allreduce, [torch.eye(3).to_sparse().to(gpu)]) == refusal


@pytest.mark.ranks(3)
def test_reduce_changes_only_the_roots_tensor(rank):
    group, gpu = seat(rank)
    for root in range(3):
        seen = []
        for dtype, op in [(torch.long, ReduceOp.SUM), *premul_sums(gpu)]:
            own = torch.tensor([rank + 1], dtype=dtype, device=gpu)
            chosen = options(dist.ReduceOptions, rootRank=root, rootTensor=0, reduceOp=op)
            group.reduce([own], chosen).wait()
            seen.append(own.item())
        assert seen == ([6] + [18] * 6 if root == rank else [rank + 1] * 7)


@pytest.mark.ranks(3)
def test_all_gather_into_a_list_and_into_one_tensor(rank):
    group, gpu = seat(rank)
    own = torch.tensor([rank, 10.0 + rank], device=gpu)
    shares, whole = [torch.zeros(2, device=gpu) for _ in range(3)], torch.zeros(6, device=gpu)
    group.allgather([shares], [own], AllgatherOptions()).wait()
    group._allgather_base(whole, own).wait()
    assert ([share.tolist() for share in shares], whole.tolist()) == (
        [[0, 10], [1, 11], [2, 12]],
        [0, 10, 1, 11, 2, 12],
    )


def test_all_gather_checks_the_size_and_type_of_its_output(rank):
    group, gpu = seat(rank)
    own = torch.ones(1, device=gpu)
    outputs = torch.zeros(3, device=gpu), torch.zeros(3, dtype=torch.long, device=gpu)
    refusals = [
        "ValueError: output tensor size must be equal to world_size times input tensor size",
        "TypeError: output tensor must have the same type as input tensor",
    ]
    assert [error_of(group._allgather_base, output, own) for output in outputs] == refusals


def gather(group, own, root):
    shares = [torch.full_like(own, -1) for _ in range(group.size())]
    lists = [shares] if group.rank() == root else []
    group.gather(lists, [own], options(dist.GatherOptions, rootRank=root)).wait()
    return shares


def scatter(group, shares, root):
    own, lists = torch.full_like(shares[0], -1), [shares] if group.rank() == root else []
    group.scatter([own], lists, options(dist.ScatterOptions, rootRank=root)).wait()
    return own


@pytest.mark.ranks(3)
def test_gather_and_scatter_for_every_root(rank):
    group, gpu = seat(rank)
    shares = [torch.tensor([10 * rank + peer], device=gpu) for peer in range(3)]
    gathered = [torch.cat(gather(group, shares[root], root)).tolist() for root in range(3)]
    scattered = [scatter(group, shares, root).item() for root in range(3)]
    assert scattered == [rank, 10 + rank, 20 + rank]
    assert gathered == [scattered if root == rank else [-1] * 3 for root in range(3)]


def test_a_thousand_gathers_in_a_row(rank):
    group, gpu = seat(rank)
    owns = (torch.arange(1000, device=gpu) * 2 + rank).split(1)
    rounds = [gather(group, own, step % 2) for step, own in enumerate(owns)]
    expected = [[2 * step, 2 * step + 1] for step in range(1000)]
    assert [torch.cat(shares).tolist() for shares in rounds[rank::2]] == expected[rank::2]


def test_a_thousand_scatters_in_a_row(rank):
    group, gpu = seat(rank)
    rows = (torch.arange(2000, device=gpu) + 5000 * rank).view(1000, 2)
    owns = [scatter(group, list(row.split(1)), step % 2) for step, row in enumerate(rows)]
    expected = [2 * step + rank + 5000 * (step % 2) for step in range(1000)]
    assert torch.cat(owns).tolist() == expected


@pytest.mark.parametrize("name", ["gather", "scatter"])
def test_gather_and_scatter_check_their_arguments(rank, name):
    group, gpu = seat(rank)
    own, lists = [torch.ones(1, device=gpu)], [[torch.ones(1, device=gpu) for _ in range(2)]]
    call, tensors = getattr(group, name), (lists, own) if name == "gather" else (own, lists)
    kind = dist.GatherOptions if name == "gather" else dist.ScatterOptions
    for root in (-1, 2):
        error = error_of(call, *tensors, options(kind, rootRank=root))
        assert error == f"ValueError: ProcessGroupNCCL::{name}: invalid root rank: {root}"
    error = error_of(call, *tensors, 0)
    assert error.startswith(f"TypeError: {name}(): incompatible function arguments")
    error = error_of(call, [], [], options(kind, rootRank=0))
    # NotImplementedError is a RuntimeError.
    assert error.startswith("NotImplementedError: There were no tensor arguments to this function")


def test_reduce_scatter_from_a_list_and_from_one_tensor(rank):
    group, gpu = seat(rank)
    whole, seen = torch.tensor([1.0, 2.0], device=gpu) * (rank + 2), []
    premul_sum = dist._make_nccl_premul_sum(3.0)
    for op in (ReduceOp.SUM, ReduceOp.MIN, ReduceOp.MAX, ReduceOp.PRODUCT, premul_sum):
        chosen = options(dist.ReduceScatterOptions, reduceOp=op)
        of_list, of_tensor = torch.zeros(1, device=gpu), torch.zeros(1, device=gpu)
        group.reduce_scatter([of_list], [list(whole.split(1))], chosen).wait()
        group._reduce_scatter_base(of_tensor, whole, chosen).wait()
        seen.append((of_list.item(), of_tensor.item()))
    expected = [5, 2, 3, 6, 15], [10, 4, 6, 24, 30]
    assert seen == [(total, total) for total in expected[rank]]


def test_reduce_scatter_checks_the_size_and_type_of_its_input(rank):
    group, gpu = seat(rank)
    own = torch.ones(1, device=gpu)
    inputs = torch.zeros(3, device=gpu), torch.zeros(3, dtype=torch.long, device=gpu)
    refusals = [
        "ValueError: input tensor must be the same size as output size times world size",
        "TypeError: input tensor must be the same type as the output tensor.",
    ]
    assert [error_of(group._reduce_scatter_base, own, whole) for whole in inputs] == refusals


def test_all_to_all_survives_emptying_the_cache_before_its_wait(rank):
    group, gpu = seat(rank)
    whole, shares = torch.zeros(2, device=gpu), [torch.zeros(1, device=gpu) for _ in range(2)]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        sent = torch.tensor([0.0, 1.0], device=gpu) + 10 * rank
        works = [
            group.alltoall_base(whole, sent, [], [], dist.AllToAllOptions()),
            group.alltoall(shares, list((sent + 100).split(1)), dist.AllToAllOptions()),
        ]
        del sent
        torch.cuda.empty_cache()
        for work in works:
            work.wait()
    torch.cuda.synchronize()
    assert whole.tolist() == [rank, 10 + rank]
    assert torch.cat(shares).tolist() == [100 + rank, 110 + rank]


def test_a_captured_all_reduce_runs_only_at_each_replay(rank):
    group, gpu = seat(rank)
    total, steps = torch.ones(1, device=gpu), torch.zeros(1, device=gpu)
    group.allreduce([total]).wait()
    seen = [(total.item(), steps.item())]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        total += 0.0
        group.allreduce([total]).wait()
        steps += total
    seen.append((total.item(), steps.item()))
    graph.replay()
    graph.replay()
    assert [*seen, (total.item(), steps.item())] == [(2, 0), (2, 0), (8, 4 + 8)]


@pytest.mark.ranks(timeout=10)
def test_hundreds_of_replays_never_trip_the_watchdog(rank):
    group, gpu = seat(rank)
    total = torch.zeros(1, device=gpu)
    largest = options(dist.AllreduceOptions, reduceOp=ReduceOp.MAX)
    for _ in range(3):
        group.allreduce([total], largest).wait()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            total += rank
            group.allreduce([total], largest).wait()
        time.sleep(4)  # in all, longer than the timeout
        for _ in range(100):
            graph.replay()
    assert total.item() == 300


def test_barrier_completes_the_operations_before_it(rank):
    group, gpu = seat(rank)
    totals = [torch.tensor([rank + 10.0 * step], device=gpu) for step in range(3)]
    works = [group.allreduce([total]) for total in totals]
    group.barrier(options(dist.BarrierOptions, device_ids=[rank])).wait()
    assert ([total.item() for total in totals], [work.is_completed() for work in works]) == (
        [1, 21, 41],
        [True] * 3,
    )


@pytest.mark.parametrize("sent", [[1.5, -2.0], [1 + 2j, -3j]], ids=["real", "complex"])
def test_send_and_receive(rank, sent):
    group, gpu = seat(rank)
    message = torch.tensor(sent, device=gpu) * (rank == 0)
    dist.send(message, 1) if rank == 0 else dist.recv(message, 0)
    reply = message * 2 * rank
    parts = [torch.view_as_real(reply) if reply.is_complex() else reply]
    (group.recv(parts, 1, 0) if rank == 0 else group.send(parts, 0, 0)).wait()
    assert (message.tolist(), reply.tolist()) == (sent, [2 * value for value in sent])


def test_send_and_receive_a_list_of_objects(rank):
    sent = [7, "seven", {"nested": (None, 7.0)}]
    gpu, objects = own_gpu(rank), list(sent) if rank == 0 else [None] * 3
    if rank == 0:
        assert dist.send_object_list(objects, 1, device=gpu) is None
    else:
        assert dist.recv_object_list(objects, 0, device=gpu) == 0
    assert objects == sent


@pytest.mark.ranks(backend=None)
def test_options_and_the_allocator_hook_are_accepted(rank):
    chosen = dist.ProcessGroupNCCL.Options()
    by_default, chosen.is_high_priority_stream = chosen.is_high_priority_stream, True
    gpu = own_gpu(rank)
    with mock.patch.dict(os.environ, TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK="1"):
        dist.init_process_group("nccl", pg_options=chosen)
        whole = torch.zeros(2, device=gpu)
        dist.group.WORLD._allgather_base(whole, torch.tensor([rank + 1.0], device=gpu)).wait()
    backend = dist.group.WORLD._get_backend(gpu)
    is_nccl = isinstance(backend, dist.ProcessGroupNCCL)
    seen = is_nccl, by_default, backend.options.is_high_priority_stream, whole.tolist()
    dist.destroy_process_group()
    assert seen == (True, False, True, [1, 2])


def test_the_backend_can_be_built_directly_with_options(rank):
    chosen = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    chosen._timeout, chosen.config.max_ctas = timedelta(seconds=45), 4
    backend = dist.ProcessGroupNCCL(store_for("direct"), rank, 2, chosen)
    totals = [torch.tensor([rank + 1.0], device=own_gpu(rank)) for _ in range(2)]
    backend.allreduce(totals[:1]).wait()
    backend.allreduce(totals[1], ReduceOp.MAX).wait()
    kept = backend.options
    settings = kept.is_high_priority_stream, kept._timeout.seconds, kept.config.max_ctas
    assert (
        backend.name(),
        backend.rank(),
        backend.size(),
        settings,
        torch.cat(totals).tolist(),
    ) == (by_nccl("nccl", "nccl2"), rank, 2, (True, 45, 4), [3, 2])


def test_one_group_serves_many_tests_even_after_refusals(rank):
    group, gpu = seat(rank)
    bitwise, seen = options(dist.AllreduceOptions, reduceOp=ReduceOp.BOR), []
    for step in range(6):
        own = torch.tensor([step + rank], device=gpu)
        with pytest.raises(ValueError, match="Cannot use ReduceOp"):
            group.allreduce([own], bitwise)
        with pytest.raises(ValueError, match="invalid root rank"):
            gather(group, own, -1)
        group.allreduce([own]).wait()
        seen.append(scatter(group, gather(group, own + rank, step % 2), step % 2).item())
        dist.barrier(device_ids=[rank])
    assert seen == [[1, 3, 5, 7, 9, 11], [2, 4, 6, 8, 10, 12]][rank]

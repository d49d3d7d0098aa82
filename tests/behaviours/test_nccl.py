"""NCCL's operations on GPU tensors, through the group's own methods."""

import os
import time
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

from tests.behaviours.calls import options, own_gpu, store_for
from tests.running import error_of

FLOATS = (torch.half, torch.float, torch.double)
AllgatherOptions = torch._C._distributed_c10d.AllgatherOptions


def seat(rank):
    return dist.group.WORLD, own_gpu(rank)


def premul_sums(gpu):
    """Each multiplies by 3."""
    for dtype in FLOATS:
        for factor in (3.0, torch.tensor([3.0], dtype=dtype, device=gpu)):
            yield dtype, dist._make_nccl_premul_sum(factor)


def test_empty_tensors_pass_through(ranks):
    def body(rank):
        group, gpu = seat(rank)
        own, shares = torch.empty(0, device=gpu), [torch.empty(0, device=gpu) for _ in range(2)]
        waits = [
            group.broadcast([own]).wait(),
            group.allreduce([own]).wait(),
            group.reduce([own]).wait(),
            group.allgather([shares], [own]).wait(),
            group.reduce_scatter([own], [shares]).wait(),
        ]
        return waits, [tensor.tolist() for tensor in (own, *shares)]

    assert ranks(body, 2, "nccl") == [([True] * 5, [[], [], []])] * 2


def test_broadcast_from_every_root(ranks):
    def body(rank):
        group, gpu = seat(rank)
        tensors = [torch.tensor([rank, 10 + rank], device=gpu) for _ in range(3)]
        for root, tensor in enumerate(tensors):
            chosen = options(dist.BroadcastOptions, rootRank=root, rootTensor=0)
            group.broadcast([tensor], chosen).wait()
        return [tensor.tolist() for tensor in tensors]

    assert ranks(body, 3, "nccl") == [[[0, 10], [1, 11], [2, 12]]] * 3


def test_all_reduce_with_each_arithmetic_op(ranks):
    expected = {"SUM": 14, "AVG": 3.5, "PRODUCT": 120, "MIN": 2, "MAX": 5}

    def body(rank):
        group, gpu = seat(rank)
        totals = {name: torch.tensor([rank + 2.0], device=gpu) for name in expected}
        for name, total in totals.items():
            chosen = options(dist.AllreduceOptions, reduceOp=getattr(ReduceOp, name))
            group.allreduce([total], chosen).wait()
        return {name: total.item() for name, total in totals.items()}

    assert ranks(body, 4, "nccl") == [expected] * 4


def test_all_reduce_premultiplies_by_a_number_or_a_tensor(ranks):
    def body(rank):
        group, gpu = seat(rank)
        seen = []
        for dtype, op in premul_sums(gpu):
            total = torch.tensor([rank + 1.0], dtype=dtype, device=gpu)
            group.allreduce([total], options(dist.AllreduceOptions, reduceOp=op)).wait()
            seen.append((total.dtype, total.item()))
        return seen

    assert ranks(body, 2, "nccl") == [[(dtype, 9) for dtype in FLOATS for _ in range(2)]] * 2


@pytest.mark.parametrize("name", ["BAND", "BOR", "BXOR"])
def test_bitwise_reductions_are_refused(ranks, name):
    def body(rank):
        group, gpu = seat(rank)
        bits, op = torch.tensor([rank + 1], device=gpu), getattr(ReduceOp, name)
        errors = [
            error_of(group.allreduce, [bits], options(dist.AllreduceOptions, reduceOp=op)),
            error_of(group.reduce, [bits], options(dist.ReduceOptions, reduceOp=op)),
        ]
        group.allreduce([bits]).wait()
        return errors, bits.item()

    refusal = f"ValueError: Cannot use ReduceOp.{name} with NCCL"
    assert ranks(body, 2, "nccl") == [([refusal] * 2, 3)] * 2


def test_sparse_all_reduce_is_refused(ranks):
    def body(rank):
        group, gpu = seat(rank)
        return error_of(group.allreduce, [torch.eye(3).to_sparse().to(gpu)])

    refusal = (
        "RuntimeError: NCCL does not support all_reduce with sparse tensors. "
        "Please use dense tensors instead."
    )
    assert ranks(body, 2, "nccl") == [refusal] * 2


def test_reduce_changes_only_the_roots_tensor(ranks):
    def body(rank):
        group, gpu = seat(rank)
        seen = []
        for root in range(3):
            for dtype, op in [(torch.long, ReduceOp.SUM), *premul_sums(gpu)]:
                own = torch.tensor([rank + 1], dtype=dtype, device=gpu)
                chosen = options(dist.ReduceOptions, rootRank=root, rootTensor=0, reduceOp=op)
                group.reduce([own], chosen).wait()
                seen.append(own.item())
        return [seen[start : start + 7] for start in (0, 7, 14)]

    for rank, seen in enumerate(ranks(body, 3, "nccl")):
        assert seen == [[6] + [18] * 6 if root == rank else [rank + 1] * 7 for root in range(3)]


def test_all_gather_into_a_list_and_into_one_tensor(ranks):
    def body(rank):
        group, gpu = seat(rank)
        own = torch.tensor([rank, 10.0 + rank], device=gpu)
        shares, whole = [torch.zeros(2, device=gpu) for _ in range(3)], torch.zeros(6, device=gpu)
        group.allgather([shares], [own], AllgatherOptions()).wait()
        group._allgather_base(whole, own).wait()
        return [share.tolist() for share in shares], whole.tolist()

    assert ranks(body, 3, "nccl") == [([[0, 10], [1, 11], [2, 12]], [0, 10, 1, 11, 2, 12])] * 3


def test_all_gather_checks_the_size_and_type_of_its_output(ranks):
    def body(rank):
        group, gpu = seat(rank)
        own = torch.ones(1, device=gpu)
        outputs = torch.zeros(3, device=gpu), torch.zeros(3, dtype=torch.long, device=gpu)
        return [error_of(group._allgather_base, output, own) for output in outputs]

    refusals = [
        "ValueError: output tensor size must be equal to world_size times input tensor size",
        "TypeError: output tensor must have the same type as input tensor",
    ]
    assert ranks(body, 2, "nccl") == [refusals] * 2


def gather(group, own, root):
    shares = [torch.full_like(own, -1) for _ in range(group.size())]
    lists = [shares] if group.rank() == root else []
    group.gather(lists, [own], options(dist.GatherOptions, rootRank=root)).wait()
    return shares


def scatter(group, shares, root):
    own, lists = torch.full_like(shares[0], -1), [shares] if group.rank() == root else []
    group.scatter([own], lists, options(dist.ScatterOptions, rootRank=root)).wait()
    return own


def test_gather_and_scatter_for_every_root(ranks):
    def body(rank):
        group, gpu = seat(rank)
        shares = [torch.tensor([10 * rank + peer], device=gpu) for peer in range(3)]
        gathered = [torch.cat(gather(group, shares[root], root)).tolist() for root in range(3)]
        return gathered, [scatter(group, shares, root).item() for root in range(3)]

    for rank, (gathered, scattered) in enumerate(ranks(body, 3, "nccl")):
        assert scattered == [rank, 10 + rank, 20 + rank]
        assert gathered == [scattered if root == rank else [-1] * 3 for root in range(3)]


def test_a_thousand_gathers_in_a_row(ranks):
    def body(rank):
        group, gpu = seat(rank)
        owns = (torch.arange(1000, device=gpu) * 2 + rank).split(1)
        rounds = [gather(group, own, step % 2) for step, own in enumerate(owns)]
        return [torch.cat(shares).tolist() for shares in rounds[rank::2]]

    expected = [[2 * step, 2 * step + 1] for step in range(1000)]
    assert ranks(body, 2, "nccl") == [expected[0::2], expected[1::2]]


def test_a_thousand_scatters_in_a_row(ranks):
    def body(rank):
        group, gpu = seat(rank)
        rows = (torch.arange(2000, device=gpu) + 5000 * rank).view(1000, 2)
        owns = [scatter(group, list(row.split(1)), step % 2) for step, row in enumerate(rows)]
        return torch.cat(owns).tolist()

    expected = [[2 * step + rank + 5000 * (step % 2) for step in range(1000)] for rank in (0, 1)]
    assert ranks(body, 2, "nccl") == expected


@pytest.mark.parametrize("name", ["gather", "scatter"])
def test_gather_and_scatter_check_their_arguments(ranks, name):
    def body(rank):
        group, gpu = seat(rank)
        own, lists = [torch.ones(1, device=gpu)], [[torch.ones(1, device=gpu) for _ in range(2)]]
        call, tensors = getattr(group, name), (lists, own) if name == "gather" else (own, lists)
        kind = dist.GatherOptions if name == "gather" else dist.ScatterOptions
        return [
            *(error_of(call, *tensors, options(kind, rootRank=root)) for root in (-1, 2)),
            error_of(call, *tensors, 0),
            error_of(call, [], [], options(kind, rootRank=0)),
        ]

    for below, above, without_options, without_tensors in ranks(body, 2, "nccl"):
        assert below == f"ValueError: ProcessGroupNCCL::{name}: invalid root rank: -1"
        assert above == f"ValueError: ProcessGroupNCCL::{name}: invalid root rank: 2"
        assert without_options.startswith(f"TypeError: {name}(): incompatible function arguments")
        # NotImplementedError is a RuntimeError.
        assert without_tensors.startswith(
            "NotImplementedError: There were no tensor arguments to this function"
        )


def test_reduce_scatter_from_a_list_and_from_one_tensor(ranks):
    def body(rank):
        group, gpu = seat(rank)
        whole, seen = torch.tensor([1.0, 2.0], device=gpu) * (rank + 2), []
        premul_sum = dist._make_nccl_premul_sum(3.0)
        for op in (ReduceOp.SUM, ReduceOp.MIN, ReduceOp.MAX, ReduceOp.PRODUCT, premul_sum):
            chosen = options(dist.ReduceScatterOptions, reduceOp=op)
            of_list, of_tensor = torch.zeros(1, device=gpu), torch.zeros(1, device=gpu)
            group.reduce_scatter([of_list], [list(whole.split(1))], chosen).wait()
            group._reduce_scatter_base(of_tensor, whole, chosen).wait()
            seen.append((of_list.item(), of_tensor.item()))
        return seen

    expected = [5, 2, 3, 6, 15], [10, 4, 6, 24, 30]
    assert ranks(body, 2, "nccl") == [[(it, it) for it in totals] for totals in expected]


def test_reduce_scatter_checks_the_size_and_type_of_its_input(ranks):
    def body(rank):
        group, gpu = seat(rank)
        own = torch.ones(1, device=gpu)
        inputs = torch.zeros(3, device=gpu), torch.zeros(3, dtype=torch.long, device=gpu)
        return [error_of(group._reduce_scatter_base, own, whole) for whole in inputs]

    refusals = [
        "ValueError: input tensor must be the same size as output size times world size",
        "TypeError: input tensor must be the same type as the output tensor.",
    ]
    assert ranks(body, 2, "nccl") == [refusals] * 2


def test_all_to_all_survives_emptying_the_cache_before_its_wait(ranks):
    def body(rank):
        group, gpu = seat(rank)
        whole, shares = torch.zeros(2, device=gpu), [torch.zeros(1, device=gpu) for _ in range(2)]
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
        return whole.tolist(), torch.cat(shares).tolist()

    assert ranks(body, 2, "nccl") == [([0, 10], [100, 110]), ([1, 11], [101, 111])]


def test_a_captured_all_reduce_runs_only_at_each_replay(ranks):
    def body(rank):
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
        return [*seen, (total.item(), steps.item())]

    assert ranks(body, 2, "nccl") == [[(2, 0), (2, 0), (8, 4 + 8)]] * 2


def test_hundreds_of_replays_never_trip_the_watchdog(ranks):
    def body(rank):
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
        return total.item()

    assert ranks(body, 2, "nccl", timeout=10) == [300, 300]


def test_barrier_completes_the_operations_before_it(ranks):
    def body(rank):
        group, gpu = seat(rank)
        totals = [torch.tensor([rank + 10.0 * step], device=gpu) for step in range(3)]
        works = [group.allreduce([total]) for total in totals]
        group.barrier(options(dist.BarrierOptions, device_ids=[rank])).wait()
        return [total.item() for total in totals], [work.is_completed() for work in works]

    assert ranks(body, 2, "nccl") == [([1, 21, 41], [True] * 3)] * 2


@pytest.mark.parametrize("sent", [[1.5, -2.0], [1 + 2j, -3j]], ids=["real", "complex"])
def test_send_and_receive(ranks, sent):
    def body(rank):
        group, gpu = seat(rank)
        message = torch.tensor(sent, device=gpu) * (rank == 0)
        dist.send(message, 1) if rank == 0 else dist.recv(message, 0)
        reply = message * 2 * rank
        parts = [torch.view_as_real(reply) if reply.is_complex() else reply]
        (group.recv(parts, 1, 0) if rank == 0 else group.send(parts, 0, 0)).wait()
        return message.tolist(), reply.tolist()

    assert ranks(body, 2, "nccl") == [(sent, [2 * value for value in sent])] * 2


def test_send_and_receive_a_list_of_objects(ranks):
    sent = [7, "seven", {"nested": (None, 7.0)}]

    def body(rank):
        gpu, objects = own_gpu(rank), list(sent) if rank == 0 else [None] * 3
        if rank == 0:
            return dist.send_object_list(objects, 1, device=gpu), objects
        return dist.recv_object_list(objects, 0, device=gpu), objects

    assert ranks(body, 2, "nccl") == [(None, sent), (0, sent)]


def test_options_and_the_allocator_hook_are_accepted(ranks):
    def body(rank):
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
        return seen

    assert ranks(body, needs="nccl") == [(True, False, True, [1, 2])] * 2


def test_the_backend_can_be_built_directly_with_options(ranks):
    def body(rank):
        chosen = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
        chosen._timeout, chosen.config.max_ctas = timedelta(seconds=45), 4
        backend = dist.ProcessGroupNCCL(store_for("direct"), rank, 2, chosen)
        totals = [torch.tensor([rank + 1.0], device=own_gpu(rank)) for _ in range(2)]
        backend.allreduce(totals[:1]).wait()
        backend.allreduce(totals[1], ReduceOp.MAX).wait()
        kept = backend.options
        settings = kept.is_high_priority_stream, kept._timeout.seconds, kept.config.max_ctas
        return backend.name(), backend.rank(), backend.size(), settings, torch.cat(totals).tolist()

    assert ranks(body, 2, "nccl") == [("nccl", rank, 2, (True, 45, 4), [3, 2]) for rank in (0, 1)]


def test_one_group_serves_many_tests_even_after_refusals(ranks):
    def body(rank):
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
        return seen

    assert ranks(body, 2, "nccl") == [[1, 3, 5, 7, 9, 11], [2, 4, 6, 8, 10, 12]]


def test_ranks_start_as_torchrun_starts_them(ranks, script, tmp_path):
    path = script("""
        import os, pathlib, sys
        import torch
        import torch.distributed as dist

        rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        urgent = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
        dist.init_process_group("nccl", rank=rank, world_size=world, pg_options=urgent)
        total = torch.tensor([rank + 1], device="cuda")
        dist.group.WORLD.allreduce([total]).wait()
        pathlib.Path(sys.argv[1], f"{rank}.txt").write_text(f"{total.item()} on {total.device}")
        dist.destroy_process_group()
    """)
    ranks(path, needs="nccl", args=[tmp_path])
    written = [(tmp_path / f"{rank}.txt").read_text() for rank in (0, 1)]
    assert written == ["3 on cuda:0", "3 on cuda:1"]

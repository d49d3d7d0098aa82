"""Streams, messages and batches on NCCL."""

import functools
import time

import pytest
import torch
import torch.distributed as dist

import dryrank
from tests.running import error_of, lines, run, values, verdict
from tests.torch_versions import by_nccl

on_nccl = functools.partial(run, backend="nccl")
nccl_values = functools.partial(values, backend="nccl")


@pytest.mark.parametrize(("async_op", "outcome"), [(False, "hang"), (True, "ok")])
def test_groups_in_opposite_orders_deadlock_only_on_one_stream(async_op, outcome):
    def program(rank):
        groups = [dist.new_group(), dist.new_group()]
        for order in (groups, groups[:: 1 - 2 * rank]):
            for group in order:
                dist.all_reduce(torch.ones(1, device=rank), group=group, async_op=async_op)
        torch.cuda.synchronize(rank)

    result = on_nccl(program)
    assert result.outcome == outcome
    assert [finding.code for finding in result.findings] == ["deadlock"] * (outcome == "hang")


def test_the_host_waits_for_a_late_peer_only_when_it_needs_the_result():
    def program(rank):
        torch.cuda.set_device(rank)
        dist.barrier()
        began, total = time.monotonic(), torch.ones(1, device=rank)
        time.sleep(5 * rank)
        dist.all_reduce(total)
        queued = round(time.monotonic() - began)
        return queued, (total * 2).item(), round(time.monotonic() - began)

    assert nccl_values(program) == [(0, 4.0, 5), (5, 4.0, 5)]


@pytest.mark.parametrize(("waits", "outcome"), [(True, "ok"), (False, "race")])
def test_another_stream_must_wait_before_it_uses_a_result(waits, outcome):
    def program(rank):
        torch.cuda.set_device(rank)
        dist.barrier()
        total, side = torch.ones(1, device=rank), torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            dist.all_reduce(total)
        if waits:
            torch.cuda.current_stream().wait_stream(side)
        return (total + 1).item()

    assert on_nccl(program).outcome == outcome


def ring(rank, size):
    block, incoming = torch.full([size], float(rank), device=rank), torch.empty(size, device=rank)
    for first in range(3):
        if rank == first:
            dist.send(block[:1], (rank + 1) % 3)
        elif rank == (first + 1) % 3:
            dist.recv(incoming[:1], first)
    dist.send(block, (rank + 1) % 3)
    dist.recv(incoming, (rank - 1) % 3)
    return incoming[-1].item()


def test_a_ring_that_sends_first_gets_a_warning_while_its_message_fits_the_buffer():
    result = on_nccl(functools.partial(ring, size=16), 3)
    (warning,) = result.findings
    assert (result.outcome, warning.code) == ("ok", "relies-on-buffering")
    assert lines(warning, 0) == ["dist.send(block, (rank + 1) % 3)"]
    assert result.values == [2, 0, 1]


def test_a_ring_that_sends_first_hangs_once_its_message_outgrows_the_buffer():
    result = on_nccl(functools.partial(ring, size=2**21), 3)
    assert verdict(result) == ("hang", "deadlock", [0, 1, 2])
    stuck_and_host = ["dist.send(block, (rank + 1) % 3)", "return incoming[-1].item()"]
    assert lines(result.findings[0], 0) == stuck_and_host


def test_the_seed_sizes_the_buffer():
    program = functools.partial(ring, size=200_000)
    assert {on_nccl(program, 3, seed=seed).outcome for seed in range(8)} == {"ok", "hang"}


def test_a_ring_in_one_batch_needs_no_buffer():
    def program(rank):
        block, incoming = torch.full([2**21], float(rank)).cuda(rank), torch.empty(2**21).cuda(rank)
        send = dist.P2POp(dist.isend, block, (rank + 1) % 3)
        (work,) = dist.batch_isend_irecv([send, dist.P2POp(dist.irecv, incoming, (rank - 1) % 3)])
        work.wait()
        return incoming[-1].item()

    assert nccl_values(program, 3) == [2, 0, 1]


def test_both_directions_of_a_pair_share_a_stream():
    def program(rank):
        ours, theirs = torch.ones(1, device=rank), torch.ones(1, device=rank)
        for work in (dist.irecv(theirs, 1 - rank), dist.isend(ours, 1 - rank)):
            work.wait()
        theirs.item()

    assert verdict(on_nccl(program))[:2] == ("hang", "deadlock")


def test_a_batched_message_meets_an_unbatched_one_only_on_a_shared_communicator():
    def program(rank):
        tensor = torch.ones(1, device=rank)
        dist.all_reduce(tensor)
        if rank:
            dist.recv(tensor, 0)
        else:
            dist.batch_isend_irecv([dist.P2POp(dist.isend, tensor, 1)])[0].wait()

    assert on_nccl(program).outcome == by_nccl("hang", "ok")


@pytest.mark.parametrize(
    ("backend", "received", "codes"), [("nccl", [1, 2], ["tags-ignored"]), ("ucc", [2, 1], [])]
)
def test_only_nccl_ignores_tags(backend, received, codes):
    def program(rank):
        device = rank if backend == "nccl" else "cpu"
        tensors = [torch.tensor([value], device=device) for value in (1, 2)]
        post, tags = (dist.irecv, (2, 1)) if rank else (dist.isend, (1, 2))
        works = [post(it, 1 - rank, tag=tag) for it, tag in zip(tensors, tags, strict=True)]
        for work in works:
            work.wait()
        return [tensor.item() for tensor in tensors]

    result = run(program, backend=backend)
    assert (result.values[1], [finding.code for finding in result.findings]) == (received, codes)


@pytest.mark.parametrize("device", [None, "cuda"])
def test_coalesced_calls_count_as_one(device):
    def program(rank):
        tensors = [torch.full([size], rank + 1.0, device=rank) for size in (1, 2)]
        with dist._coalescing_manager(device=device and tensors[0].device, async_ops=True) as batch:
            for tensor in tensors:
                dist.all_reduce(tensor)
        batch.wait()
        return [it.tolist() for it in tensors], dist.group.WORLD._get_sequence_number_for_group()

    assert nccl_values(program) == [([[3], [3, 3]], 1)] * 2


def test_a_group_of_two_backends_sends_each_tensor_to_its_own():
    def program(rank):
        dist.init_process_group("cpu:gloo,cuda:nccl")
        tensors = torch.tensor([3 + rank]), torch.tensor([3 + rank], device=rank)
        errors = [error_of(dist.all_reduce, it, dist.ReduceOp.BOR) for it in tensors]
        return errors, tensors[0].item()

    errors = [None, "ValueError: Cannot use ReduceOp.BOR with NCCL"]
    assert dryrank.run(program, 2).values == [(errors, 7)] * 2


def test_a_cpu_tensor_has_no_backend_in_a_group_of_nccl():
    message = "RuntimeError: No backend type associated with device type cpu"
    assert nccl_values(lambda rank: error_of(dist.all_reduce, torch.ones(1))) == [message] * 2


def total(rank, group=None):
    tensor = torch.tensor([rank], device=rank)
    dist.all_reduce(tensor, group=group)
    return tensor.item()


def test_a_group_with_a_device_splits():
    def program(rank):
        dist.init_process_group("nccl", device_id=torch.device("cuda", rank))
        half, pair = dist.split_group(split_ranks=[[0, 1], [2, 3]]), dist.new_group([0, 3])
        return total(rank, half), total(rank, pair) if rank in (0, 3) else None

    result = dryrank.run(program, 4)
    assert (result.values, result.findings) == ([(1, 3), (1, None), (5, None), (5, 3)], [])


def test_a_split_that_a_member_of_the_parent_leaves_out_hangs():
    def program(rank):
        dist.init_process_group("nccl", device_id=torch.device("cuda", rank))
        if rank < 2:
            dist.split_group(split_ranks=[[0, 1]])

    result = dryrank.run(program, 3)
    assert (result.outcome, result.culprits) == ("hang", [2])


def test_those_that_stay_shrink_the_group_and_go_on():
    def program(rank):
        dist.init_process_group("nccl", device_id=torch.device("cuda", rank))
        before = total(rank)
        if rank == 1:
            return None
        group = dist.shrink_group([1])
        return before, group.size(), total(rank, group)

    result = dryrank.run(program, 3)
    assert (result.values, result.findings) == ([(3, 2, 2), None, (3, 2, 2)], [])


def test_an_abort_ends_a_stuck_operation_and_a_new_group_works():
    def program(rank):
        group = dist.new_group()
        total(rank, group)
        if rank == 0:
            dist.all_reduce(torch.ones(1, device=rank), group=group, async_op=True)
        dist.distributed_c10d._abort_process_group(group)
        torch.cuda.synchronize(rank)
        return total(rank, dist.new_group())

    result = on_nccl(program)
    assert (result.outcome, result.values) == ("ok", [1, 1])


@pytest.mark.parametrize(
    ("numel", "root", "lateness", "code"),
    [
        (4, 0, 0, "never-received"),
        (4, 0, 2, "never-received"),
        (2**21, 0, 0, "left-early"),
        (4, 1, 0, "left-early"),
    ],
)
def test_the_root_of_a_small_broadcast_ends_it_once_the_others_have_left(
    numel, root, lateness, code
):
    def program(rank):
        dist.barrier()
        time.sleep(1 if rank else lateness)
        if rank == 0:
            dist.broadcast(tensor := torch.ones(numel, device=rank), root)
            tensor[0].item()

    result = on_nccl(program, 3)
    assert [finding.code for finding in result.findings] == [code]
    assert result.outcome == ("ok" if code == "never-received" else "hang")
    assert "ranks 1-2" in result.findings[0].message

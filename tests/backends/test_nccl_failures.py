"""How NCCL fails: the watchdog, dead peers, and calls that do not match."""

import functools
import os
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import dryrank
from tests.running import error_of, lines, run, statuses, verdict
from tests.torch_versions import NCCL_IS_NCCL2, by_nccl

on_nccl = functools.partial(run, backend="nccl")
TIMED_OUT = by_nccl(
    "[Rank 0] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=2, OpType=ALLREDUCE, "
    "NumelIn=3, NumelOut=3, Timeout(ms)=10000) ran for ",
    "Watchdog caught collective operation timeout: NCCL operation timed out",
)
ABORTED_AFTER = by_nccl(10 + 60, 10 + 1 + 15)


def connect(rank, **variables):
    os.environ.update({f"TORCH_NCCL_{name}": value for name, value in variables.items()})
    dist.init_process_group("nccl", timeout=timedelta(seconds=10))
    tensor = torch.ones(3, device=rank)
    dist.all_reduce(tensor)
    return tensor


def reduce_alone(rank, **variables):
    tensor = connect(rank, **variables)
    if rank == 1:
        time.sleep(100)
        return None
    dist.all_reduce(tensor)
    print("went on")
    tensor.sum().item()
    return round(time.monotonic())


def test_the_host_goes_on_until_it_reads_and_the_watchdog_ends_it_after_the_timeout():
    result = dryrank.run(reduce_alone, 2, teardown=False)
    waiter = result.ranks[0]
    assert (waiter.stdout, waiter.error.type) == ("went on\n", "SIGABRT")
    assert TIMED_OUT in waiter.error.message
    logged = by_nccl(
        ["last enqueued work: 2, last completed work: 1", "we are taking the entire process down."],
        ["[TC][rank=0][name=0] Operation timed out after 10", "Waiting 15000ms for health check"],
    )
    assert [text for text in logged if text not in waiter.stderr] == []
    is_told = "Observed flight recorder dump signal from another rank" in result.ranks[1].stderr
    assert is_told == (not NCCL_IS_NCCL2)
    assert lines(result.findings[0], 0) == ["dist.all_reduce(tensor)", "tensor.sum().item()"]


@pytest.mark.parametrize(
    ("mode", "status", "seconds"),
    [
        ("0", *by_nccl(("failed", 491), ("stuck", 11))),
        ("1", "failed", ABORTED_AFTER),
        ("2", "finished", by_nccl(70, 11)),
        ("3", "failed", ABORTED_AFTER),
    ],
)
def test_each_way_of_handling_errors(mode, status, seconds):
    def program(rank):
        tensor = connect(rank, ASYNC_ERROR_HANDLING=mode)
        if rank == 0:
            dist.all_reduce(tensor)
            tensor.sum().item()

    result = dryrank.run(program, 2, isolation="process")
    assert (statuses(result)[0], round(result.virtual_seconds)) == (status, seconds)
    assert verdict(result)[:2] == ("hang", "left-early")


@pytest.mark.skipif(NCCL_IS_NCCL2, reason="these are rules of the original backend")
@pytest.mark.parametrize(
    ("variables", "status", "seconds", "is_peer_told"),
    [
        ({"DUMP_ON_TIMEOUT": "0"}, "failed", 70, False),
        ({"ASYNC_ERROR_HANDLING": "0", "DESYNC_DEBUG": "1"}, "failed", 70, True),
        ({"BLOCKING_WAIT": "1"}, "stuck", None, False),  # a blocking call has no Work to wait for
    ],
)
def test_variables_that_change_the_watchdog(variables, status, seconds, is_peer_told):
    program = functools.partial(reduce_alone, **variables)
    result = run(program, backend=None, gpus=2, teardown=True)
    assert (statuses(result)[0], result.ranks[0].stdout) == (status, "went on\n")
    assert seconds in (None, round(result.virtual_seconds))
    assert ("dump signal" in result.ranks[1].stderr) == is_peer_told


@pytest.mark.parametrize("how", ["variable", "argument"])
def test_a_blocking_wait_raises_and_aborts_the_communicator(how):
    def program(rank):
        tensor = connect(rank, BLOCKING_WAIT=str(int(how == "variable")), ASYNC_ERROR_HANDLING="2")
        if rank == 0:
            limit = [timedelta(seconds=2)] * (how == "argument")
            first = error_of(dist.all_reduce(tensor, async_op=True).wait, *limit)
            return first, error_of(dist.all_reduce, tensor)
        return time.sleep(20)

    result = dryrank.run(program, 2)
    first, second = result.values[0]
    waited = "10000" if how == "variable" else "2000"
    assert first.startswith(f"DistBackendError: {TIMED_OUT}{by_nccl(waited, '')}")
    assert second == by_nccl(
        "DistBackendError: NCCL communicator was aborted on rank 0. ",
        "RuntimeError: NCCL operation timed out",
    )


def test_the_clock_of_an_operation_starts_when_it_is_queued():
    def program(rank):
        tensor = connect(rank)
        for _ in range(2):
            time.sleep(6 * rank)
            dist.all_reduce(tensor.new_ones(3), async_op=True)
        torch.cuda.synchronize(rank)

    result = dryrank.run(program, 2)
    assert verdict(result) == ("timeout", "slow-rank", [1])
    assert by_nccl("SeqNum=3", "Operation timed out after 10") in result.ranks[0].stderr


def reduce_thrice(rank):
    tensor = torch.ones(3, device=rank)
    for _ in range(3):
        dist.all_reduce(tensor)
    return tensor.tolist()


def test_nobody_notices_a_dead_peer_before_the_watchdog():
    fault = "crash: {rank: 2, before: all_reduce, nth: 2}"
    result = on_nccl(reduce_thrice, 3, faults=[fault], timeout=10, teardown=False)
    assert verdict(result) == ("crash", "died", [2])
    assert [rank.error.type for rank in result.ranks] == ["SIGABRT", "SIGABRT", "SIGKILL"]
    assert round(result.virtual_seconds) == ABORTED_AFTER


@pytest.mark.parametrize("backend", ["nccl", "ucc"])
@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ("stall: {rank: 1, before: all_reduce, nth: 2}", ("hang", "stalled", [1])),
        ("stall: {rank: 1, during: all_reduce, nth: 2}", ("hang", "stalled", [1])),
        ("crash: {rank: 1, during: all_reduce, nth: 2}", ("crash", "died", [1])),
        ("crash: {rank: 1, after: all_reduce, nth: 2}", ("crash", "died", [1])),
        ("raise: {rank: 1, before: all_reduce}", ("crash", "exception", [1])),
        ("slow: {rank: 1, before: all_reduce, nth: 2, by: 20s}", ("timeout", "slow-rank", [1])),
        ("skip: {rank: 1, before: all_reduce, nth: 2}", ("hang", "left-early", [1])),
        ("wrong_shape: {rank: 1, before: all_reduce}", ("mismatch", "size-mismatch", [1])),
        ("wrong_dtype: {rank: 1, before: all_reduce}", ("mismatch", "dtype-mismatch", [1])),
        ("partition: {rank: 1, before: all_reduce, nth: 2}", ("hang", "link-down", [1])),
    ],
)
def test_a_fault_is_traced_to_its_rank(backend, fault, expected):
    result = run(reduce_thrice, 3, backend=backend, faults=[fault], timeout=10)
    assert verdict(result) == expected


@pytest.mark.parametrize("backend", ["nccl", "ucc"])
@pytest.mark.parametrize(
    "fault",
    [
        "stall: {rank: 1, during: all_reduce, nth: 2, for: 5s}",
        "partition: {rank: 1, before: all_reduce, nth: 2, for: 5s}",
    ],
)
def test_a_fault_that_passes_in_time_only_delays(backend, fault):
    result = run(reduce_thrice, 3, backend=backend, faults=[fault], timeout=10)
    assert (result.values, round(result.virtual_seconds)) == ([[27.0] * 3] * 3, 5)


def connect_and_reduce(rank, store):
    store.set_timeout(timeout := timedelta(seconds=10))
    size = int(os.environ["WORLD_SIZE"])
    dist.init_process_group("nccl", store=store, rank=rank, world_size=size, timeout=timeout)
    dist.all_reduce(torch.ones(1, device=rank))


def test_without_rank_0_connecting_times_out_in_the_store():
    def program(rank):
        store = dist.TCPStore("localhost", 29500, 2, is_master=rank == 0)
        return error_of(connect_and_reduce, rank, store) if rank else time.sleep(99)

    error = dryrank.run(program, 2).values[1]
    assert error.startswith(
        by_nccl("DistBackendError: [1] is setting up NCCL communicator", "DistStoreError: wait")
    )


def test_without_another_rank_connecting_waits_for_ever():
    def program(rank):
        store = dist.TCPStore("localhost", 29500, 3, is_master=rank == 0)
        return connect_and_reduce(rank, store) if rank < 2 else None

    result = dryrank.run(program, 3)
    assert (statuses(result), result.culprits) == (["stuck", "stuck", "finished"], [2])


def test_two_ranks_on_one_gpu_are_refused():
    result = on_nccl(lambda rank: dist.all_reduce(torch.ones(1).cuda(0)), gpus=1)
    error = next(rank.error for rank in result.ranks if rank.error)
    assert (result.outcome, error.type) == ("crash", "DistBackendError")
    assert "Duplicate GPU detected : rank 0 and rank 1 both on CUDA device" in error.message
    assert "Duplicate GPU" in result.findings[0].message


def test_a_tensor_on_another_ranks_gpu_is_the_programs_error():
    result = on_nccl(lambda rank: dist.all_reduce(torch.ones(1).cuda(0)))
    expected = by_nccl("Duplicate GPU", "Expected tensor on cuda:1 but found tensor on cuda:0")
    assert (result.outcome, expected in result.ranks[1].error.message) == ("crash", True)
    assert "torch.cuda.set_device(local_rank)" in str(result)


def test_ranks_on_two_nodes_may_use_the_same_gpu_number():
    result = on_nccl(lambda rank: dist.all_reduce(torch.ones(1).cuda(0)), nodes=2)
    assert result.outcome == "ok"


def test_ucc_raises_its_timeout_in_the_wait():
    def program(rank):
        dist.barrier()
        return time.sleep(20) if rank else error_of(dist.all_reduce, torch.ones(1))

    result = run(program, backend="ucc", timeout=10)
    assert result.values[0] == "RuntimeError: Timeout expired"
    assert result.ranks[0].stderr == "timeout 10 sec. has expired on all_reduce\n"


def test_on_ucc_a_stuck_operation_holds_back_those_of_other_groups():
    def program(rank):
        other = dist.new_group()
        dist.barrier()
        dist.barrier(other)
        began = time.monotonic()
        first = None if rank else dist.all_reduce(torch.ones(1), async_op=True)
        dist.all_reduce(torch.ones(1), group=other)
        waited = round(time.monotonic() - began)
        time.sleep(5 * rank)
        (first or dist.all_reduce(torch.ones(1), async_op=True)).wait()
        return waited

    assert run(program, backend="ucc").values == [5, 0]


def test_a_timeout_that_wait_raised_and_the_program_caught_is_only_a_warning():
    def program(rank):
        tensor = connect(rank)
        if rank == 0:
            return error_of(dist.all_reduce(tensor, async_op=True).wait, timedelta(seconds=1))
        return time.sleep(5)

    result = run(program, backend=None, gpus=2)
    assert verdict(result) == ("ok", "left-early", [])
    assert "caught collective operation timeout" in result.values[0]

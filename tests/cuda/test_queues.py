"""Where the host waits for its GPU, what runs meanwhile, and how long it takes."""

import copy
import io
import os
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn

from emulator.cuda.streams import QUEUE_DEPTH
from emulator.runtime.current_rank import current
from tests.running import error_of, lines, run, values, verdict


def behind_a_late_peer(use):
    """Returns a program in which rank 0 does this to a sum that is five seconds from ready."""

    def program(rank):
        x = torch.tensor([1.0, 2.0], device="cuda")
        dist.all_reduce(x.clone())
        torch.cuda.synchronize()
        time.sleep(5 * rank)
        began = time.monotonic()
        dist.all_reduce(x)
        result = use(x)
        return time.monotonic() - began > 4, result.tolist() if torch.is_tensor(result) else result

    return program


def trains(x):
    weight = torch.ones(2, device="cuda", requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0.5)
    (weight * x).sum().backward()
    optimizer.step()
    return weight


def frees_the_storage(x):
    y = x * 2
    x.untyped_storage().resize_(0)
    return y


def saves(x):
    torch.save(x, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def without_autograd(x):
    with torch.inference_mode():
        return nn.functional.linear(x.reshape(1, 2), x.reshape(1, 2)).flatten()


def changes_a_scalar_afterwards(x):
    y = x * (scale := torch.tensor(2.0))
    scale.zero_()
    return y


def recurs_without_gradients(x):
    layer = nn.LSTM(2, 1, device="cuda")
    with torch.no_grad():
        return layer(x.view(1, 1, 2))[0].abs().max() < 1


def with_another_default_dtype(x):
    torch.set_default_dtype(torch.float64)
    third = x.long()[0] / 6
    torch.set_default_dtype(torch.float32)
    return third


def has_a_parameter_on_the_host(x):
    (x * (scale := torch.ones((), requires_grad=True))).sum().backward()
    return scale.grad.numpy().item()


def catches_a_failed_factorization(x):
    return error_of(torch.linalg.cholesky, -x.diag()).partition(":")[0]


def refills_a_pinned_scalar(x):
    y = x * (scale := torch.tensor(2.0).pin_memory())
    scale.zero_()
    return y


CAN_FREE = hasattr(torch.UntypedStorage, "_swap_data_ptr_")


@pytest.mark.parametrize(
    ("use", "blocks", "expected"),
    [
        (lambda x: (x @ x).sqrt().square().round(), False, 20),
        (lambda x: x[(x / 4).long()], False, [2, 4]),
        (lambda x: x.long() // x.long(), False, [1, 1]),
        (lambda x: torch.add(x, 1, out=x.new_empty(0)), False, [3, 5]),
        (lambda x: x.to("cpu", non_blocking=True).to("cuda", non_blocking=True), False, [2, 4]),
        (lambda x: x.sort(descending=True).values, False, [4, 2]),
        (copy.deepcopy, False, [2, 4]),
        (trains, False, [0, -1]),
        (without_autograd, False, [20]),
        (changes_a_scalar_afterwards, False, [4, 8]),
        (frees_the_storage, not CAN_FREE, [4, 8]),
        (recurs_without_gradients, False, True),
        (with_another_default_dtype, False, 1 / 3),
        (refills_a_pinned_scalar, False, [4, 8]),
        (has_a_parameter_on_the_host, True, 6),
        (catches_a_failed_factorization, True, "_LinAlgError"),
        (lambda x: x.new_tensor([x.sum()]), True, [6]),
        (lambda x: x[None][:, [(x[1] / 4).long()]], True, [[4]]),
        (
            lambda x: list(
                torch.sparse_coo_tensor(x.long()[None], x, check_invariants=False).shape
            ),
            True,
            [5],
        ),
        pytest.param(
            *(lambda x: torch.jit.trace(lambda y: y * 2 + 1, x)(x), True, [5, 9]),
            marks=pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="no TorchScript"),
        ),
        (lambda x: x[0].item(), True, 2),
        (lambda x: x.tolist(), True, [2, 4]),
        (lambda x: x.cpu(), True, [2, 4]),
        (lambda x: torch.empty(2).copy_(x, non_blocking=True), True, [2, 4]),
        (lambda x: torch.ones(1).cuda(), True, [1]),
        (lambda x: torch.tensor([x[0], 1]), True, [2, 1]),
        (lambda x: torch.FloatTensor([x[1]]), True, [4]),
        (lambda x: x[x > 3], True, [4]),
        (lambda x: x.nonzero(), True, [[0], [1]]),
        (lambda x: x.resize_(3)[:2], True, [2, 4]),
        (lambda x: f"{x[0]:.0f}", True, "2"),
        (repr, True, "tensor([2., 4.], device='cuda:0')"),
        (saves, True, [2, 4]),
        (lambda x: torch.cuda.synchronize(), True, None),
        (lambda x: torch.cuda.empty_cache(), True, None),
        (lambda x: len([x + 1 for _ in range(QUEUE_DEPTH - 1)]) > 0, False, True),
        (lambda x: len([x + 1 for _ in range(QUEUE_DEPTH + 1)]) > 0, True, True),
    ],
)
def test_the_host_blocks_where_cudas_does_and_gets_the_right_values(use, blocks, expected):
    assert values(behind_a_late_peer(use), backend="nccl")[0] == (blocks, expected)


def test_memory_is_freed_while_the_work_that_uses_it_is_still_queued():
    def keeps_little(x):
        for _ in range(50):
            x = x + 1
        return x[0] + (torch.cuda.max_memory_allocated() <= 4 * 512)

    assert values(behind_a_late_peer(keeps_little), backend="nccl")[0] == (False, 53)


def test_launch_blocking_makes_the_host_wait_for_everything(monkeypatch):
    monkeypatch.setenv("CUDA_LAUNCH_BLOCKING", "1")
    assert values(behind_a_late_peer(lambda x: None), backend="nccl")[0] == (True, None)


def test_random_numbers_do_not_depend_on_when_the_operator_runs():
    def program(rank, waits):
        x = torch.ones(50, device="cuda")
        dist.all_reduce(x)
        if waits:
            torch.cuda.synchronize()
        return torch.bernoulli(x / 4).tolist(), torch.rand(1, device="cuda").item()

    early, late = (values(program, backend="nccl", args=[waits]) for waits in (True, False))
    assert early == late


def test_an_error_in_a_deferred_operator_comes_at_a_later_call():
    def program(rank):
        index = torch.ones(1, dtype=torch.long, device="cuda")
        dist.all_reduce(index)
        picked = torch.ones(2, device="cuda")[index]
        return error_of(picked.item), error_of(lambda: index + 1)

    first, second = values(program, backend="nccl")[0]
    assert first == second
    assert "device-side assert triggered\nIt was in index at " in first


def test_the_nan_check_fails_a_collective_on_nan(monkeypatch):
    def program(rank, value):
        dist.all_reduce(x := torch.full([1], value, device="cuda"))
        return error_of(x.item)

    monkeypatch.setenv("TORCH_NCCL_NAN_CHECK", "1")
    assert values(program, backend="nccl", args=[1.0]) == [None, None]
    assert "found NaN" in values(program, backend="nccl", args=[float("nan")])[0]


def test_the_gpu_goes_on_while_its_host_waits_for_the_store(isolation):
    def program(rank):
        x, store = torch.ones(1, device="cuda"), dist.distributed_c10d._get_default_store()
        for _ in range(3):
            dist.all_reduce(x := x + 1)
        store.set("sum", str(x.item())) if rank else None
        return store.get("sum"), x.item()

    assert values(program, backend="nccl", isolation=isolation) == [(b"22.0", 22)] * 2


def test_a_prefetch_on_a_side_stream_may_stay_pending_across_backward():
    def program(rank):
        other, buffer = dist.new_group(), torch.zeros(2, device="cuda")
        weight = torch.ones(2, device="cuda", requires_grad=True)
        dist.all_reduce(buffer, group=other)
        dist.send(buffer, 0) if rank else dist.recv(buffer, 1)
        work = None if rank else dist.irecv(buffer, 1)
        (weight * 2).sum().backward()
        dist.all_reduce(weight.grad, group=other)
        dist.send(weight.grad, 0) if rank else work.wait()
        return buffer.tolist()

    assert values(program, backend="nccl")[0] == [4, 4]


def one_second():
    torch.cuda._sleep(int(current().job.gpu.clock * 10**9))


@pytest.mark.parametrize(("streams", "seconds"), [(1, 2), (2, 1)])
def test_kernels_take_time_and_overlap_on_two_streams(streams, seconds):
    def program(rank):
        pool, began = [torch.cuda.Stream() for _ in range(streams)], time.monotonic()
        for stream in (pool * 2)[:2]:
            with stream:
                one_second()
        launched = time.monotonic() - began
        torch.cuda.synchronize()
        return round(launched, 2), round(time.monotonic() - began, 2)

    assert values(program, 1, gpus=1) == [(0, seconds)]


@pytest.mark.parametrize(("connections", "seconds"), [("8", 0), ("1", 1)])
def test_on_one_connection_a_kernel_waits_for_the_one_before_to_start(
    connections, seconds, monkeypatch
):
    def program(rank):
        one_second()
        one_second()
        with (side := torch.cuda.Stream()):
            torch.zeros(1, device="cuda")
        began = time.monotonic()
        side.synchronize()
        return round(time.monotonic() - began, 2)

    monkeypatch.setenv("CUDA_DEVICE_MAX_CONNECTIONS", connections)
    assert values(program, 1, gpus=1) == [seconds]


def test_events_time_a_matmul_by_its_size():
    def program(rank):
        times = []
        for size in (256, 512):
            x = torch.ones(size, size, dtype=torch.float64, device="cuda")
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            x @ x
            end.record()
            end.synchronize()
            times.append(start.elapsed_time(end))
        return times

    ((small, large),) = values(program, 1, gpus=1)
    assert 0 < 1.5 * small < large < 8 * small


@pytest.mark.parametrize("reads_back", [False, True])
def test_a_long_evaluation_on_one_rank_times_the_others_out(reads_back):
    def program(rank):
        group, x = dist.new_group(timeout=timedelta(seconds=5)), torch.ones(1, device="cuda")
        dist.all_reduce(x, group=group)
        for _ in range(100 * (rank == 1)):
            one_second()
        if reads_back:
            x.item()
        dist.all_reduce(x, group=group)
        x.item()

    result = run(program, 3, backend="nccl")
    assert verdict(result) == ("timeout", "slow-rank", [1])
    assert "computing on the GPU" in str(result)


def test_a_hang_names_the_stuck_call_and_the_line_at_which_the_host_waits():
    def program(rank):
        dist.all_reduce(x := torch.ones(1, device="cuda"))
        if rank == 0:
            dist.all_reduce(x)
            print((x + 1).item())

    result = run(program, backend="nccl")
    assert lines(result.findings[0], 0) == ["dist.all_reduce(x)", "print((x + 1).item())"]


def test_a_rank_that_never_uses_its_gpu_has_no_dispatch_mode():
    def program(rank):
        before = torch.ones(1).sum().item(), torch._C._len_torch_dispatch_stack()
        torch.ones(1, device="cuda")
        return before[1], torch._C._len_torch_dispatch_stack()

    assert values(program, 1, gpus=1) == [(0, 1)]


def raises():
    raise ValueError


@pytest.mark.parametrize(
    ("end", "faults"),
    [
        (raises, []),
        (lambda: os._exit(1), []),
        (lambda: dist.group.WORLD.abort(), []),
        (dist.barrier, ["crash: {rank: 0, before: barrier}"]),
    ],
)
def test_calls_that_every_rank_has_made_end_before_one_rank_does(end, faults):
    def program(rank):
        x = torch.ones(256, 256, device="cuda")
        for _ in range(3):
            x = x @ x / 256
            dist.all_reduce(x)
        return x[0, 0].item() if rank else end()

    assert run(program, backend="nccl", faults=faults).values[1] == 128
